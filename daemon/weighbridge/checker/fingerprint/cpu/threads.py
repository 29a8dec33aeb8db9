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


def idle() -> None:
    """For a caller that has nothing else to do while threads read."""


class Team:
    """The calling thread and some of the pool's. Each takes tasks until none is left."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)

    @property
    def tasks_between_pauses(self) -> int:
        """Of a millisecond or two each."""
        return self.size * (TASKS_BETWEEN_PAUSES if is_sliced() else TASKS_BETWEEN_BEATS)

    def run(self, function: Callable[[Any], None], argument: Any, tasks: int, meanwhile: Callable[[], object]) -> None:
        """All call a C function, which needs no GIL. This thread calls `meanwhile` first."""
        with self._helped(lambda: function(argument), tasks):
            meanwhile()
            function(argument)

    def share(self, tasks: int, new_state: Callable[[], T], work: Callable[[T, int], object]) -> list[T]:
        """Calls `work(state, task)` for every task, where each thread has a state of its own. Returns the states."""
        queue, states = itertools.count(), []
        stopped = False

        def drain() -> None:
            states.append(state := new_state())
            while not stopped and (task := next(queue)) < tasks:
                work(state, task)

        with self._helped(drain, tasks):
            try:
                drain()
            finally:
                stopped = True
        return states

    def add_up(self, tasks: int, out: Sums, work: Callable[[Sums, int], object]) -> None:
        """Has every task add to `out`. The check may pause while no thread is at work."""
        step = self.tasks_between_pauses
        for first in range(0, tasks, step):
            pause_point()
            self._add_some(range(first, min(first + step, tasks)), out, work)

    def _add_some(self, tasks: range, out: Sums, work: Callable[[Sums, int], object]) -> None:
        if len(tasks) <= 1 or self.size == 1:
            for task in tasks:
                work(out, task)
            return
        for part in self.share(len(tasks), lambda: np.zeros_like(out), lambda sums, at: work(sums, tasks[at])):
            np.add(out, part, out=out)

    @contextmanager
    def _helped(self, call: Callable[[], object], tasks: int) -> Iterator[None]:
        """The other threads make the call meanwhile. One that has not begun by the end never does."""
        # A pool takes no work once the main thread has ended, and an engine on another thread may outlive that.
        wanted = min(self.size, tasks, MAX_THREADS) if threading.main_thread().is_alive() else 1
        futures: list[Future[object]] = []
        try:
            futures.extend(_pool.submit(call) for _ in range(wanted - 1))
            yield
        finally:
            # The kernels read raw addresses: none may outlive the caller's hold on the memory, even on an interrupt.
            if started := [future for future in futures if not future.cancel()]:
                wait(started)
        for future in started:
            future.result()


ALONE = Team(1)
