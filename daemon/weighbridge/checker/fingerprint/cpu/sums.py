"""The numba kernel. It reads raw addresses, so one compiled function serves every dtype and layout."""

import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
from numba import carray

from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.cpu.intrinsics import (
    fetch_and_add,
    inline,
    kernel,
    load8,
    load16,
    load32,
    load64,
    native,
    pointer_to,
)
from weighbridge.checker.fingerprint.cpu.threads import ALONE, Team, idle
from weighbridge.checker.fingerprint.cpu.vectors import ROW_BYTES, row_scanner
from weighbridge.checker.fingerprint.jobs import Job, Table
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.pauses import pause_point

TASK_BYTES = 8 << 20
"""The most that a thread takes at a time."""
TASKS_FOR_EACH, SMALLEST_TASK_BYTES = 16, 1 << 20
SPAN = 1 << 15
"""The most columns whose keys are at hand at once."""
BLOCK = 256
"""Rows summed before their keys are applied."""
SCANNED_BYTES = 256 << 10
"""Where one loop cannot do both: what is summed, and then scanned for non-finite values while it is in the cache."""

u32, u64 = np.uint32, np.uint64


@inline
def _mix(word: Any) -> Any:
    word = (word ^ (word >> u64(30))) * u64(keys.MIX_A)
    word = (word ^ (word >> u64(27))) * u64(keys.MIX_B)
    return word ^ (word >> u64(31))


@inline
def row_key(row: Any) -> Any:
    return _mix(u64(row + 1) * u64(keys.ROW_STEP)) | u64(1)


@kernel
def fill_column_keys(table: Any, start: Any, count: Any) -> None:
    for j in range(count):
        key = (start + j + keys.COLUMN_START) & keys.LOW_31
        key = ((key ^ (key >> 16)) * keys.COLUMN_A) & keys.LOW_31
        key = ((key ^ (key >> 15)) * keys.COLUMN_B) & keys.LOW_31
        table[j] = ((key ^ (key >> 16)) << 1) | 1


@inline
def _load_mixed(address: Any, index: Any) -> Any:
    return _mix(load64(address, index))


def _block_summer(load: Any, width: int) -> Any:
    """`sums[i] = sum over j of table[j] * bits[i, j]`, for one width of element."""

    @inline
    def summer(address: Any, rows: Any, cols: Any, row_stride: Any, col_stride: Any, table: Any, sums: Any) -> None:
        step = row_stride * width
        if col_stride == 1:
            # Four rows share each load of a key, and keep four streams from memory in flight.
            quarter = rows // 4
            for i in range(quarter):
                first, apart = address + i * step, quarter * step
                a = b = c = d = u64(0)
                for j in range(cols):
                    key = u64(table[j])
                    a += key * load(first, j)
                    b += key * load(first + apart, j)
                    c += key * load(first + 2 * apart, j)
                    d += key * load(first + 3 * apart, j)
                sums[i], sums[i + quarter], sums[i + 2 * quarter], sums[i + 3 * quarter] = a, b, c, d
            for i in range(4 * quarter, rows):
                a = u64(0)
                for j in range(cols):
                    a += u64(table[j]) * load(address + i * step, j)
                sums[i] = a
            return
        for i in range(rows):
            sums[i] = 0
        for j in range(cols):
            key, column = u64(table[j]), address + j * col_stride * width
            if row_stride == 1:
                for i in range(rows):
                    sums[i] += key * load(column, i)
            else:
                for i in range(rows):
                    sums[i] += key * load(column, i * row_stride)

    return summer


_sum8, _sum16 = _block_summer(load8, 1), _block_summer(load16, 2)
_sum32, _sum64 = _block_summer(load32, 4), _block_summer(_load_mixed, 8)


@kernel
def _sum_block(
    address: Any, width: Any, rows: Any, cols: Any, row_stride: Any, col_stride: Any, table: Any, sums: Any
) -> None:
    if width == 2:
        _sum16(address, rows, cols, row_stride, col_stride, table, sums)
    elif width == 1:
        _sum8(address, rows, cols, row_stride, col_stride, table, sums)
    elif width == 4:
        _sum32(address, rows, cols, row_stride, col_stride, table, sums)
    else:
        _sum64(address, rows, cols, row_stride, col_stride, table, sums)


def _peak_finder(load: Any, kind: Any) -> Any:
    @inline
    def peak_of(address: Any, count: Any, stride: Any, flip: Any, mask: Any) -> Any:
        peak, flip, mask = kind(0), kind(flip), kind(mask)
        if stride == 1:
            for j in range(count):
                peak = max(peak, kind((kind(load(address, j)) ^ flip) & mask))
        else:
            for j in range(count):
                peak = max(peak, kind((kind(load(address, j * stride)) ^ flip) & mask))
        return u64(peak)

    return peak_of


peak8, _peak16 = _peak_finder(load8, np.uint8), _peak_finder(load16, np.uint16)
_peak32, _peak64 = _peak_finder(load32, u32), _peak_finder(load64, u64)


@kernel
def _reaches(address: Any, width: Any, rows: Any, cols: Any, row_stride: Any, col_stride: Any, limit: Any) -> bool:
    if row_stride == 1 and (col_stride != 1 or cols == 1):
        rows, cols, row_stride, col_stride = cols, rows, col_stride, row_stride
    if row_stride == cols * col_stride:
        rows, cols = 1, rows * cols
    flip, mask = 0, (1 << (8 * width - 1)) - 1
    if width == 1 and limit > mask:
        flip, mask, limit = limit ^ 0xFF, 0xFF, 0xFF
    for i in range(rows):
        first = address + i * row_stride * width
        if width == 2:
            peak = _peak16(first, cols, col_stride, 0, mask)
        elif width == 1:
            peak = peak8(first, cols, col_stride, flip, mask)
        elif width == 4:
            peak = _peak32(first, cols, col_stride, 0, mask)
        else:
            peak = _peak64(first, cols, col_stride, 0, 2**63 - 1)
        if peak >= u64(limit):
            return True
    return False


_scan8, _scan16 = row_scanner(1), row_scanner(2)


@kernel
def _sum_and_scan(address: Any, width: Any, rows: Any, cols: Any, row_stride: Any, table: Any, sums: Any) -> Any:
    """As `_sum_block`, for a multiple of four rows that a `row_scanner` takes. Returns their peak."""
    quarter, peak = rows // 4, u64(0)
    apart, size, keys = quarter * row_stride * width, cols * width, np.int64(table.ctypes.data)
    for i in range(quarter):
        first = address + i * row_stride * width
        a, b, c, d, own = _scan16(first, apart, size, keys) if width == 2 else _scan8(first, apart, size, keys)
        sums[i], sums[i + quarter], sums[i + 2 * quarter], sums[i + 3 * quarter] = a, b, c, d
        peak = max(peak, own)
    return peak


@kernel
def _run(jobs: Any, ends: Any, low: Any, high: Any, first_keys: Any, out: Any, scratch: Any) -> None:
    """Adds up the bytes [low, high) of all jobs laid end to end, each cut into strips of SPAN columns.

    A row of a strip belongs to the call in whose range it starts.
    """
    sums, later_keys = scratch
    index, above = 0, len(jobs)
    while index < above:
        middle = (index + above) // 2
        index, above = (middle + 1, above) if ends[middle] <= low else (index, middle)
    while index < len(jobs):
        job = jobs[index]
        address, width, matrices, rows, cols = job[0], job[1], job[2], job[3], job[4]
        matrix_stride, row_stride, col_stride = job[5], job[6], job[7]
        row, col, band_rows, bands, target = job[8], job[9], job[10], job[11], job[12]
        limit, found = job[13], job[14]
        start = ends[index] - matrices * rows * cols * width
        if start >= high:
            return
        index += 1
        for left in range(0, cols, SPAN):
            count = min(SPAN, cols - left)
            origin, row_bytes = start + left * matrices * rows * width, count * width
            at = max(0, (low - origin + row_bytes - 1) // row_bytes)
            stop = min(matrices * rows, (high - origin + row_bytes - 1) // row_bytes)
            if at >= stop:
                continue
            if col + left + count <= len(first_keys):
                table = first_keys[col + left :]
            else:
                fill_column_keys(later_keys, col + left, count)
                table = later_keys[0:]
            is_scanned = limit != 0 and col_stride == 1
            at_once = is_scanned and width <= 2 and limit < 1 << (8 * width - 1) and row_bytes % ROW_BYTES == 0
            most = min(BLOCK, max(4, SCANNED_BYTES // row_bytes)) if is_scanned and not at_once else BLOCK
            while at < stop:
                matrix, top = at // rows, at % rows
                height = min(most, rows - top, stop - at)
                corner = address + (matrix * matrix_stride + top * row_stride + left * col_stride) * width
                if at_once and height >= 4:
                    height -= height % 4
                    reached = _sum_and_scan(corner, width, height, count, row_stride, table, sums) >= u64(limit)
                else:
                    _sum_block(corner, width, height, count, row_stride, col_stride, table, sums)
                    reached = limit != 0 and _reaches(corner, width, height, count, row_stride, col_stride, limit)
                if reached:
                    fetch_and_add(out, found + matrix, u64(1))
                band = target + matrix * bands + (row + top) // band_rows - row // band_rows
                room, total = band_rows - (row + top) % band_rows, u64(0)
                for i in range(height):
                    total += row_key(row + top + i) * sums[i]
                    room -= 1
                    if room == 0 or i == height - 1:
                        fetch_and_add(out, band, total)
                        band, room, total = band + 1, band_rows, u64(0)
                at += height


FIRST_KEYS = keys.column_keys(0, 1 << 17)
_KEYS_ADDRESS, _KEY_COUNT, _JOB_FIELDS = FIRST_KEYS.ctypes.data, len(FIRST_KEYS), len(Job._fields)
# The integers that the threads of one reading share. Each thread advances the first two.
_NEXT, _DONE, _STOP, _TASK, _JOBS, _JOB_COUNT, _ENDS, _KEYS, _OUT, _OUT_SIZE, _SHARED = range(11)


@native
def _take_tasks(address: Any) -> None:
    shared = carray(address, _SHARED, np.int64)
    jobs = carray(pointer_to(shared[_JOBS]), (shared[_JOB_COUNT], _JOB_FIELDS), np.int64)
    ends = carray(pointer_to(shared[_ENDS]), shared[_JOB_COUNT], np.int64)
    first_keys = carray(pointer_to(shared[_KEYS]), _KEY_COUNT, u32)
    out = carray(pointer_to(shared[_OUT]), shared[_OUT_SIZE], u64)
    scratch, size, stop = (np.empty(BLOCK, u64), np.empty(SPAN, u32)), shared[_TASK], shared[_STOP]
    low = fetch_and_add(shared, _NEXT, size)
    while low < stop:
        high = min(low + size, stop)
        _run(jobs, ends, low, high, first_keys, out, scratch)
        fetch_and_add(shared, _DONE, high - low)
        low = fetch_and_add(shared, _NEXT, size)


class Work:
    """Jobs, ready to be read in any number of slices. The caller keeps their memory alive."""

    def __init__(self, jobs: Sequence[tuple[int, ...]] | Table) -> None:
        if isinstance(jobs, np.ndarray):
            self._table = array("q", jobs.astype(np.int64, copy=False).tobytes())
            self._ends = array("q", jobs[:, 1:5].prod(axis=1).cumsum().tobytes())
        else:  # For the few jobs of one module, numpy would take longer to start than this takes.
            self._table = array("q", itertools.chain(*jobs))
            self._ends = array("q", itertools.accumulate([math.prod(job[1:5]) for job in jobs]))
        self.bytes = self._ends[-1] if self._ends else 0

    def shifted(self, by: Sequence[int]) -> "Work":
        """The same jobs, each at an address that is so many bytes higher."""
        other = Work.__new__(Work)
        other._table, other._ends, other.bytes = self._table[:], self._ends, self.bytes
        for job, step in enumerate(by):
            other._table[job * _JOB_FIELDS] += step
        return other

    def add(
        self, low: int, high: int, out: "Sums | array[int]", team: Team = ALONE, meanwhile: Callable[[], object] = idle
    ) -> None:
        """This thread calls `meanwhile` before it joins the others. Alone it reads first, which fills the cache."""
        assert out.typecode == "Q" if isinstance(out, array) else out.dtype == u64 and out.flags.c_contiguous
        high = min(high, self.bytes)
        if low >= high:
            meanwhile()
            return
        (table, _), (ends, count) = self._table.buffer_info(), self._ends.buffer_info()
        # One module's weights make few whole tasks, and a thread would wait for the last.
        size = min(TASK_BYTES, max((high - low) // (TASKS_FOR_EACH * team.size), SMALLEST_TASK_BYTES))
        first = out.buffer_info()[0] if isinstance(out, array) else out.ctypes.data
        shared = array("q", (low, low, high, size, table, count, ends, _KEYS_ADDRESS, first, len(out)))
        if team.size > 1 and high - low > size:
            team.run(_take_tasks().ctypes, c_void_p(shared.buffer_info()[0]), -(-(high - low) // size), meanwhile)
        else:
            _take_tasks().ctypes(shared.buffer_info()[0])
            meanwhile()
        if shared[_DONE] < high:  # A C function cannot raise.
            raise MemoryError("there was no memory for the fingerprint kernel")

    def add_all(self, out: "Sums | array[int]", team: Team, meanwhile: Callable[[], object] = idle) -> None:
        """The check may pause while no thread is at work."""
        step = TASK_BYTES * team.tasks_between_pauses
        for low in range(0, self.bytes or 1, step):
            pause_point()
            self.add(low, low + step, out, team, idle if low else meanwhile)
