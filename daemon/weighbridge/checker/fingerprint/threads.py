"""Runs kernels that release the GIL on several threads.

numba's own parallel layer would load a second OpenMP or TBB runtime into the engine, and is not safe across fork.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.pauses import is_sliced, pause_point

T = TypeVar("T")

MAX_THREADS = 32
"""Memory is saturated well before this."""
TASKS_BETWEEN_PAUSES, TASKS_BETWEEN_BEATS = 2, 128
"""For each thread: while an engine waits, and while only its watchdog does."""

_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="weighbridge-fingerprint")


_new_pool()
os.register_at_fork(after_in_child=_new_pool)


@contextmanager
def _helped(call: Callable[[], object], helpers: int) -> Iterator[None]:
    """The pool's threads make the call meanwhile. One that has not begun by the end never does."""
    # A pool takes no work once the main thread has ended, and an engine on another thread may outlive that.
    wanted = min(helpers, MAX_THREADS - 1) if threading.main_thread().is_alive() else 0
    futures: list[Future[object]] = []
    try:
        futures.extend(_pool.submit(call) for _ in range(wanted))
        yield
    finally:
        # The kernels read raw addresses: none may outlive the caller's hold on the memory, even on an interrupt.
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()


def share(tasks: int, threads: int, new_state: Callable[[], T], work: Callable[[T, int], object]) -> list[T]:
    """Calls `work(state, task)` for every task, where each thread has a state of its own, and returns the states."""
    queue, states = itertools.count(), []
    stopped = False

    def drain() -> None:
        states.append(state := new_state())
        while not stopped and (task := next(queue)) < tasks:
            work(state, task)

    with _helped(drain, min(threads, tasks) - 1):
        try:
            drain()
        finally:
            stopped = True
    return states


def idle() -> None:
    """For a caller that has nothing else to do while threads read."""


class Team:
    """Threads that all call one C function, which takes tasks until none is left."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)

    def run(self, function: Callable[[Any], None], argument: Any, tasks: int, meanwhile: Callable[[], object]) -> None:
        """This thread calls `meanwhile` before it joins the others."""
        with _helped(lambda: function(argument), min(self.size, tasks) - 1):
            meanwhile()
            function(argument)


ALONE = Team(1)


def tasks_between_pauses(threads: int) -> int:
    """Of a millisecond or two each."""
    return max(threads, 1) * (TASKS_BETWEEN_PAUSES if is_sliced() else TASKS_BETWEEN_BEATS)


def add_up(tasks: int, threads: int, out: Sums, work: Callable[[Sums, int], object]) -> None:
    """Has every task, of a millisecond or two, add to `out`. The check may pause while no thread is at work."""
    step = tasks_between_pauses(threads)
    for first in range(0, tasks, step):
        pause_point()
        _add_some(range(first, min(first + step, tasks)), threads, out, work)


def _add_some(tasks: range, threads: int, out: Sums, work: Callable[[Sums, int], object]) -> None:
    if len(tasks) <= 1 or threads <= 1:
        for task in tasks:
            work(out, task)
        return
    for part in share(len(tasks), threads, lambda: np.zeros_like(out), lambda sums, at: work(sums, tasks[at])):
        np.add(out, part, out=out)
