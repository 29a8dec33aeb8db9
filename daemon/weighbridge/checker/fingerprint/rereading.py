"""Reads the same memory again by the jobs that read it before, with next to no Python for each tensor."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.jobs import Job
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.pauses import paced

_OUT, _BANDS, _LIMIT = map(Job._fields.index, ("out", "bands", "limit"))


class Rereading:
    """Items, each read by jobs whose bands lie side by side. It holds no reference to a tensor.

    The items' sums come one after another in a flat array: those of item i from `starts[i]`, in the shape `shapes[i]`.
    """

    def __init__(self, items: Sequence[Sequence[Job]]) -> None:
        counts = np.fromiter(map(len, items), np.int64, len(items))
        fields = itertools.chain.from_iterable(itertools.chain.from_iterable(paced(items)))
        self._table = table = np.fromiter(fields, np.int64).reshape(-1, len(Job._fields))
        self._owners = owners = np.repeat(np.arange(len(items)), counts)
        firsts, bands_before = counts.cumsum() - counts, table[:, _BANDS].cumsum() - table[:, _BANDS]
        self.bytes = np.add.reduceat(table[:, 1:5].prod(axis=1), firsts)
        self.shapes = np.stack([table[firsts, 2], np.add.reduceat(table[:, _BANDS], firsts)], axis=1)
        self.starts = np.concatenate([[0], self.shapes.prod(axis=1).cumsum()])
        table[:, _OUT] = self.starts[owners] + bands_before - bands_before[firsts[owners]]
        table[:, _BANDS], table[:, _LIMIT] = self.shapes[owners, 1], 0

    def add_to(
        self, batch: Batch, tensors: Sequence[torch.Tensor | None], only: npt.NDArray[np.bool_] | None = None
    ) -> int:
        """Returns the place of the flat array. Each item's tensor must still be the same view of its memory."""
        rows = slice(None) if only is None else only[self._owners]
        own = list(map(tensors.__getitem__, self._owners[rows].tolist()))
        return batch.add_jobs(self._table[rows], own, int(self.starts[-1]))  # type: ignore[arg-type]
