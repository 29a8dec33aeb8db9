"""The Triton kernels that decode a `Coded` in registers, and fingerprint its values."""

# mypy: ignore-errors
# Triton's language is not Python's: it has types of its own, and no star expressions.
# ruff: noqa: RUF005

import triton
import triton.language as tl

from weighbridge.checker.fingerprint import coded as of
from weighbridge.checker.fingerprint.coded import Number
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
    note,
    small,
)

E4M3, E2M1, INT8, LESS_8 = (tl.constexpr(int(one)) for one in (Number.E4M3, Number.E2M1, Number.INT8, Number.LESS_8))
FLOAT32, BFLOAT16, FLOAT16 = (tl.constexpr(int(one)) for one in (Number.FLOAT32, Number.BFLOAT16, Number.FLOAT16))
LOADS = tl.constexpr(2)
"""The vectors that a lane has in flight. Decoding takes longer than loading."""


@triton.jit
def _open(field, matrix, columns):
    """What `_read` needs to read these columns of a field's grid, in any row."""
    shift, bits = small(field, of.COL_SHIFT), small(field, of.BITS)
    addresses = tl.load(field + of.ADDRESS) + matrix * tl.load(field + of.MATRIX_STEP)
    addresses += (columns >> shift).to(tl.int64) * tl.load(field + of.COL_STEP)
    rows = small(field, of.ROW_SHIFT), tl.load(field + of.ROW_STEP)
    return addresses, (columns & ((1 << shift) - 1)), rows, small(field, of.INTERLEAVED), small(field, of.NUMBER), bits


@triton.jit
def _open_blocks(field, matrix, columns):
    return _open(field, matrix, columns // small(field, of.BLOCK_COLS))


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _read(opened, tables, row, mask):
    """Of these rows of the grid, with no branch. An aligned word never leaves the page of the element in it."""
    addresses, slot, rows, interleaved, number, bits = opened
    shift, step = rows
    addresses += (row >> shift).to(tl.int64) * step
    slot |= row & ((1 << shift) - 1)
    slot = tl.where(interleaved != 0, (slot >> 1) + 4 * (slot & 1), slot)
    word = tl.load((addresses & -4).to(tl.pointer_type(tl.uint32)), mask=mask, other=0)
    raw = word >> ((addresses & 3).to(tl.int32) * 8 + slot * bits).to(tl.uint32)
    code = raw.to(tl.int32, bitcast=True)
    listed = tl.load(tables + 256 * tl.where(bits <= 8, number, 0) + (code & ((1 << tl.minimum(bits, 8)) - 1)))
    wide = tl.where(number == FLOAT32, code.to(tl.float32, bitcast=True), code.to(tl.float32))
    wide = tl.where(number == BFLOAT16, (raw << 16).to(tl.float32, bitcast=True), wide)
    return tl.where(bits <= 8, listed, tl.where(number == FLOAT16, _half(raw), wide))


@triton.jit
def _open_rest(coded, matrix, columns):
    """What `_scales` needs beside the scales themselves."""
    outer = _open(coded + of.OUTER, matrix, columns * 0)
    has_outer = tl.load(coded + of.OUTER + of.ADDRESS) != 0
    return outer, has_outer, small(coded, of.DIVIDES), small(coded, of.AGREEING_ROWS)


@triton.jit
def _scales(opened, rest, tables, i, mask):
    """The scales in these rows of the grid, and which of them differ from those that they should repeat.

    Scales that repeat, or that have an outer scale, have a row for each of the weight's.
    """
    outer, has_outer, divides, agreeing = rest
    scales = _read(opened, tables, i, mask)
    flawed = tl.zeros_like(mask)
    if agreeing != 0:
        repeated = _read(opened, tables, i - i % agreeing, mask)
        flawed = scales.to(tl.int32, bitcast=True) != repeated.to(tl.int32, bitcast=True)
    if has_outer:
        second = _read(outer, tables, i, mask)
        if divides != 0:  # noqa: SIM108
            scales = tl.math.div_rn(scales, second)
        else:
            scales = scales * second
    return scales, flawed


@triton.jit
def _value_bits(codes, scales):
    return (codes * scales + 0.0).to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def _decode_pair(words, K: tl.constexpr, NUMBER: tl.constexpr):
    """Field K of each half of the words. A small float is a float16 with its bits moved, and every GPU has those."""
    if NUMBER == E4M3:
        pair = words >> (8 * K)
        size = (pair & 0x007F007F) << 7
        pair = size | ((size + 0x00800080) & 0x40004000) | ((pair & 0x00800080) << 8)  # The top code becomes a NaN.
        low, high = _half(pair) * 256.0, _half(pair >> 16) * 256.0
    elif NUMBER == E2M1:
        pair = words >> (4 * K)
        pair = ((pair & 0x00070007) << 9) | ((pair & 0x00080008) << 12)
        low, high = _half(pair) * 16384.0, _half(pair >> 16) * 16384.0
    elif NUMBER == INT8:
        low = _exact(field_of(words, K, 8) ^ 0x80, 128.0)
        high = _exact(field_of(words, K + 2, 8) ^ 0x80, 128.0)
    else:
        low, high = _exact(field_of(words, K, 4), 8.0), _exact(field_of(words, K + 4, 4), 8.0)
    return low, high


@triton.jit
def _exact(integers, LESS: tl.constexpr):
    """As the low bits of 2**23, since a GPU converts integers at a fraction of the speed at which it adds."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + LESS)


@triton.jit
def _fused(task, coded, out, row_keys, col_keys, tables, NUMBER: tl.constexpr, COUNT: tl.constexpr, BITS: tl.constexpr):
    """A word holds COUNT codes, and its bits are fingerprinted in fields of BITS. Idle lanes have keys of 0."""
    matrix, near, down, height, top, bottom = find_tile(task, VECTOR_LANES, tl.int32)
    pointers, word, step = find_vectors(task, matrix, near)
    inside, row = near < small(task, at.NEAR), small(task, at.ROW)
    bit_keys = load_keys(col_keys, word, inside, 32 // BITS)
    value_keys = bit_keys if COUNT * BITS == 32 else load_keys(col_keys, word, inside, COUNT)
    opened = ()
    for half in tl.static_range(COUNT // 4):
        opened = opened + (_open_blocks(coded + of.SCALES, matrix, near * (4 * COUNT) + 16 * half),)
    rest = _open_rest(coded, matrix, near)
    first, band_rows, skew = find_bands(task, matrix, tl.int32)
    wants_bits, block_rows = small(task, at.BANDS) != 0, small(coded + of.SCALES, of.BLOCK_ROWS)
    values, flawed = tl.zeros((VECTOR_LANES,), tl.uint64), tl.zeros((VECTOR_LANES,), tl.int1)
    while top < bottom:
        band = (top + skew) // band_rows
        stop = tl.minimum(bottom, (band + 1) * band_rows - skew)
        shared = tl.zeros((VECTOR_LANES,), tl.float32)
        if COUNT == 4:  # noqa: SIM102
            if block_rows > 1:  # One load serves to the end of the block.
                block = (row + top) // block_rows
                stop = tl.minimum(stop, (block + 1) * block_rows - row)
                shared = _read(opened[0], tables, block + near * 0, inside)
        sums = tl.zeros((VECTOR_LANES,), tl.uint64)
        while top < stop:
            loaded = ()
            for ahead in tl.static_range(LOADS):
                i = top + ahead * height + down
                words = load_vectors(pointers, i, step, inside & (i < stop))
                loaded = loaded + (words, tl.load(row_keys + row + i, mask=i < stop, other=0).to(tl.uint64))
            for ahead in tl.static_range(LOADS):
                i = top + ahead * height + down
                words = loaded[2 * ahead]
                own = shared
                if block_rows == 1:
                    own, differs = _scales(opened[0], rest, tables, row + i, inside & (i < stop))
                    flawed |= differs
                scales = own[:, None]
                if COUNT == 8:
                    second, also = _scales(opened[1], rest, tables, row + i, inside & (i < stop))
                    scales = tl.where(tl.arange(0, 4)[None, :] < 2, scales, second[:, None])
                    flawed |= also
                terms = tl.zeros((VECTOR_LANES, 4), tl.uint64)
                for k in tl.static_range(COUNT // 2):
                    low, high = _decode_pair(words, k, NUMBER)
                    terms += _value_bits(low, scales) * value_keys[k].to(tl.uint64)
                    terms += _value_bits(high, scales) * value_keys[k + COUNT // 2].to(tl.uint64)
                values += tl.sum(terms, 1) * loaded[2 * ahead + 1]
                sums += keyed_sum(words, bit_keys, BITS) * loaded[2 * ahead + 1]
            top += LOADS * height
        if wants_bits:
            add(out + first + band, sums)
        top = stop
    place = out + tl.load(task + at.VALUES) + 2 * matrix
    add(place, values)
    note(place + 1, flawed)


@entry
def sum_byte_codes(table, start, count, out, row_keys, col_keys, tables):
    task = find_task(table + start, count)
    coded = table + tl.load(task + at.CODED)
    if small(coded, of.NUMBER) == E4M3:
        _fused(task, coded, out, row_keys, col_keys, tables, E4M3, 4, 8)
    else:
        _fused(task, coded, out, row_keys, col_keys, tables, INT8, 4, 8)


@entry
def sum_nibble_codes(table, start, count, out, row_keys, col_keys, tables):
    task = find_task(table + start, count)
    coded = table + tl.load(task + at.CODED)
    if small(coded, of.NUMBER) == E2M1:
        _fused(task, coded, out, row_keys, col_keys, tables, E2M1, 8, 8)
    else:
        _fused(task, coded, out, row_keys, col_keys, tables, LESS_8, 8, 32)


@entry
def sum_any_codes(table, start, count, out, row_keys, col_keys, tables):
    task = find_task(table + start, count)
    coded = table + tl.load(task + at.CODED)
    matrix, near, down, height, top, bottom = find_tile(task, SCALAR_LANES, tl.int32)
    inside = near < small(task, at.NEAR)
    group, exists = near // small(coded + of.SCALES, of.BLOCK_COLS), inside
    if tl.load(coded + of.GROUPS + of.ADDRESS) != 0:
        listed = _read(_open(coded + of.GROUPS, matrix, near), tables, near * 0, inside)
        exists = (listed >= 0) & (listed < small(coded, of.GROUP_COUNT))
        group = tl.where(exists, listed, 0.0).to(tl.int32)
    codes, zeros = _open(coded + of.CODES, matrix, near), _open(coded + of.ZEROS, matrix, group)
    opened, rest = _open(coded + of.SCALES, matrix, group), _open_rest(coded, matrix, near)
    has_zeros, block_rows = tl.load(coded + of.ZEROS + of.ADDRESS) != 0, small(coded + of.SCALES, of.BLOCK_ROWS)
    values, flawed = tl.zeros((SCALAR_LANES,), tl.uint64), tl.zeros((SCALAR_LANES,), tl.int1)
    while top < bottom:
        i = top + down
        mask = inside & (i < bottom)
        code = _read(codes, tables, i, mask)
        if has_zeros:
            code -= _read(zeros, tables, i // block_rows, mask)
        scales, differs = _scales(opened, rest, tables, i // block_rows, mask)
        bits = _value_bits(code, tl.where(exists, scales, float("nan")))
        values += bits * mask.to(tl.uint64) * make_row_keys(i)
        flawed |= differs
        top += height
    place = out + tl.load(task + at.VALUES) + 2 * matrix
    add(place, values * make_column_keys(near))
    note(place + 1, flawed)
