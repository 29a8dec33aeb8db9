"""Describes strided memory to the kernels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from weighbridge.checker.errors import BadInput

MAX_OFFSET = 2**62

Table = npt.NDArray[np.int64]
"""Jobs, a row for each."""


class Job(NamedTuple):
    """A stack of matrices, each keyed from (row, col). Strides count elements.

    Row i of matrix m adds to `sums[out + m * bands + (row + i) // band_rows - row // band_rows]`.
    """

    address: int
    width: int
    matrices: int
    rows: int
    cols: int
    matrix_stride: int
    row_stride: int
    col_stride: int
    row: int
    col: int
    band_rows: int
    bands: int
    out: int
    limit: int = 0
    """If set, `sums[found + m]` becomes non-zero when matrix m has an element whose bits, less the sign, reach it.

    A limit that has the sign's own bit is for a dtype with a single NaN, and only those very bits reach it.
    """
    found: int = 0

    @property
    def end(self) -> int:
        """One past the last sum that it adds to."""
        if self.limit:
            return self.found + self.matrices
        return self.out + (self.matrices - 1) * self.bands + count_bands(self.row, self.rows, self.band_rows)

    @property
    def span(self) -> int:
        """The bytes from its address to the end of its last element."""
        steps = (self.matrices - 1) * self.matrix_stride + (self.rows - 1) * self.row_stride
        return (steps + (self.cols - 1) * self.col_stride + 1) * self.width

    def moved(self, by: int) -> "Job":
        """The same, for sums that begin `by` places later."""
        return self._replace(out=self.out - by, found=self.found - by)


def check_offsets(row: int, col: int, band_rows: int) -> None:
    if not (0 <= row < MAX_OFFSET and 0 <= col < MAX_OFFSET and 0 <= band_rows <= MAX_OFFSET):
        raise BadInput(f"offsets and band sizes cannot be negative or huge: {row=}, {col=}, {band_rows=}")


def count_bands(row: int, rows: int, band_rows: int) -> int:
    return (row + rows - 1) // band_rows - row // band_rows + 1 if rows else 1


def row_stride_of(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through all these dimensions in order, if there is one."""
    stride, span = 0, None
    for length, step in zip(reversed(sizes), reversed(strides), strict=True):
        if length == 1:
            continue
        if span is None:
            stride = step
        elif step != span:
            return None
        span = step * length
    return stride


@functools.lru_cache(maxsize=4096)
def sums_for(shape: tuple[int, ...], stacked: bool, row: int, col: int, band_rows: int) -> tuple[int, int, int]:
    """The matrices, the bands of each, and the rows of a band, where 0 stands for all."""
    check_offsets(row, col, band_rows)
    band_rows = band_rows or MAX_OFFSET
    return shape[0] if stacked else 1, count_bands(row, math.prod(shape[stacked:-1]), band_rows), band_rows


@functools.lru_cache(maxsize=4096)
def steps_of(shape: tuple[int, ...], strides: tuple[int, ...], stacked: bool) -> tuple[int, ...] | None:
    """A job's three sizes and three strides. None if no one stride steps through the rows."""
    matrices, matrix_stride = (shape[0], strides[0]) if stacked else (1, 0)
    shape, strides = shape[stacked:] or (1,), strides[stacked:] or (1,)
    row_stride = strides[0] if len(shape) == 2 else row_stride_of(shape[:-1], strides[:-1])
    if row_stride is None:
        return None
    return matrices, math.prod(shape[:-1]), shape[-1], matrix_stride, row_stride, strides[-1]
