"""Lets a check give way to its engine. Outside a check that runs in slices, none of this waits."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")


class Interrupted(BaseException):
    """The check must not go on. It is no Exception, so that nothing on the way out takes it for a finding."""


class Slicer(Protocol):
    guards: list[Callable[[], bool]]
    turns: int

    def pause_if_spent(self, launched: bool) -> None: ...

    def aside(self) -> AbstractContextManager[None]: ...

    def on_engine_thread(self, call: Callable[[], T]) -> T: ...


SLICER: ContextVar[Slicer | None] = ContextVar("slicer", default=None)
_points_passed = 0


def pause_point(*, launched: bool = False) -> None:
    """The engine may run batches here. Call it every few milliseconds of work, while no other thread reads weights.

    `launched`: a device has just been given a millisecond of work or more, which the slice must wait for and count.
    """
    global _points_passed
    _points_passed += 1
    if (slicer := SLICER.get()) is not None:
        slicer.pause_if_spent(launched)


def paced(items: Iterable[T]) -> Iterable[T]:
    """The items, with a pause point before each. The engine must not be able to change their container."""
    return items if SLICER.get() is None else _paced(items)


def _paced(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        pause_point()
        yield item


def is_sliced() -> bool:
    """Whether an engine is waiting, so that work on a device must be launched a few milliseconds at a time."""
    return SLICER.get() is not None


def aside() -> AbstractContextManager[None]:
    """Around work that touches nothing of the engine's, such as reading a file. The engine does not wait for it."""
    slicer = SLICER.get()
    return nullcontext() if slicer is None else slicer.aside()


def on_engine_thread(call: Callable[[], T]) -> T:
    """For a function of the engine's, which may need its thread's locks or state."""
    slicer = SLICER.get()
    return call() if slicer is None else slicer.on_engine_thread(call)


@contextmanager
def at_once() -> Iterator[None]:
    """Around the reading of what batches change, such as the slots of LoRA adapters."""
    token = SLICER.set(None)
    try:
        yield
    finally:
        SLICER.reset(token)


def guard(holds: Callable[[], bool]) -> None:
    """`holds` is asked now and after each pause. If it says no, the check starts again."""
    if (slicer := SLICER.get()) is not None:
        slicer.guards.append(holds)
        if not holds():
            raise Interrupted


def slices_so_far() -> int:
    """If it is the same before and after some work, the engine has not run meanwhile."""
    slicer = SLICER.get()
    return 0 if slicer is None else slicer.turns


def progress() -> int:
    """Grows for as long as some check in this process is getting on. It feeds an engine's watchdog."""
    return _points_passed
