"""How numba compiles the CPU's kernels, and the instructions that they need beyond its own."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

FILL = 16
"""The floats that `fill` writes."""

_SHARED = (
    *("../coded.py", "../keys.py", "../probes.py"),
    *("decoding.py", "differences.py", "intrinsics.py", "samples.py", "sums.py", "vectors.py"),
)
_SOURCES = f"_{zlib.crc32(b''.join((Path(__file__).parent / name).read_bytes() for name in _SHARED)):x}"
"""It goes into each cached kernel's name. numba would miss a change to what a kernel takes from another file."""


def _cached(compiler: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    """Wherever numba finds a folder that it may write to."""
    function.__qualname__ += _SOURCES
    try:
        return compiler(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:
        return compiler(error_model="numpy", **options)(function)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles on first use."""
    return _cached(numba.njit, function, nogil=True, **options)


def native(function: Callable[..., Any]) -> Callable[[], Any]:
    """What it returns gives a C function of one address, for threads that have no Python. It compiles on first use."""
    compiler = functools.partial(numba.cfunc, numba.void(numba.types.voidptr))
    return functools.cache(lambda: _cached(compiler, function))


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that may add floats in any order, so that its sums vectorise. NaNs and infinities keep their meaning."""
    return kernel(function, fastmath={"reassoc", "contract"})


inline: Any = numba.njit(inline="always", error_model="numpy")


def _loader(kind: Any) -> Any:
    """`load(address, index)`: an element of that kind, as uint64. Checkpoint files do not align their tensors."""

    def load(typing_context: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer())
            value = builder.load(builder.gep(pointer, [arguments[1]]), align=1)
            return context.cast(builder, value, kind, numba.uint64)

        return numba.uint64(numba.int64, numba.int64), generate

    return intrinsic(load)


load8, load16, load32, load64 = map(_loader, (numba.uint8, numba.uint16, numba.uint32, numba.uint64))


@intrinsic
def pointer_to(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return numba.types.voidptr(numba.int64), generate


@intrinsic
def fetch_and_add(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Adds to an element in one step, though other threads do too. Returns what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(array)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(first, [arguments[1]]), arguments[2], "monotonic")

    return array.dtype(array, numba.int64, array.dtype), generate


def _bitcast(source: Any, target: Any) -> Any:
    def cast(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(cast)


bits_of, float_of = _bitcast(numba.float32, numba.uint32), _bitcast(numba.uint32, numba.float32)


def _storer(count: int) -> Any:
    """`store(address, index, value)`: that many copies of a float32, in one instruction."""

    def store(typing_context: Any, address: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.gep(builder.inttoptr(arguments[0], ir.FloatType().as_pointer()), [arguments[1]])
            value = arguments[2]
            if count > 1:
                value = ir.Constant(ir.VectorType(ir.FloatType(), count), ir.Undefined)
                for lane in range(count):
                    value = builder.insert_element(value, arguments[2], ir.IntType(32)(lane))
            builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)
            return context.get_dummy_value()

        return numba.void(numba.int64, numba.int64, numba.float32), generate

    return intrinsic(store)


store, fill = _storer(1), _storer(FILL)


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer, flag = builder.inttoptr(address, cgutils.voidptr_t), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, flag(0), flag(2), flag(1)])  # To be read, from the second cache, as data.


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_prefetch(builder, arguments[0])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


def _half_by_arithmetic(bits: Any) -> Any:
    size, sign = np.uint32(bits & 0x7FFF), np.uint32(bits & 0x8000) << 16
    wide = (size << 13) + ((224 if size >= 0x7C00 else 112) << 23)
    return float_of(sign | (wide if size >= 0x400 else bits_of(np.float32(size) * np.float32(2.0**-24))))


def converts_halves(context: Any) -> bool:
    """Where the processor cannot, LLVM would call a library that is not there."""
    triple, _, features = context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


@intrinsic
def half(typing_context: Any, bits: Any) -> Any:
    """The float32 value of a float16's bits. It is exact even if the engine has the processor flush subnormals."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not converts_halves(context):
            return context.compile_internal(builder, _half_by_arithmetic, signature, arguments)
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return numba.float32(numba.uint16), generate


@inline
def load_float(address: Any, index: Any) -> Any:
    return float_of(load32(address, index))
