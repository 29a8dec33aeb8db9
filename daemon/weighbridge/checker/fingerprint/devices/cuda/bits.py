"""The Triton kernels that fingerprint bits, and look for non-finite values on the way."""

# mypy: ignore-errors
# Triton's language is not Python's: it has types of its own, and no star expressions.
# ruff: noqa: RUF005

import triton
import triton.language as tl

from weighbridge.checker.fingerprint.devices.cuda import tiles as at
from weighbridge.checker.fingerprint.devices.cuda.program import (
    SCALAR_LANES,
    VECTOR_LANES,
    add,
    entry,
    field_of,
    find_bands,
    find_task,
    find_tile,
    find_vectors,
    keyed_sum,
    load_keys,
    load_vectors,
    make_column_keys,
    make_row_keys,
    mix,
    note,
    small,
)

LOADS = tl.constexpr(4)
"""The vectors that a lane has in flight."""


@triton.jit
def _scan_words(task, BITS: tl.constexpr):
    """`(words & low) + carry` sets the sign bit of each field that reaches the limit."""
    ones = tl.full((), 0xFFFFFFFF // ((1 << BITS) - 1), tl.uint32)
    signs, limit = ones << (BITS - 1), tl.load(task + at.LIMIT).to(tl.uint32)
    return signs - ones, (signs - limit * ones) * (limit != 0).to(tl.uint32), signs


@triton.jit
def _rows(task, out, row_keys, col_keys, BITS: tl.constexpr):
    matrix, near, down, height, top, bottom = find_tile(task, VECTOR_LANES, tl.int32)
    pointers, word, step = find_vectors(task, matrix, near)
    inside = near < small(task, at.NEAR)
    column_keys = load_keys(col_keys + small(task, at.COL), word, inside, 32 // BITS)
    row_keys += small(task, at.ROW)
    first, band_rows, skew = find_bands(task, matrix, tl.int32)
    low, carry, signs = _scan_words(task, BITS)
    seen = tl.zeros((VECTOR_LANES, 4), tl.uint32)
    while top < bottom:
        band = (top + skew) // band_rows
        stop = tl.minimum(bottom, (band + 1) * band_rows - skew)
        sums = tl.zeros((VECTOR_LANES,), tl.uint64)
        while top < stop:
            loaded = ()
            for ahead in tl.static_range(LOADS):
                i = top + ahead * height + down
                words = load_vectors(pointers, i, step, inside & (i < stop))
                loaded = loaded + (words, tl.load(row_keys + i, mask=i < stop, other=0))
            for ahead in tl.static_range(LOADS):
                sums += keyed_sum(loaded[2 * ahead], column_keys, BITS) * loaded[2 * ahead + 1].to(tl.uint64)
                seen |= (loaded[2 * ahead] & low) + carry
            top += LOADS * height
        add(out + first + band, sums)
        top = stop
    note(out + tl.load(task + at.FOUND) + matrix, (seen & signs) != 0)


@entry
def sum_rows(table, start, count, out, row_keys, col_keys, tables):
    task = find_task(table + start, count)
    width = small(task, at.WIDTH)
    if width == 1:
        _rows(task, out, row_keys, col_keys, 8)
    elif width == 2:
        _rows(task, out, row_keys, col_keys, 16)
    else:
        _rows(task, out, row_keys, col_keys, 32)


@triton.jit
def _columns(task, out, row_keys, col_keys, BITS: tl.constexpr):
    """A lane keeps a sum for each of its rows, and keys those at the end."""
    COUNT: tl.constexpr = 32 // BITS
    matrix, near, down, height, left, right = find_tile(task, VECTOR_LANES, tl.int32)
    pointers, word, step = find_vectors(task, matrix, near)
    vectors = small(task, at.NEAR)
    inside = near < vectors
    col_keys += small(task, at.COL)
    low, carry, signs = _scan_words(task, BITS)
    seen = tl.zeros((VECTOR_LANES, 4), tl.uint32)
    sums = ()
    for _ in tl.static_range(COUNT):
        sums = sums + (tl.zeros((VECTOR_LANES, 4), tl.uint64),)
    while left < right:
        loaded = ()
        for ahead in tl.static_range(LOADS):
            j = left + ahead * height + down
            words = load_vectors(pointers, j, step, inside & (j < right))
            loaded = loaded + (words, tl.load(col_keys + j, mask=j < right, other=0).to(tl.uint32, bitcast=True))
        added = ()
        for k in tl.static_range(COUNT):
            total = sums[k]
            for ahead in tl.static_range(LOADS):
                key = loaded[2 * ahead + 1].to(tl.uint64)[:, None]
                total += field_of(loaded[2 * ahead], k, BITS).to(tl.uint64) * key
            added = added + (total,)
        sums = added
        for ahead in tl.static_range(LOADS):
            seen |= (loaded[2 * ahead] & low) + carry
        left += LOADS * height

    row_keys += small(task, at.ROW)
    keyed = ()
    for k in tl.static_range(COUNT):
        keyed = keyed + (sums[k] * tl.load(row_keys + word * COUNT + k, mask=inside[:, None], other=0).to(tl.uint64),)
    first, band_rows, skew = find_bands(task, matrix, tl.int32)
    top = tl.min(near) * (4 * COUNT)
    bottom = tl.minimum(tl.max(near) + 1, vectors) * (4 * COUNT)
    while top < bottom:
        band = (top + skew) // band_rows
        stop = (band + 1) * band_rows - skew
        terms = tl.zeros((VECTOR_LANES, 4), tl.uint64)
        for k in tl.static_range(COUNT):
            terms += keyed[k] * ((word * COUNT + k >= top) & (word * COUNT + k < stop)).to(tl.uint64)
        add(out + first + band, tl.sum(terms, 1))
        top = stop
    note(out + tl.load(task + at.FOUND) + matrix, (seen & signs) != 0)


@entry
def sum_columns(table, start, count, out, row_keys, col_keys, tables):
    task = find_task(table + start, count)
    width = small(task, at.WIDTH)
    if width == 1:
        _columns(task, out, row_keys, col_keys, 8)
    elif width == 2:
        _columns(task, out, row_keys, col_keys, 16)
    else:
        _columns(task, out, row_keys, col_keys, 32)


@triton.jit
def _load_element(addresses, mask, width):
    if width == 1:
        element = tl.load(addresses.to(tl.pointer_type(tl.uint8)), mask=mask, other=0).to(tl.uint64)
    elif width == 2:
        element = tl.load(addresses.to(tl.pointer_type(tl.uint16)), mask=mask, other=0).to(tl.uint64)
    elif width == 4:
        element = tl.load(addresses.to(tl.pointer_type(tl.uint32)), mask=mask, other=0).to(tl.uint64)
    else:
        element = tl.load(addresses.to(tl.pointer_type(tl.uint64)), mask=mask, other=0)
    return element


@entry
def sum_strided(table, start, count, out, row_keys, col_keys, tables):
    task = find_task(table + start, count)
    matrix, near, down, height, top, bottom = find_tile(task, SCALAR_LANES, tl.int64)
    width, step, row = small(task, at.WIDTH), tl.load(task + at.FAR_STEP), tl.load(task + at.ROW)
    addresses = tl.load(task + at.ADDRESS) + matrix * tl.load(task + at.MATRIX_STEP)
    addresses += near * tl.load(task + at.NEAR_STEP)
    inside, column_keys = near < tl.load(task + at.NEAR), make_column_keys(near + tl.load(task + at.COL))
    first, band_rows, skew = find_bands(task, matrix, tl.int64)
    limit = tl.load(task + at.LIMIT).to(tl.uint64)
    low = (tl.full((), 1, tl.uint64) << (8 * width - 1).to(tl.uint64)) - 1
    seen = tl.zeros((SCALAR_LANES,), tl.int1)
    while top < bottom:
        band = (top + skew) // band_rows
        stop = tl.minimum(bottom, (band + 1) * band_rows - skew)
        sums = tl.zeros((SCALAR_LANES,), tl.uint64)
        while top < stop:
            i = top + down
            element = _load_element(addresses + i * step, inside & (i < stop), width)
            seen |= ((element & low) >= limit) | (element == limit)
            if width == 8:
                element = mix(element)
            sums += element * make_row_keys(i + row)
            top += height
        add(out + first + band, sums * column_keys)
        top = stop
    note(out + tl.load(task + at.FOUND) + matrix, seen & (limit != 0))
