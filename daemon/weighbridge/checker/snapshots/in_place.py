"""Reads the tensors that still lie where a snapshot found them, by its own jobs."""

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from weighbridge.checker.fingerprint.jobs import Job
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.rereading import Rereading
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Key, LiveTensor
from weighbridge.checker.pauses import paced

_STANDING = operator.attrgetter("identity", "aliases")


class Read(NamedTuple):
    """How a snapshot read one tensor."""

    entry: LiveTensor
    jobs: list[Job]
    sums: Sums
    by_bytes: bool
    """If its bytes are the same, there is nothing more to ask about it."""


class Jobs:
    """How a snapshot read its tensors. It holds no reference to a tensor."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.keys = [read.entry.key for read in reads]
        self.index = dict(zip(self.keys, itertools.count()))
        self.standing = [_STANDING(read.entry) for read in reads]
        self.by_bytes = np.array([read.by_bytes for read in reads], np.bool_)
        self.sums = np.concatenate([np.zeros(0, np.uint64), *(read.sums for read in paced(reads))], axis=None)
        self.rereading = Rereading([read.jobs for read in reads])


class InPlace:
    """Those of a snapshot's tensors that have the same names, and are the same view of the same memory."""

    def __init__(self, jobs: Jobs, walk: Inventory, excused: Collection[Key]) -> None:
        self._jobs = jobs
        self._entries = entries = list(map(walk.by_name.get, jobs.keys))
        standing = (entry and _STANDING(entry) for entry in entries)
        self._stays = np.fromiter(map(operator.eq, standing, jobs.standing), np.bool_, len(entries))
        self._stays[[jobs.index[key] for key in excused if key in jobs.index]] = False
        self._sums = jobs.sums[:0]
        settled = self._stays & jobs.by_bytes
        self.settled = set(itertools.compress(jobs.keys, settled.tolist()))
        """Those for which `is_unchanged` says all."""
        self.settled_bytes = int(jobs.rereading.bytes[settled].sum())

    def __contains__(self, key: Key) -> bool:
        return key in self._jobs.index and bool(self._stays[self._jobs.index[key]])

    def add_to(self, batch: Batch) -> int:
        tensors = [entry.tensor if entry else None for entry in self._entries]
        return self._jobs.rereading.add_to(batch, tensors, self._stays)

    def finish(self, sums: Sums) -> None:
        self._sums = sums.ravel()

    @property
    def is_unchanged(self) -> bool:
        read = np.repeat(self._stays, np.diff(self._jobs.rereading.starts))
        return np.array_equal(self._sums[read], self._jobs.sums[read])

    def sums_of(self, key: Key) -> Sums:
        at, where = self._jobs.index[key], self._jobs.rereading
        return self._sums[where.starts[at] : where.starts[at + 1]].reshape(where.shapes[at])
