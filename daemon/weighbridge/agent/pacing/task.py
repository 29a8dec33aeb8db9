"""Work that can stop half-way, and go on after the engine's next batches.

It has a thread of its own only to keep its stack. That thread and the engine's take turns, and run together only while
the work reads a file.
"""

import contextvars
import gc
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.pauses import SLICER, Interrupted

T = TypeVar("T")
R = TypeVar("R")

MOST_YOUNG_OBJECTS = 10_000
"""The collector is paused during a check. Left to go through all that it keeps, it would double the last pause."""


class Task(Generic[T]):
    """`run` and `abandon` are for the engine's thread. The rest is the `Slicer` that the work sees.

    `setting` is entered on the work's thread, and `finish_launches` waits for what that thread gave to a device.
    """

    def __init__(
        self,
        work: Callable[[], T],
        setting: AbstractContextManager[Any] = nullcontext(),  # noqa: B008
        finish_launches: Callable[[], None] = lambda: None,
    ) -> None:
        self.outcome: Future[T] = Future()
        self.guards: list[Callable[[], bool]] = []
        self._finish_launches = finish_launches
        self._changed = threading.Condition()
        self._has_turn = self._abandoned = False
        self._collects = gc.isenabled()
        self.turns = 0
        self._aside_since: float | None = None
        self._errand: tuple[Callable[[], Any], Future[Any]] | None = None
        self._deadline = self._last_point = self._longest_gap = 0.0
        start = contextvars.copy_context().run
        threading.Thread(target=start, args=(self._main, work, setting), name="weighbridge-check", daemon=True).start()

    def run(self, deadline: float, patience: float) -> None:
        """Lets the work go on until `deadline`, or until one read has taken `patience` seconds."""
        with self._changed:
            self._deadline, self._has_turn = deadline, not self.outcome.done()
            self.turns += 1
            self._changed.notify()
            while self._has_turn:
                if self._errand:
                    (call, answer), self._errand = self._errand, None
                    _settle(answer, call)
                elif self._aside_since is None:
                    self._changed.wait()
                elif (left := min(deadline, self._aside_since + patience) - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                else:
                    self._has_turn = False

    def abandon(self) -> None:
        """The work reads nothing more, and lets go of the engine's tensors. One that is reading a file ends later."""
        with self._changed:
            self._abandoned = True
            self.run(0.0, 0.0)

    def pause_if_spent(self, launched: bool) -> None:
        if launched:
            self._finish_launches()
        now = time.monotonic()
        self._longest_gap, self._last_point = max(self._longest_gap, now - self._last_point), now
        # The next stretch may be as long as the longest of this slice.
        if now + self._longest_gap >= self._deadline:
            self._finish_launches()
            with self._changed:
                self._has_turn = False
                self._changed.notify()
            self._resume()

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._finish_launches()
        with self._changed:
            self._aside_since, turn = time.monotonic(), self.turns
            self._changed.notify()
        token = SLICER.set(None)
        try:
            yield
        finally:
            SLICER.reset(token)
            with self._changed:
                self._aside_since, engine_waited = None, self._has_turn and self.turns == turn
            if not engine_waited:
                self._resume()

    def on_engine_thread(self, call: Callable[[], R]) -> R:
        answer = Future[R]()
        with self._changed:
            self._errand = call, answer
            self._changed.notify()
        return answer.result()

    def _resume(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_turn or self._abandoned)
        if self._collects and not self._abandoned and gc.get_count()[0] > MOST_YOUNG_OBJECTS:
            gc.collect(1)
        self._last_point, self._longest_gap = time.monotonic(), 0.0
        if self._abandoned or not all(holds() for holds in self.guards):
            raise Interrupted

    def _main(self, work: Callable[[], T], setting: AbstractContextManager[Any]) -> None:
        def in_setting() -> T:
            self._resume()
            with collector_paused(), setting:  # Until the work's own objects are gone.
                return work()

        SLICER.set(self)
        _settle(self.outcome, in_setting)
        self.guards.clear()
        with self._changed:
            self._has_turn = False
            self._changed.notify()


def _settle(future: Future[R], call: Callable[[], R]) -> None:
    try:
        future.set_result(call())
    except Interrupted:
        future.cancel()  # Its traceback would keep the tensors alive.
    except BaseException as error:
        future.set_exception(error)
