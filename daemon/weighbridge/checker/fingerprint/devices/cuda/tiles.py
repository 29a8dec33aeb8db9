"""Sorts reads by the kernel that suits their layout, and cuts them into the tiles that its programs take.

A program is one warp. Its lanes lie along the *near* axis, which is the one that is contiguous in memory, and it steps
along the *far* axis. Where the near axis is short, the spare lanes take several far steps at once.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from weighbridge.checker.fingerprint.coded import Coded, Number
from weighbridge.checker.fingerprint.devices.reads import BitsRead, Read, ValuesRead
from weighbridge.checker.fingerprint.jobs import MAX_OFFSET, Job

VECTOR_BYTES = 16
"""What a lane loads at once, in the kernels for aligned memory."""
VECTOR_LANES, SCALAR_LANES = 32, 128
LINE_SHIFT = 3
"""A strip narrower than 8 lanes would use only a part of each cache line."""
KEYS = 1 << 19
"""The rows, and the columns, whose keys are in a table."""
MIN_STEPS, MAX_STEPS = 16, 256
WANTED_PROGRAMS = 1 << 14
"""A few times the warps that a large GPU holds. A small launch has shorter programs, to come near that."""

Integers = npt.NDArray[np.int64]


class Variant(IntEnum):
    ROWS = 0
    """Aligned, contiguous rows."""
    COLUMNS = 1
    """Aligned, contiguous columns: a transposed view, or a vector that is read as a column."""
    STRIDED = 2
    """Any layout and any offsets, an element at a time. It computes its keys."""
    BYTE_CODES = 3
    """As ROWS, and the values of E4M3 or INT8 codes in the same pass."""
    NIBBLE_CODES = 4
    """The same for E2M1 or INT4."""
    ANY_CODES = 5
    """The values of any weight, a value at a time."""


_SCALAR = (Variant.STRIDED, Variant.ANY_CODES)

# A task's integers. NEAR counts vectors or elements, and steps count bytes. Row i is in band (i + SKEW) // BAND_ROWS.
FIRST_PROGRAM, RUNS, RUN, ADDRESS, OUT, FOUND, VALUES, CODED, WIDTH, NEAR, FAR, MATRIX_STEP, FAR_STEP = range(13)
NEAR_STEP, ROW, COL, BAND_ROWS, SKEW, BANDS, LIMIT, LANE_SHIFT, STRIPS, TASK_INTEGERS = range(13, 23)

_FUSED = {(Number.E4M3, 8, 1), (Number.INT8, 8, 1), (Number.E2M1, 4, 1), (Number.LESS_8, 4, 4)}
"""The number, its bits, and the bytes of the tensor's elements."""
_SCALE_RUN = 16
"""A lane takes one scale for this many values."""


class Launch(NamedTuple):
    variant: Variant
    start: int
    """Where its tasks begin in the table."""
    tasks: int
    programs: int
    bytes: int
    """Of tensors, counting each scale once."""


class Plan(NamedTuple):
    table: Integers
    launches: list[Launch]
    """At most one of each variant."""
    rows: int
    cols: int
    """How many keys of each kind they load."""


class _Task(NamedTuple):
    job: Job
    """With no bands, its bits are not wanted."""
    variant: Variant | None = None
    values: int = 0
    coded: int = 0
    other_bytes: int = 0


class _Layout(NamedTuple):
    """What tasks of the same form share."""

    variant: Variant
    integers: tuple[int, ...]
    """Those from WIDTH on."""
    far: int
    height: int
    """The far places that the lanes take in one step."""
    strips: int
    """Of all its matrices."""
    bytes: int
    rows: int
    cols: int


def plan(reads: Sequence[Read], base: int) -> Plan:
    """`base` is the place of the first sum."""
    tasks: list[_Task] = []
    at_address: dict[int, int] = {}
    table: list[int] = []
    for read in reads:
        if isinstance(read, BitsRead):
            at_address[read.job.address] = len(tasks)
            tasks.append(_Task(read.job))
        else:
            _add_values(read, len(table), tasks, at_address)
            table += read.coded.integers()
    by_variant: defaultdict[Variant, list[tuple[_Task, _Layout]]] = defaultdict(list)
    rows = cols = 0
    for task in tasks:
        layout = _layout(task.job.address % VECTOR_BYTES, task.job[1:12], task.job.limit, task.variant)
        by_variant[layout.variant].append((task, layout))
        rows, cols = max(rows, layout.rows), max(cols, layout.cols)
    launches = [_add_launch(table, variant, own, base) for variant, own in sorted(by_variant.items())]
    return Plan(np.array(table, np.int64), launches, rows, cols)


def _add_launch(table: list[int], variant: Variant, tasks: list[tuple[_Task, _Layout]], base: int) -> Launch:
    steps = sum(layout.strips * layout.far // layout.height for _, layout in tasks) // WANTED_PROGRAMS
    steps = min(max(steps, MIN_STEPS), MAX_STEPS) // MIN_STEPS * MIN_STEPS
    start, programs, size = len(table), 0, 0
    for (job, _, values, coded, other_bytes), layout in tasks:
        runs = -(-layout.far // (run := steps * layout.height))
        table += programs, runs, run, job.address, job.out - base, job.found - base, values - base, coded
        table += layout.integers
        programs += runs * layout.strips
        size += layout.bytes + other_bytes
    return Launch(variant, start, len(tasks), programs, size)


@functools.lru_cache(maxsize=4096)
def _layout(misalignment: int, form: tuple[int, ...], limit: int, variant: Variant | None) -> _Layout:
    along = job = Job._make((misalignment, *form, 0, limit, 0))
    turned = job._replace(
        rows=job.cols, cols=job.rows, row=job.col, col=job.row, row_stride=job.col_stride, col_stride=job.row_stride
    )
    if variant is None:
        variant = Variant.ROWS if _has_aligned_rows(job) else Variant.STRIDED
        if variant is Variant.STRIDED and _has_aligned_rows(turned):
            along, variant = turned, Variant.COLUMNS
    is_scalar = variant in _SCALAR
    lanes, near = (SCALAR_LANES, along.cols) if is_scalar else (VECTOR_LANES, along.cols * job.width // VECTOR_BYTES)
    shift = _lane_shift(lanes, near, along.rows)
    if is_scalar and job.row_stride < job.col_stride and job.rows >= lanes >> LINE_SHIFT:
        shift = min(shift, LINE_SHIFT)  # The rows are the closer in memory.
    strips, band_rows = -(-near // (1 << shift)), min(job.band_rows, job.rows)
    skew = band_rows - min(job.band_rows - job.row % job.band_rows, band_rows)
    steps = (stride * job.width for stride in (job.matrix_stride, along.row_stride, along.col_stride))
    integers = (job.width, near, along.rows, *steps, job.row, job.col, band_rows, skew, job.bands, limit, shift, strips)
    size = 0 if variant is Variant.ANY_CODES else math.prod(job[1:5])
    cols = job.col + job.cols * (2 * job.width if variant is Variant.NIBBLE_CODES else 1)
    keys = (0, 0) if is_scalar else (job.row + job.rows, cols)
    return _Layout(variant, integers, along.rows, lanes >> shift, job.matrices * strips, size, *keys)


def _lane_shift(lanes: int, near: int, far: int) -> int:
    """The widest strip, of 2**shift lanes, that idles few of them."""
    shifts = (shift for shift in range(lanes.bit_length()) if shift >= LINE_SHIFT or near <= 1 << shift)
    steps = {shift: -(-near // (1 << shift)) * -(-far // (lanes >> shift)) for shift in shifts}
    return max(shift for shift in steps if 16 * steps[shift] <= 17 * min(steps.values()))


def _add_values(read: ValuesRead, coded_at: int, tasks: list[_Task], at_address: dict[int, int]) -> None:
    coded, codes = read.coded, read.coded.codes.tensor
    others = sum(field.tensor.nbytes for field in coded.fields[1:] if field)
    whole = Job(codes.data_ptr(), codes.element_size(), *codes.shape, *codes.stride(), 0, 0, MAX_OFFSET, 0, 0)  # type: ignore[call-arg]
    if not (_can_fuse(coded) and _has_aligned_rows(whole)):
        values = whole._replace(rows=coded.shape[1], cols=coded.shape[2])
        tasks.append(_Task(values, Variant.ANY_CODES, read.out, coded_at, others + codes.nbytes))
        return
    variant = Variant.NIBBLE_CODES if coded.codes.bits == 4 else Variant.BYTE_CODES
    shared = _reads_of(whole, tasks, at_address)
    if not shared:
        shared = [len(tasks)]
        tasks.append(_Task(whole))
    for index in shared:
        tasks[index] = _Task(tasks[index].job, variant, read.out, coded_at, others if index == shared[0] else 0)


def _can_fuse(coded: Coded) -> bool:
    codes, scales, cols = coded.codes, coded.scales, coded.shape[2]
    width = codes.tensor.element_size()
    return (
        (codes.number, codes.bits or 8 * width, width) in _FUSED
        and not (coded.zeros or coded.groups or codes.packs_rows or codes.interleaved)
        and codes.tensor.shape == (*coded.shape[:2], cols / codes.per_element[1])
        and cols <= KEYS
        and scales is not None
        and (scales.block[0] == 1 or codes.bits != 4)
        and (scales.block[1] % _SCALE_RUN == 0 or scales.block[1] >= cols)
    )


def _reads_of(whole: Job, tasks: list[_Task], at_address: dict[int, int]) -> list[int]:
    """The tasks that read just these codes' bits, from top to bottom, if there are such."""
    found, row = [], 0
    while row < whole.rows:
        index = at_address.get(whole.address + row * whole.row_stride * whole.width)
        if index is None or tasks[index].variant is not None:
            return []
        job = tasks[index].job
        form = (job.width, job.matrices, job.cols, job.row_stride, job.col_stride, job.row, job.col, job.limit)
        if form != (whole.width, whole.matrices, whole.cols, whole.row_stride, whole.col_stride, row, 0, 0):
            return []
        if job.matrices > 1 and job.matrix_stride != whole.matrix_stride:
            return []
        found.append(index)
        row += job.rows
    return found if row == whole.rows else []


def _has_aligned_rows(job: Job) -> bool:
    """Whether the kernels that load vectors can read it."""
    steps = job.cols | job.row_stride * (job.rows > 1) | job.matrix_stride * (job.matrices > 1)
    return (
        job.col_stride == 1
        and job.width <= 4
        and (job.address | steps * job.width) % VECTOR_BYTES == 0
        and max(job.row + job.rows, job.col + job.cols) <= KEYS
        and job.limit < 1 << 8 * job.width - 1
    )
