"""What a device's kernel is asked to read. Each read keeps its memory alive."""

import math
from typing import NamedTuple

import torch

from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.jobs import Job

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The dtype through which the bits of each width are read."""


class BitsRead(NamedTuple):
    job: Job
    tensor: torch.Tensor
    """A view that begins at the job's address. It is no parameter, which the engine could point elsewhere."""

    @property
    def out(self) -> int:
        return self.job.out

    @property
    def end(self) -> int:
        return self.job.end

    @property
    def bytes(self) -> int:
        return math.prod(self.job[1:5])

    def bits(self) -> torch.Tensor:
        """As (matrices, rows, cols) of integers."""
        plain = self.tensor.as_subclass(torch.Tensor)
        return plain.view(INTEGERS[self.job.width]).as_strided(self.job[2:5], self.job[5:8])


class ValuesRead(NamedTuple):
    """Matrix m adds the fingerprint of its values to `sums[out + 2 * m]`, and its flaws to the next."""

    coded: Coded
    out: int

    @property
    def end(self) -> int:
        return self.out + 2 * self.coded.shape[0]

    @property
    def bytes(self) -> int:
        return self.coded.codes.tensor.nbytes


Read = BitsRead | ValuesRead
