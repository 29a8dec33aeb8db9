"""The loops whose vectors are written out. LLVM would size them all for the 64-bit sums, and so half fill most."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from weighbridge.checker.fingerprint.cpu.intrinsics import converts_halves, emit_prefetch

E4M3_STEP = 32
"""The codes that `keyed_e4m3` takes at a time."""
ROW_BYTES = 64
"""A `row_scanner` takes rows whose bytes are a multiple of this."""
_AHEAD = 1024
_LOW = 0xFFFFFFFF
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _integers(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _every(vector: Any, value: float) -> Any:
    return vector([value] * vector.count)


class _Vectors:
    """Emits what takes several of LLVM's instructions."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def load(self, vector: Any, address: Any, index: Any) -> Any:
        first = self._builder.inttoptr(address, vector.as_pointer())
        return self._builder.load(self._builder.gep(first, [index]), align=1)

    def zeros(self, vector: Any) -> Any:
        """A variable."""
        return cgutils.alloca_once_value(self._builder, _every(vector, 0))

    def update(self, variable: Any, join: Callable[[Any, Any], Any], value: Any) -> None:
        self._builder.store(join(self._builder.load(variable), value), variable)

    def masked(self, vector: Any, mask: int) -> Any:
        return self._builder.and_(vector, _every(vector.type, mask))

    def high(self, pairs: Any) -> Any:
        return self._builder.lshr(pairs, _every(pairs.type, 32))

    def keyed(self, pairs: Any, even_keys: Any, odd_keys: Any) -> Any:
        """Each 64-bit lane holds two words. Their keys are the low halves of the same lane of the others."""
        even = self._builder.mul(self.masked(pairs, _LOW), self.masked(even_keys, _LOW))
        return self._builder.add(even, self._builder.mul(self.high(pairs), self.masked(odd_keys, _LOW)))

    def larger(self, one: Any, other: Any) -> Any:
        return self._builder.select(self._builder.icmp_unsigned(">", one, other), one, other)

    def folded(self, variable: Any, join: Callable[[Any, Any], Any]) -> Any:
        vector = self._builder.load(variable)
        while (count := vector.type.count // 2) >= 1:
            halves = (_integers(32, count)(list(range(at, at + count))) for at in (0, count))
            vector = join(*(self._builder.shuffle_vector(vector, vector, half) for half in halves))
        return self._builder.extract_element(vector, _I32(0))


@intrinsic
def keyed_e4m3(typing_context: Any, codes: Any, scales: Any, keys: Any, next_keys: Any, steps: Any, ahead: Any) -> Any:
    """The sum of key * bits(code * scale + 0) over E4M3 codes, and whether it is right.

    It is not if a code is a NaN, or if this processor cannot make it. As many codes are fetched from `ahead` meanwhile.
    `scales` are 256 times the true ones, and no product may underflow: the 0 may be added before it is rounded.
    """
    kind = numba.types.Tuple((numba.uint64, numba.boolean))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        codes, scales, keys, next_keys, steps, ahead = arguments
        octets, shorts, pairs = _integers(8, E4M3_STEP), _integers(16, E4M3_STEP), _integers(64, E4M3_STEP // 2)
        halves, floats = ir.VectorType(ir.HalfType(), E4M3_STEP), ir.VectorType(ir.FloatType(), E4M3_STEP)
        emit = _Vectors(builder)
        total, peak = emit.zeros(pairs), emit.zeros(octets)
        if can := converts_halves(context):
            with cgutils.for_range(builder, steps) as loop:
                emit_prefetch(builder, builder.add(ahead, builder.mul(loop.index, _I64(E4M3_STEP))))
                held = emit.load(octets, codes, loop.index)
                emit.update(peak, emit.larger, emit.masked(held, 0x7F))
                moved = emit.masked(builder.shl(builder.sext(held, shorts), _every(shorts, 7)), 0xBFFF)
                values = builder.fpext(builder.bitcast(moved, halves), floats)
                values = builder.fmul(values, emit.load(floats, scales, loop.index), flags=["contract"])
                bits = builder.bitcast(builder.fadd(values, _every(floats, 0.0), flags=["contract"]), pairs)
                even, odd = (emit.load(pairs, table, loop.index) for table in (keys, next_keys))
                emit.update(total, builder.add, emit.keyed(bits, even, odd))
        is_finite = builder.icmp_unsigned("<", emit.folded(peak, emit.larger), ir.IntType(8)(0x7F))
        is_right = builder.and_(is_finite, ir.IntType(1)(can))
        return context.make_tuple(builder, kind, (emit.folded(total, builder.add), is_right))

    return kind(*[numba.int64] * 6), generate


def row_scanner(width: int, register_bytes: int = 0) -> Any:
    """`scan(first, apart, size, keys)`: the keyed sums of four rows, and their largest element less its sign.

    Rows have `size` bytes, lie `apart` bytes from one another, and hold elements of one or two bytes.
    """
    kind = numba.types.UniTuple(numba.uint64, 5)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, apart, size, keys = arguments
        step = register_bytes or (64 if "+avx512bw" in context.codegen().magic_tuple()[2] else 32)
        pairs, words = _integers(64, step // 8), _integers(32, step // 4)
        elements, share = _integers(8 * width, step // width), _integers(8 * width, step // 4)
        emit, rows = _Vectors(builder), [builder.add(first, builder.mul(apart, _I64(row))) for row in range(4)]
        totals, peak = [emit.zeros(pairs) for _ in rows], emit.zeros(elements)
        with cgutils.for_range(builder, builder.udiv(size, _I64(step))) as loop:
            for row in rows:
                emit_prefetch(builder, builder.add(row, builder.add(builder.mul(loop.index, _I64(step)), _I64(_AHEAD))))
                held = emit.load(elements, row, loop.index)
                emit.update(peak, emit.larger, emit.masked(held, (1 << (8 * width - 1)) - 1))
            for part in range(4 // width):
                index = builder.add(builder.mul(loop.index, _I64(4 // width)), _I64(part))
                own_keys = emit.load(pairs, keys, index)
                for row, total in zip(rows, totals, strict=True):
                    bits = builder.bitcast(builder.zext(emit.load(share, row, index), words), pairs)
                    emit.update(total, builder.add, emit.keyed(bits, own_keys, emit.high(own_keys)))
        sums = [emit.folded(total, builder.add) for total in totals]
        return context.make_tuple(builder, kind, [*sums, builder.zext(emit.folded(peak, emit.larger), _I64)])

    def scan(typing_context: Any, first: Any, apart: Any, size: Any, keys: Any) -> Any:
        return kind(*[numba.int64] * 4), generate

    return intrinsic(scan)
