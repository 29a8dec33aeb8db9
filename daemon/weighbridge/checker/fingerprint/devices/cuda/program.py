"""What every Triton program does: find its task and its tile, load, make keys, and add its sums."""

# Triton reads a kernel's annotations as its own types, and allows no others.
# mypy: ignore-errors

import triton
import triton.language as tl

from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.devices.cuda import tiles as at

VECTOR_LANES, SCALAR_LANES = tl.constexpr(at.VECTOR_LANES), tl.constexpr(at.SCALAR_LANES)
MIX_A, MIX_B, ROW_STEP = tl.constexpr(keys.MIX_A), tl.constexpr(keys.MIX_B), tl.constexpr(keys.ROW_STEP)
COLUMN_START, LOW_31 = tl.constexpr(keys.COLUMN_START), tl.constexpr(keys.LOW_31)
COLUMN_A, COLUMN_B = tl.constexpr(keys.COLUMN_A), tl.constexpr(keys.COLUMN_B)

entry = triton.jit(do_not_specialize=["start", "count"])
"""Triton would otherwise compile anew for each pattern of divisibility in these."""


@triton.jit
def small(integers, INDEX: tl.constexpr):
    return tl.load(integers + INDEX).to(tl.int32)


@triton.jit
def find_task(tasks, count):
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) >> 1
        is_later = small(tasks + middle * at.TASK_INTEGERS, at.FIRST_PROGRAM) > tl.program_id(0)
        low = tl.where(is_later, low, middle)
        high = tl.where(is_later, middle, high)
    return tasks + low * at.TASK_INTEGERS


@triton.jit
def find_tile(task, LANES: tl.constexpr, INDEX: tl.constexpr):
    """The matrix; each lane's near place and far offset; the far steps that the lanes span; and the far range."""
    program = tl.program_id(0) - small(task, at.FIRST_PROGRAM)
    strips, runs, shift = small(task, at.STRIPS), small(task, at.RUNS), small(task, at.LANE_SHIFT)
    lane, run = tl.arange(0, LANES), small(task, at.RUN)
    near = ((program % strips).to(INDEX) << shift) + (lane & ((1 << shift) - 1))
    top = (program // strips % runs).to(INDEX) * run
    bottom = tl.minimum(top + run, tl.load(task + at.FAR).to(INDEX))
    return (program // strips // runs).to(tl.int64), near, lane >> shift, LANES >> shift, top, bottom


@triton.jit
def find_vectors(task, matrix, near):
    """Pointers to each lane's four words at far place 0, the words' near places, and the far step in vectors."""
    address = tl.load(task + at.ADDRESS) + matrix * tl.load(task + at.MATRIX_STEP)
    word = near[:, None] * 4 + tl.arange(0, 4)[None, :]
    first = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
    return first + word, word, tl.load(task + at.FAR_STEP) >> 4


@triton.jit
def load_vectors(pointers, far, step, mask):
    # The weights are read once, so they should not push the keys out of the cache.
    return tl.load(pointers + (far * step * 4)[:, None], mask=mask[:, None], other=0, eviction_policy="evict_first")


@triton.jit
def load_keys(table, word, mask, COUNT: tl.constexpr):
    """For each of the COUNT fields of a word, its column's key."""
    found = ()
    for k in tl.static_range(COUNT):
        found = found + (tl.load(table + word * COUNT + k, mask=mask[:, None], other=0).to(tl.uint32, bitcast=True),)  # noqa: RUF005
    return found


@triton.jit
def field_of(words, INDEX: tl.constexpr, BITS: tl.constexpr):
    if BITS < 32:
        words = (words >> (INDEX * BITS)) & ((1 << BITS) - 1)
    return words


@triton.jit
def keyed_sum(words, column_keys, BITS: tl.constexpr):
    """For each lane, the sum of its fields times their keys."""
    total = tl.zeros_like(words).to(tl.uint64)
    for k in tl.static_range(32 // BITS):
        total += field_of(words, k, BITS).to(tl.uint64) * column_keys[k].to(tl.uint64)
    return tl.sum(total, 1)


@triton.jit
def find_bands(task, matrix, INDEX: tl.constexpr):
    """The place of the matrix's first sum, the rows in a band, and how many of the first band's are missing."""
    first = tl.load(task + at.OUT) + matrix * tl.load(task + at.BANDS)
    return first, tl.load(task + at.BAND_ROWS).to(INDEX), tl.load(task + at.SKEW).to(INDEX)


@triton.jit
def add(place, sums):
    tl.atomic_add(place, tl.sum(sums).to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit
def note(place, hits):
    if tl.max(hits.to(tl.int32)) != 0:
        tl.atomic_add(place, 1, sem="relaxed")


@triton.jit
def mix(words):
    words = (words ^ (words >> 30)) * tl.full((), MIX_A, tl.uint64)
    words = (words ^ (words >> 27)) * tl.full((), MIX_B, tl.uint64)
    return words ^ (words >> 31)


@triton.jit
def make_row_keys(rows):
    return mix((rows + 1).to(tl.uint64) * tl.full((), ROW_STEP, tl.uint64)) | 1


@triton.jit
def make_column_keys(columns):
    words = (columns.to(tl.uint32) + COLUMN_START) & LOW_31
    words = ((words ^ (words >> 16)) * COLUMN_A) & LOW_31
    words = ((words ^ (words >> 15)) * COLUMN_B) & LOW_31
    return (((words ^ (words >> 16)) << 1) | 1).to(tl.uint64)
