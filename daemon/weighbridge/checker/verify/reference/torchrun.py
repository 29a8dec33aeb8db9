"""Shares the reading of a checkpoint among the ranks of a process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from weighbridge.checker.errors import BadInput

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

PATIENCE = timedelta(hours=24)
"""One host's disk may be far slower than the others'. A rank that dies is noticed at once."""


class Readers:
    """The processes that read one checkpoint together. This one reads alone."""

    rank, count, on_this_host = 0, 1, 1

    def agree(self, contents: str) -> None:
        """Raises on every rank unless all see the same checkpoint."""

    def add_up(self, sums: np.ndarray) -> None:
        """Adds the other ranks' uint64 sums to these, in place."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Bad input on any rank is raised on every rank, so that none is left waiting."""
        yield


class GroupReaders(Readers):
    """`group` must take CPU tensors, as gloo does."""

    def __init__(self, group: "ProcessGroup") -> None:
        import torch.distributed as dist

        self._group = group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        self.on_this_host = self._gather(os.uname().nodename).count(os.uname().nodename)

    def _gather(self, own: str) -> list[str]:
        import torch.distributed as dist

        gathered: list[Any] = [None] * self.count
        dist.all_gather_object(gathered, own, group=self._group)
        return gathered

    def agree(self, contents: str) -> None:
        gathered = self._gather(contents)
        if others := [rank for rank, theirs in enumerate(gathered) if theirs != gathered[0]]:
            raise BadInput(f"ranks 0 and {others[0]} see different checkpoints: every host needs the same files")

    def add_up(self, sums: np.ndarray) -> None:
        import torch
        import torch.distributed as dist

        dist.all_reduce(torch.from_numpy(sums.view(np.int64)), group=self._group)  # It wraps around as uint64 does.

    @contextmanager
    def together(self) -> Iterator[None]:
        problem = ""
        try:
            yield
        except BadInput as error:
            problem = str(error)
        for rank, theirs in enumerate(self._gather(problem)):
            if theirs:
                raise BadInput(f"rank {rank}: {theirs}")


def launched_by_torchrun() -> bool:
    """Not if this process only inherited the variables, as from a trainer's rank: the other ranks would never come."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    try:
        return "TORCHELASTIC_RESTART_COUNT" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False


@contextmanager
def torchrun_group() -> Iterator["ProcessGroup | None"]:
    """The ranks that torchrun started, or None without it."""
    if not launched_by_torchrun():
        yield None
        return
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
