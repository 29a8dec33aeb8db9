"""Lends the kernels the threads that torch itself computes with.

They spin for milliseconds after each of torch's ops, and would take the cores from any others.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from weighbridge.checker.fingerprint.cpu.threads import MAX_THREADS, Team
from weighbridge.checker.pauses import is_sliced

_runtime = ctypes.CDLL(torch._C.__file__)  # A symbol is also looked for in the libraries that this one needs.
_usable = hasattr(_runtime, "GOMP_parallel_start")
_Member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _forked() -> None:
    """The runtime would wait for ever for the parent's threads."""
    global _usable
    _usable = False


os.register_at_fork(after_in_child=_forked)


class _TorchTeam(Team):
    def run(self, function: Callable[[Any], None], argument: Any, tasks: int, meanwhile: Callable[[], object]) -> None:
        with self._region(function, argument):
            meanwhile()
            function(argument)

    @contextmanager
    def _helped(self, call: Callable[[], object], tasks: int) -> Iterator[None]:
        if self.size > min(tasks, MAX_THREADS):  # Each of the team would queue for the GIL, with work or without.
            with super()._helped(call, tasks):
                yield
            return
        errors: list[BaseException] = []

        def member(_: object) -> None:
            try:
                call()
            except BaseException as error:
                errors.append(error)

        with self._region(_Member(member), None):
            yield
        if errors:
            raise errors[0]

    @contextmanager
    def _region(self, function: Any, argument: Any) -> Iterator[None]:
        """Always of the whole team: the runtime ends the threads that a smaller one leaves out."""
        try:
            _runtime.GOMP_parallel_start(function, argument, self.size)
            yield
        finally:
            _runtime.GOMP_parallel_end()


def team() -> Team:
    """As many threads as torch uses: its own, where it has any that can be lent."""
    size = torch.get_num_threads()
    # A check in slices has a thread of its own, for which the runtime would start a second team.
    is_free = _usable and size > 1 and not is_sliced() and not _runtime.omp_in_parallel()
    return _TorchTeam(size) if is_free else Team(size)
