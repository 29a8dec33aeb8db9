"""Fingerprints a block of a tensor by row bands and by column bands, in one pass. Imports no torch."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.cpu.intrinsics import kernel
from weighbridge.checker.fingerprint.spec import FIRST_NON_FINITE, Spec
from weighbridge.checker.verify.reference.flaws import signs_of


@kernel
def _add_bands(
    bits: Any, row_keys: Any, col_keys: Any, row: int, col: int, row_step: int, col_step: int, rows: Any, cols: Any
) -> None:
    # Summing down the columns first leaves one number for each column and row band, which both kinds of band share.
    height, width = bits.shape
    down = np.empty(width, np.uint64)
    i = 0
    while i < height:
        band = (row + i) // row_step
        stop = min(height, (band + 1) * row_step - row)
        down[:] = 0
        while i + 4 <= stop:
            a, b, c, d = bits[i], bits[i + 1], bits[i + 2], bits[i + 3]
            p, q, r, s = row_keys[i], row_keys[i + 1], row_keys[i + 2], row_keys[i + 3]
            for j in range(width):
                down[j] += p * np.uint64(a[j]) + q * np.uint64(b[j]) + r * np.uint64(c[j]) + s * np.uint64(d[j])
            i += 4
        while i < stop:
            a, p = bits[i], row_keys[i]
            for j in range(width):
                down[j] += p * np.uint64(a[j])
            i += 1
        for col_band in range(col // col_step, (col + width - 1) // col_step + 1):
            first, last = max(0, col_band * col_step - col), min(width, (col_band + 1) * col_step - col)
            values, weights = down[first:last], col_keys[first:last]
            total = np.uint64(0)
            for j in range(last - first):
                total += values[j] * np.uint64(weights[j])
            rows[band] += total
            cols[col_band] += total


@kernel
def _look_up(table: Any, bits: Any, out: Any) -> None:
    for j in range(len(bits)):
        out[j] = table[bits[j]]


@kernel
def _round_to_bfloat16(bits: Any, out: Any) -> None:
    for j in range(len(bits)):
        word = bits[j]
        out[j] = 0x7FC0 if (word & 0x7FFFFFFF) > 0x7F800000 else (word + 0x7FFF + ((word >> 16) & 1)) >> 16


@kernel
def _largest(bits: Any, mask: Any) -> Any:
    narrow = bits.dtype.type  # numba would widen each to 64 bits.
    largest = narrow(0)
    for j in range(len(bits)):
        largest = max(largest, narrow(bits[j] & mask))
    return largest


def add_flaws(counts: np.ndarray, spec: Spec, bits: np.ndarray) -> None:
    """Counts a contiguous block of unsigned bits under each Flaw that it has."""
    if spec.dtype in FIRST_NON_FINITE:
        peak = int(_largest(bits.reshape(-1), bits.dtype.type((1 << (8 * bits.itemsize - 1)) - 1)))
        if any(signs := signs_of(peak, spec)):
            counts += np.array(signs, np.uint64)


def _from_float32(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16":
        with np.errstate(all="ignore"):
            return bits.view(np.float32).astype(np.float16).view(np.uint16)
    out = np.empty(bits.shape, np.uint16)
    _round_to_bfloat16(bits.reshape(-1), out.reshape(-1))
    return out


@cache
def _cast_table(source: str, dtype: str) -> np.ndarray:
    every = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        wide = every.astype(np.uint32) << 16 if source == "bfloat16" else every.view(np.float16).astype(np.float32)
    return _from_float32(wide.view(np.uint32), dtype)


def cast(bits: np.ndarray, source: str, dtype: str) -> np.ndarray:
    """Rounds floats, given and returned as their bits, to a 16-bit dtype as torch does."""
    if source == "float32":
        return _from_float32(bits, dtype)
    out = np.empty(bits.shape, np.uint16)
    _look_up(_cast_table(source, dtype), bits.reshape(-1), out.reshape(-1))
    return out


_row_keys = lru_cache(maxsize=128)(keys.row_keys)
_column_keys = lru_cache(maxsize=128)(keys.column_keys)

MAX_SIDE = 1 << 15
"""The most rows, and the most columns, of a block. It bounds the keys that are cached."""


def add_bands(bands: np.ndarray, spec: Spec, bits: np.ndarray, row: int, col: int) -> None:
    """Adds a contiguous block of unsigned bits, whose corner is at (row, col), into uint64 `bands` (spec.marks)."""
    rows, cols = spec.axes
    height, width = bits.shape
    if not (0 <= row <= rows.length - height and 0 <= col <= cols.length - width and len(bands) == spec.marks):
        raise ValueError("the block lies outside its tensor")  # The kernel checks no index.
    if bits.itemsize == 8:
        bits = keys.mix(bits)
    row_keys, col_keys = _row_keys(row, height), _column_keys(col, width)
    _add_bands(bits, row_keys, col_keys, row, col, rows.step, cols.step, bands[: rows.bands], bands[rows.bands :])
