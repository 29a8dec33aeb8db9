"""Decodes a sample of a weight, and holds a later one against it. A device only gathers: the CPU does the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.coded import Coded, Field
from weighbridge.checker.fingerprint.decoding import SPAN, Decoder, aligned, decode, fetch_codes, value_at, work_area
from weighbridge.checker.fingerprint.differences import room_at
from weighbridge.checker.fingerprint.intrinsics import inline, kernel

RUN = 8
"""Signs are compared in runs of this many sampled values, which is one row of a block."""

Values = npt.NDArray[np.float32]
"""(matrices * rows, columns)."""


class Lattice(NamedTuple):
    """Where some rows cross every `step`th column, in each matrix of a weight."""

    coded: Coded
    rows: npt.NDArray[np.int64]
    """In rising order."""
    step: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.coded.shape[0] * len(self.rows), -(-self.coded.shape[2] // self.step)

    def gathered(self) -> Self:
        """The same values, copied to the host by torch."""
        device = self.coded.device
        rows, cols = (
            torch.from_numpy(self.rows).to(device),
            torch.arange(0, self.coded.shape[2], self.step, device=device),
        )
        codes, scales = torch.stack(self.coded.at(rows, cols)).cpu()[:, None]
        return type(self)(Coded((1, *self.shape), Field(codes), Field(scales)), np.arange(self.shape[0]), 1)


class Departures(NamedTuple):
    beyond: int
    """The values that moved further than the rule allows."""
    larger: int
    non_finite: int
    """Both among those."""
    misplaced: int
    """The runs in which the signs disagree as if by chance."""
    rows: npt.NDArray[np.bool_]
    """Those of the sample that have a value beyond."""


@inline
def _span(step: Any, in_rows: Any) -> Any:
    """The columns to decode at once, and how far on the next such begin."""
    whole = SPAN // step * step
    return (whole, whole) if in_rows else (1, step)


@inline
def _decode(coded: Any, tables: Any, rows: Any, at: Any, in_rows: Any, left: Any, count: Any, work: Any) -> None:
    """Sampled rows lie too far apart for the processor to foresee the next."""
    if in_rows:
        fetch_codes(coded, (at + 1) // len(rows), rows[(at + 1) % len(rows)], left, count)
    decode(coded, tables, at // len(rows), rows[at % len(rows)], np.int64(-1), left, count, work)


@kernel
def _take(side: Any, limit: Any, buffer: Any, out: Any) -> Any:
    (coded, tables, rows, width, step, in_rows), work, largest = side, aligned(buffer), np.float32(0)
    count, stride = _span(step, in_rows)
    for at in range(len(out)):
        for left in range(0, width, stride):
            held = min(count, width - left)
            _decode(coded, tables, rows, at, in_rows, left, held, work)
            for index in range(-(-held // step)):
                out[at, left // step + index] = value = value_at(work, index * step)
                largest = abs(value) if largest < abs(value) < limit else largest
    return largest


@kernel
def _hold(side: Any, limit: Any, buffer: Any, before: Any, rule: Any, wrong: Any) -> Any:
    (coded, tables, rows, width, step, in_rows), work = side, aligned(buffer)
    count, stride = _span(step, in_rows)
    beyond = larger = non_finite = misplaced = against = signed = 0
    for at in range(len(before)):
        for left in range(0, width, stride):
            held, first = min(count, width - left), left // step
            _decode(coded, tables, rows, at, in_rows, left, held, work)
            for index in range(-(-held // step)):
                expected, actual = before[at, first + index], value_at(work, index * step)
                size = abs(expected)
                room = room_at(work, index * step, size, size, np.float32(0), rule)
                is_beyond = (size < limit) & (not abs(actual - expected) <= room)
                wrong[at] |= is_beyond
                beyond += is_beyond
                larger += is_beyond & (abs(actual) > size)
                non_finite += is_beyond & (not abs(actual) < np.inf)
                has_signs = (size > 0) & (abs(actual) > 0)
                signed += has_signs
                against += has_signs & ((expected < 0) != (actual < 0))
                if (first + index + 1) % RUN == 0 or first + index + 1 == before.shape[1]:
                    misplaced += (against >= 2) & (4 * against >= signed)
                    against = signed = 0
    return beyond, larger, non_finite, misplaced


def take(lattice: Lattice, limit: float) -> tuple[Values, float]:
    """The values, and the largest magnitude under `limit`."""
    values = np.empty(lattice.shape, np.float32)
    return values, float(_run(_take, lattice, limit, values))


def departures(before: Values, lattice: Lattice, limit: float, rule: Sequence[float]) -> Departures:
    """`rule` is an `Allowance`'s. A value that was not under `limit` may have become anything."""
    if before.shape != lattice.shape:
        raise ValueError("the two samples differ in shape")
    rows = np.zeros(len(before), np.bool_)
    counts = _run(_hold, lattice, limit, before, tuple(np.array(rule, np.float32)), rows)
    return Departures._make((*counts, rows))


def _run(function: Any, lattice: Lattice, limit: float, *rest: Any) -> Any:
    codes = lattice.coded.codes.tensor
    coded, rows, step = lattice if codes.is_cpu and codes.dtype is not torch.float64 else lattice.gathered()
    coded.check(coded.shape[0] - 1, range(rows[0], rows[-1] + 1), range(coded.shape[2]))
    decoder = Decoder(coded)
    side = (*decoder.addresses, rows, coded.shape[2], step, coded.codes.tensor.stride(2) == 1)
    return function(side, np.float32(limit), work_area(), *rest)
