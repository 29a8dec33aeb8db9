"""Decodes a `Coded` on the CPU, a run of one row at a time, into buffers that stay in the nearest cache.

Every argument is an integer or an address, since numba counts references to arrays at each call. Constants are
passed as `i64`, since it would compile a function anew for each.
"""

from array import array
from typing import Any

import numpy as np

from weighbridge.checker.fingerprint import coded as at
from weighbridge.checker.fingerprint.coded import Coded, Number
from weighbridge.checker.fingerprint.cpu.intrinsics import (
    FILL,
    fill,
    float_of,
    half,
    inline,
    kernel,
    load8,
    load16,
    load32,
    load64,
    load_float,
    prefetch,
    store,
)
from weighbridge.checker.fingerprint.cpu.sums import fill_column_keys, peak8, row_key
from weighbridge.checker.fingerprint.cpu.threads import Team
from weighbridge.checker.fingerprint.cpu.vectors import E4M3_STEP, keyed_e4m3
from weighbridge.checker.fingerprint.keys import Sums

TASK_VALUES = 1 << 22
SPAN = 2048
"""The most columns that are decoded at once."""
_BUFFER = 4 * (SPAN + 2 * FILL)
CODES, SCALES, _ZEROS, _GRID, _ORDER, _KEYS, _NEXT_KEYS, WORK_BYTES = range(0, 8 * _BUFFER, _BUFFER)
"""Offsets in a work area. `decode` leaves float32 codes, less their zero points, and scales at the first two."""

f32, i32, i64, u16, u32, u64 = np.float32, np.int32, np.int64, np.uint16, np.uint32, np.uint64
_E4M3_UZ, _E5M2, _E5M2_UZ, _E2M1 = map(int, (Number.E4M3_UZ, Number.E5M2, Number.E5M2_UZ, Number.E2M1))
_INT8, _UE8M0, _FLOAT32, _BFLOAT16 = map(int, (Number.INT8, Number.UE8M0, Number.FLOAT32, Number.BFLOAT16))
_E4M3, _FLOAT16 = int(Number.E4M3), int(Number.FLOAT16)


@inline
def _get(row: Any, index: Any) -> Any:
    return i64(load64(row, index))


@inline
def _row_address(field: Any, matrix: Any, row: Any) -> Any:
    return _get(field, at.ADDRESS) + matrix * _get(field, at.MATRIX_STEP) + row * _get(field, at.ROW_STEP)


@inline
def _fetch_ahead(field: Any, first: Any, size: Any, rows: Any) -> None:
    """The same run of a later row, to arrive while this one is worked on. No address can make it fault."""
    step = _get(field, at.ROW_STEP)
    for offset in range(0, size if step >= size else 0, 64):
        prefetch(first + rows * step + offset)


@inline
def _e4m3(code: Any) -> Any:
    """A small float is a float16 with its bits moved. This one's NaNs come out as numbers."""
    return half(u16(u16(np.int8(code) << 7) & u16(0xBFFF))) * f32(256)


@inline
def _e2m1(code: Any) -> Any:
    return half(u16(u16(np.int8(code << u64(4)) << 5) & u16(0x8E00))) * f32(16384)


@kernel
def _read_run(first: Any, number: Any, bits: Any, table: Any, count: Any, out: Any) -> bool:
    """Numbers that follow one another in memory, in loops that vectorise. False if they need the table after all."""
    if number <= _E4M3_UZ:
        flip, mask, factor = (0x7F, 0xFF, f32(0.5)) if number == _E4M3_UZ else (0, 0x7F, f32(1))
        for j in range(count):
            store(out, j, _e4m3(load8(first, j)) * factor)
        return bool(peak8(first, count, 1, flip, mask) < mask)
    if number == _BFLOAT16:
        for j in range(count):
            store(out, j, float_of(load16(first, j) << u64(16)))
    elif number == _FLOAT16:
        for j in range(count):
            store(out, j, half(u16(load16(first, j))))
    elif number == _FLOAT32:
        for j in range(count):
            store(out, j, load_float(first, j))
    elif number == _E5M2:
        for j in range(count):
            store(out, j, half(u16(load8(first, j) << u64(8))))
    elif number >= _UE8M0 or number == _E5M2_UZ:
        return False
    elif number == _E2M1:
        for j in range((count + 1) // 2):
            pair = load8(first, j)
            store(out, 2 * j, _e2m1(pair))
            store(out, 2 * j + 1, _e2m1(pair >> u64(4)))
    else:
        sign = u32(0x80 * (number == _INT8))
        lowest = load_float(table, sign)
        if bits == 8:
            for j in range(count):
                store(out, j, f32(i32(load8(first, j) ^ sign)) + lowest)
        else:
            for j in range((count + 1) // 2):
                pair = u32(load8(first, j))
                store(out, 2 * j, f32(i32(pair & u32(15))) + lowest)
                store(out, 2 * j + 1, f32(i32(pair >> u32(4))) + lowest)
    return True


@kernel
def _read(field: Any, tables: Any, matrix: Any, row: Any, left: Any, count: Any, out: Any, ahead: Any) -> None:
    """Columns [left, left + count) of the field's grid, at this row of the weight."""
    number, bits, step = _get(field, at.NUMBER), _get(field, at.BITS), _get(field, at.COL_STEP)
    row_shift, col_shift, table = _get(field, at.ROW_SHIFT), _get(field, at.COL_SHIFT), tables + 1024 * number
    if _get(field, at.BLOCK_ROWS) > 1:
        row //= _get(field, at.BLOCK_ROWS)
    start = _row_address(field, matrix, row >> row_shift)
    interleaved = _get(field, at.INTERLEAVED)
    is_run = 8 * step == bits << col_shift and not (row_shift or interleaved or left * bits % 8)
    if is_run:
        _fetch_ahead(field, start + left * bits // 8, count * bits // 8, ahead)
        if _read_run(start + left * bits // 8, number, bits, table, count, out):
            return
    for j in range(count):
        element = start + ((left + j) >> col_shift) * step
        if bits <= 8:
            slot = (row & ((1 << row_shift) - 1)) | ((left + j) & ((1 << col_shift) - 1))
            bit = ((slot >> 1) + 4 * (slot & 1) if interleaved else slot) * bits
            value = load_float(table, (i64(load8(element, bit >> 3)) >> (bit & 7)) & ((1 << bits) - 1))
        elif bits == 16:
            code = u32(load16(element, 0))
            value = float_of(code << u32(16)) if number == _BFLOAT16 else half(u16(code))
        else:
            value = load_float(element, 0) if number == _FLOAT32 else f32(i32(load32(element, 0)))
        store(out, j, value)


@kernel
def _spread(coded: Any, which: Any, tables: Any, matrix: Any, row: Any, left: Any, count: Any, work: Any) -> None:
    """The scale or the zero point of each of these columns."""
    field, grid, out = coded + 8 * which, work + _GRID, work + (SCALES if which == at.SCALES else _ZEROS)
    if _get(coded, at.GROUPS + at.ADDRESS):
        _read(coded + 8 * at.GROUPS, tables, matrix, i64(0), left, count, work + _ORDER, i64(1))
        for j in range(count):
            store(out, j, np.nan)
        for first in range(0, _get(coded, at.GROUP_COUNT), SPAN):
            groups = min(SPAN, _get(coded, at.GROUP_COUNT) - first)
            _read(field, tables, matrix, row, first, groups, grid, i64(1))
            for j in range(count):
                group = load_float(work + _ORDER, j)
                if group >= first and group < first + groups:
                    store(out, j, load_float(grid, i64(group) - first))
        return
    blocks = _read_blocks(coded, which, tables, matrix, row, left, count, work)
    _fill_blocks(grid, blocks, _get(field, at.BLOCK_COLS), left, count, f32(1), out)


@kernel
def _read_blocks(coded: Any, which: Any, tables: Any, matrix: Any, row: Any, left: Any, count: Any, work: Any) -> Any:
    """Leaves at `_GRID` the scale or the zero point of each block of these columns, and returns their number."""
    field, grid = coded + 8 * which, work + _GRID
    first = left // _get(field, at.BLOCK_COLS)
    blocks = (left + count - 1) // _get(field, at.BLOCK_COLS) - first + 1
    _read(field, tables, matrix, row, first, blocks, grid, i64(1))
    if which == at.SCALES and _get(coded, at.OUTER + at.ADDRESS):
        _read(coded + 8 * at.OUTER, tables, matrix, row, i64(0), i64(1), work + _ORDER, i64(1))
        outer, divides = load_float(work + _ORDER, 0), _get(coded, at.DIVIDES)
        for block in range(blocks):
            store(grid, block, load_float(grid, block) / outer if divides else load_float(grid, block) * outer)
    return blocks


@kernel
def _fill_blocks(grid: Any, blocks: Any, width: Any, left: Any, count: Any, factor: Any, out: Any) -> None:
    j, edge = 0, -(left % width)
    for block in range(blocks):
        edge += width
        stop, value = min(edge, count), load_float(grid, block) * factor
        while j < stop:  # What runs over is written again for the next block.
            fill(out, j, value)
            j += FILL
        j = stop


@inline
def _spread_for_e4m3(coded: Any, tables: Any, matrix: Any, row: Any, left: Any, count: Any, work: Any) -> Any:
    """The scales as `keyed_e4m3` takes them. False if one is too large or too small for it."""
    blocks, fit = _read_blocks(coded, i64(at.SCALES), tables, matrix, row, left, count, work), True
    for block in range(blocks):
        size = abs(load_float(work + _GRID, block))
        fit &= (size < f32(2.0**100)) & ((size > f32(2.0**-100)) | (size == 0))
    _fill_blocks(work + _GRID, blocks, _get(coded, at.SCALES + at.BLOCK_COLS), left, count, f32(256), work + SCALES)
    return fit


@inline
def _begins_block(coded: Any, which: Any, row: Any, before: Any) -> Any:
    height = _get(coded, which + at.BLOCK_ROWS)
    return _get(coded, which + at.ADDRESS) != 0 and (height == 1 or row // height != before // height)


@inline
def _decode_scales(
    coded: Any, tables: Any, matrix: Any, row: Any, before: Any, left: Any, count: Any, work: Any
) -> None:
    if not _get(coded, at.SCALES + at.ADDRESS):
        for j in range(count if before < 0 else 0):
            store(work + SCALES, j, f32(1))
    elif _begins_block(coded, at.SCALES, row, before) or _begins_block(coded, at.OUTER, row, before):
        _spread(coded, i64(at.SCALES), tables, matrix, row, left, count, work)


@kernel
def decode(
    coded: Any, tables: Any, matrix: Any, row: Any, before: Any, ahead: Any, left: Any, count: Any, work: Any
) -> None:
    """`before`: the row whose same columns are in `work`, so that its scales may serve again, or else -1.

    `ahead`: how many rows further on the next call will be.
    """
    _read(coded, tables, matrix, row, left, count, work + CODES, ahead)
    _decode_scales(coded, tables, matrix, row, before, left, count, work)
    if _get(coded, at.ZEROS + at.ADDRESS):
        if _begins_block(coded, at.ZEROS, row, before):
            _spread(coded, i64(at.ZEROS), tables, matrix, row, left, count, work)
        for j in range(count):
            store(work + CODES, j, load_float(work + CODES, j) - load_float(work + _ZEROS, j))


@kernel
def decode_spaced(
    coded: Any, tables: Any, matrix: Any, row: Any, ahead: Any, left: Any, step: Any, count: Any, work: Any
) -> bool:
    """As `decode`, for every `step`th column. False unless codes are bytes in rows, with only blocks of scales."""
    is_packed = _get(coded, at.BITS) != 8 or _get(coded, at.ROW_SHIFT) or _get(coded, at.COL_SHIFT)
    has_more = _get(coded, at.ZEROS + at.ADDRESS) or _get(coded, at.GROUPS + at.ADDRESS)
    if is_packed or has_more or _get(coded, at.COL_STEP) != 1 or not _get(coded, at.SCALES + at.ADDRESS):
        return False
    first, table = _row_address(coded, matrix, row) + left, tables + 1024 * _get(coded, at.NUMBER)
    span, width = (count - 1) * step + 1, _get(coded, at.SCALES + at.BLOCK_COLS)
    _fetch_ahead(coded, first, span, ahead)
    _read_blocks(coded, i64(at.SCALES), tables, matrix, row, left, span, work)
    block, edge = 0, width - left % width
    for j in range(count):
        while j * step >= edge:
            block, edge = block + 1, edge + width
        store(work + CODES, j, load_float(table, i64(load8(first, j * step))))
        store(work + SCALES, j, load_float(work + _GRID, block))
    return True


@inline
def value_at(work: Any, j: Any) -> Any:
    return load_float(work + CODES, j) * load_float(work + SCALES, j)


@inline
def aligned(buffer: Any) -> Any:
    """The first address in an array at which a cache line begins."""
    return i64(buffer.ctypes.data) + 63 & -64


@kernel
def _keyed_sum(work: Any, count: Any) -> Any:
    """Of decoded values. It takes two at a time, which spares the vector unit from widening each."""
    for j in range(count):
        store(work + CODES, j, value_at(work, j) + f32(0))
    store(work + CODES, count, f32(0))
    total, low = u64(0), u64(0xFFFFFFFF)
    for j in range((count + 1) // 2):
        pair, even, odd = load64(work + CODES, j), load64(work + _KEYS, j), load64(work + _NEXT_KEYS, j)
        total += (pair & low) * (even & low) + (pair >> u64(32)) * (odd & low)
    return total


@kernel
def _sum_values(coded: Any, tables: Any, rows: Any, cols: Any, start: Any, stop: Any, buffer: Any, out: Any) -> None:
    """Adds rows [start, stop) of all matrices, one below the other. See `ValueWork.add`."""
    work, agreeing = aligned(buffer), _get(coded, at.AGREEING_ROWS)
    keys = buffer[work + _KEYS - i64(buffer.ctypes.data) :][: 2 * _BUFFER].view(u32)
    is_e4m3 = _get(coded, at.NUMBER) == _E4M3 and _get(coded, at.COL_STEP) == 1
    is_e4m3 = is_e4m3 and not (_get(coded, at.ZEROS + at.ADDRESS) or _get(coded, at.GROUPS + at.ADDRESS))
    for left in range(0, cols, SPAN):
        count = min(SPAN, cols - left)
        fill_column_keys(keys, left, count)
        fill_column_keys(keys[_BUFFER // 4 :], left + 1, count)
        for matrix in range(start // rows, (stop - 1) // rows + 1):
            top, are_spread = max(0, start - matrix * rows), False
            for row in range(top, min(rows, stop - matrix * rows)):
                before, first = row - 1 if row > top else -1, _row_address(coded, matrix, row) + left
                total, done = u64(0), False
                if is_e4m3 and count % E4M3_STEP == 0:  # The usual codes never leave the registers.
                    is_new = _begins_block(coded, at.SCALES, row, before) or _begins_block(coded, at.OUTER, row, before)
                    if is_new or not are_spread:
                        are_spread = _spread_for_e4m3(coded, tables, matrix, row, left, count, work)
                    steps, ahead = count // E4M3_STEP, first + 2 * _get(coded, at.ROW_STEP)
                    total, done = keyed_e4m3(first, work + SCALES, work + _KEYS, work + _NEXT_KEYS, steps, ahead)
                    done = are_spread = done and are_spread
                    before = -1  # `decode` cannot use these scales, nor the next row those that it leaves.
                if not done:
                    decode(coded, tables, matrix, row, before, i64(1), left, count, work)
                    total = _keyed_sum(work, count)
                out[2 * matrix] += row_key(row) * total
                if agreeing:
                    out[2 * matrix + 1] += _disagrees(coded, tables, matrix, row, left, count, work)


@kernel
def _disagrees(coded: Any, tables: Any, matrix: Any, row: Any, left: Any, count: Any, work: Any) -> Any:
    """Whether the scales that `decode` has just read differ from those of the first row of their run."""
    width = _get(coded, at.SCALES + at.BLOCK_COLS)
    blocks, first = (left + count - 1) // width - left // width + 1, row - row % _get(coded, at.AGREEING_ROWS)
    _read(coded + 8 * at.SCALES, tables, matrix, first, left // width, blocks, work + _ORDER, i64(1))
    differences = u64(0)
    for block in range(blocks):
        differences |= load32(work + _GRID, block) ^ load32(work + _ORDER, block)
    return u64(differences != 0)


class Decoder:
    """A `Coded` in the form that the kernels take. It keeps the memory alive."""

    def __init__(self, coded: Coded) -> None:
        self.coded = coded.for_kernels()
        self.integers = array("q", self.coded.integers())
        self.addresses = self.integers.buffer_info()[0], at.TABLES.data_ptr()


class ValueWork:
    """The value sums of many weights, in tasks that threads share."""

    def __init__(self) -> None:
        self._tasks: list[list[tuple[Decoder, int, int, int]]] = []
        self._room = 0

    def add(self, coded: Coded, out: int) -> None:
        """Matrix m adds its values to `sums[out + 2 * m]`, and its flaws to the next."""
        decoder, (matrices, rows, cols) = Decoder(coded), coded.shape
        # Fields that are read across their rows take several times as long.
        cost = cols * (1 if coded.codes.tensor.stride(2) == 1 else 8)
        step = max(1, TASK_VALUES // cost)
        for start in range(0, matrices * rows, step):
            stop = min(start + step, matrices * rows)
            if (stop - start) * cost > self._room:
                self._tasks.append([])
                self._room = TASK_VALUES
            self._room -= (stop - start) * cost
            self._tasks[-1].append((decoder, start, stop, out))

    def add_all(self, out: Sums, team: Team) -> None:
        def add_task(sums: Sums, task: int) -> None:
            for decoder, start, stop, place in self._tasks[task]:
                _sum_values(*decoder.addresses, *decoder.coded.shape[1:], start, stop, work_area(), sums[place:])

        team.add_up(len(self._tasks), out, add_task)


def work_area(count: int = 1) -> np.ndarray:
    """Python holds it, since numba would free an array of which only the address is still in use."""
    return np.empty(count * WORK_BYTES + 64, np.uint8)
