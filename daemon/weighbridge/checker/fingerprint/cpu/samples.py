"""Decodes a sample of a weight, and holds a later one against it. A device only gathers: the CPU does the rest."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from numba.np.unsafe.ndarray import to_fixed_tuple

from weighbridge.checker.fingerprint.coded import ADDRESS, FIELD_STARTS, TABLES, Coded, Field
from weighbridge.checker.fingerprint.cpu.decoding import (
    CODES,
    SCALES,
    SPAN,
    WORK_BYTES,
    Decoder,
    aligned,
    decode,
    decode_spaced,
    value_at,
    work_area,
)
from weighbridge.checker.fingerprint.cpu.differences import room_at
from weighbridge.checker.fingerprint.cpu.intrinsics import bits_of, float_of, inline, kernel, load_float, store

RUN = 8
"""Signs are compared in runs of this many sampled values, which is one row of a block."""

RULE_LENGTH, _TABLES = 16, TABLES.data_ptr()
f32, u32 = np.float32, np.uint32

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

    def points(self) -> "Points":
        codes = self.coded.codes.tensor
        coded, rows, step = self if codes.is_cpu and codes.dtype is not torch.float64 else self.gathered()
        coded.check(coded.shape[0] - 1, range(rows[0], rows[-1] + 1), range(coded.shape[2]))
        decoder = Decoder(coded)
        in_rows = coded.codes.tensor.stride(2) == 1
        return Points(decoder.integers, rows, step, in_rows, self.shape, decoder)


class Points(NamedTuple):
    """A lattice on the host, as the kernels take it."""

    integers: "array[int]"
    """Those of a `Coded`."""
    rows: npt.NDArray[np.int64]
    step: int
    in_rows: bool
    """Each row's codes lie in one run."""
    shape: tuple[int, int]
    holder: object
    """It keeps the memory alive."""

    def stencil(self, tensors: Sequence[torch.Tensor]) -> "Stencil | None":
        """None unless each field begins where just one of these tensors does. A copy does not."""
        addresses = [tensor.data_ptr() for tensor in tensors]
        places = [start + ADDRESS for start in FIELD_STARTS if self.integers[start + ADDRESS]]
        if any(addresses.count(self.integers[place]) != 1 for place in places):
            return None
        sources = tuple((place, addresses.index(self.integers[place])) for place in places)
        return Stencil(self._replace(holder=None), sources)


class Stencil(NamedTuple):
    """The same points in any tensors on the host that have the dtypes, shapes and strides of those it was cut from."""

    first: Points
    sources: tuple[tuple[int, int], ...]
    """The place of each address among the integers, and that of its tensor."""

    def over(self, tensors: Sequence[torch.Tensor], rows: npt.NDArray[np.int64]) -> Points:
        """As many `rows` as the first had. The caller vouches that the tensors hold them."""
        integers = self.first.integers[:]
        for place, source in self.sources:
            integers[place] = tensors[source].data_ptr()
        return Points(integers, rows, *self.first[2:-1], tensors)


class Departures(NamedTuple):
    beyond: int
    """The values that moved further than the rule allows."""
    larger: int
    non_finite: int
    """Both among those."""
    misplaced: int
    """The runs near those in which the signs disagree as if by chance."""
    rows: npt.NDArray[np.bool_]
    """Those of the sample that have a value beyond."""


@kernel
def _gather(
    coded: Any, tables: Any, rows: Any, step: Any, in_rows: Any, at: Any, first: Any, count: Any, work: Any
) -> None:
    """Leaves side by side in `work` the codes and scales of some points of a row of the sample."""
    matrix, row, whole = at // len(rows), rows[at % len(rows)], work + WORK_BYTES
    ahead = rows[1] - rows[0] if len(rows) > 1 else 1
    if step > 1 and decode_spaced(coded, tables, matrix, row, ahead, first * step, step, count, work):
        return
    each = count if in_rows else 1
    for done in range(0, count, each):
        decode(coded, tables, matrix, row, np.int64(-1), ahead, (first + done) * step, (each - 1) * step + 1, whole)
        for index in range(each):
            store(work + CODES, done + index, load_float(whole + CODES, index * step))
            store(work + SCALES, done + index, load_float(whole + SCALES, index * step))


@inline
def _most(step: Any) -> Any:
    """The points to take at once."""
    return SPAN // step // RUN * RUN


@kernel
def take_kernel(coded: Any, tables: Any, rows: Any, step: Any, in_rows: Any, buffer: Any, limit: Any, out: Any) -> Any:
    work, largest, limit = aligned(buffer), u32(0), f32(limit)
    for at in range(len(out)):
        for first in range(0, out.shape[1], _most(step)):
            values = out[at, first : first + _most(step)]
            _gather(coded, tables, rows, step, in_rows, at, first, len(values), work)
            for j in range(len(values)):
                values[j] = value = value_at(work, j)
                largest = max(largest, bits_of(abs(value) if abs(value) < limit else f32(0)))
    return float_of(largest)


@kernel
def hold_kernel(
    coded: Any,
    tables: Any,
    rows: Any,
    step: Any,
    in_rows: Any,
    buffer: Any,
    limit: Any,
    before: Any,
    rule: Any,
    wrong: Any,
) -> Any:
    work, limit, counts = aligned(buffer), f32(limit), np.zeros(4, np.int64)
    rule = to_fixed_tuple(rule, RULE_LENGTH)
    for at in range(len(before)):
        for first in range(0, before.shape[1], _most(step)):
            expected, beyond = before[at, first : first + _most(step)], u32(0)
            _gather(coded, tables, rows, step, in_rows, at, first, len(expected), work)
            for j in range(len(expected)):
                beyond = u32(beyond + u32(_is_beyond(expected[j], work, j, limit, rule)))
            if beyond:
                wrong[at] = True
                _count(expected, work, limit, rule, counts)
    return counts[0], counts[1], counts[2], counts[3]


@inline
def _is_beyond(expected: Any, work: Any, j: Any, limit: Any, rule: Any) -> Any:
    size = abs(expected)
    return (size < limit) & (not abs(value_at(work, j) - expected) <= room_at(work, j, size, size, f32(0), rule))


@kernel
def _count(before: Any, work: Any, limit: Any, rule: Any, counts: Any) -> None:
    """Adds to the four numbers of `Departures`."""
    beyond = larger = non_finite = misplaced = against = signed = 0
    for j in range(len(before)):
        expected, actual = before[j], value_at(work, j)
        is_beyond = _is_beyond(expected, work, j, limit, rule)
        beyond += is_beyond
        larger += is_beyond & (abs(actual) > abs(expected))
        non_finite += is_beyond & (not abs(actual) < np.inf)
        has_signs = (abs(expected) > 0) & (abs(actual) > 0)
        signed += has_signs
        against += has_signs & ((expected < 0) != (actual < 0))
        if (j + 1) % RUN == 0 or j + 1 == len(before):
            misplaced += (against >= 2) & (4 * against >= signed)
            against = signed = 0
    for place, count in enumerate((beyond, larger, non_finite, misplaced)):
        counts[place] += count


def take(points: Points, limit: float) -> tuple[Values, float]:
    """The values, and the largest magnitude under `limit`."""
    values = np.empty(points.shape, np.float32)
    return values, take_kernel(*_arguments(points), limit, values)


def departures(before: Values, points: Points, limit: float, rule: Sequence[float]) -> Departures:
    """`rule` is an `Allowance`'s. A value that was not under `limit` may have become anything."""
    if before.shape != points.shape:
        raise ValueError("the two samples differ in shape")
    rows = np.zeros(len(before), np.bool_)
    return Departures._make((*hold_kernel(*_arguments(points), limit, before, np.array(rule, np.float32), rows), rows))


def _arguments(points: Points) -> tuple[Any, ...]:
    return points.integers.buffer_info()[0], _TABLES, points.rows, points.step, points.in_rows, work_area(2)
