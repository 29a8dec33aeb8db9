"""The form of a checkpoint's tensor, and the bands of rows and columns in which it is fingerprinted."""

import math
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from msgspec import Struct

from weighbridge.checker.report.codec import Natural

ITEM_BYTES = {
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("bfloat16", "float16", "int16", "uint16"), 2),
    **dict.fromkeys(("bool", "int8", "uint8", "float4_e2m1fn_x2", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
}

FIRST_NON_FINITE = {
    "float64": 0x7FF << 52,
    "float32": 0xFF << 23,
    "bfloat16": 0xFF << 7,
    "float16": 0x1F << 10,
    "float8_e5m2": 0x1F << 2,
    "float8_e4m3fn": 0x7F,
}
"""Without the sign, the lowest bit pattern that is an infinity or a NaN. Those above it are NaNs."""

LOSSY_CASTS = {"float32": ("bfloat16", "float16"), "bfloat16": ("float16",), "float16": ("bfloat16",)}
"""Casts that an engine makes at load and that cannot be undone, so that the reference must fingerprint them too."""

BANDS = 96
"""The most bands along an axis. Their edges include those of 2, 3, 4, 6, 8, 12, 16, 24 or 32 even shards."""

EXPERT_BANDS = 8
"""Experts are nearly all of a large manifest, and few layouts cut one more than eight ways."""

STACKED_EXPERT_BANDS = 16
"""A fused gate and up projection is cut twice as often."""

MAX_STACKED_EXPERTS = 4096

MAX_TENSOR_BYTES = 1 << 44
MAX_DIMENSIONS = 64

_STACK = re.compile(r"(?:^|\.)experts\.[A-Za-z_]\w*(?:\.weight)?$")

Box = tuple[int, int, int, int]
"""First row, one past the last row, first column, one past the last column, in the whole tensor's matrix."""


class Axis(NamedTuple):
    """The rows or the columns of a tensor, in bands of `step`. The last band may be shorter."""

    length: int
    step: int

    @classmethod
    def of(cls, length: int, most: int) -> Self:
        even = math.gcd(length, most)
        return cls(length, max(1, length // even if even > 2 else -(-length // most)))

    @property
    def bands(self) -> int:
        return -(-self.length // self.step)

    def touched(self, start: int, stop: int) -> range:
        return range(start // self.step, -(-stop // self.step))

    def extent(self, band: int) -> tuple[int, int]:
        return band * self.step, min(self.length, (band + 1) * self.step)


class SpecRow(Struct, array_like=True):
    """A Spec in a document."""

    dtype: str
    shape: tuple[Natural, ...]
    bands: Natural
    casts: tuple[str, ...]


@dataclass(frozen=True)
class Spec:
    """The form of one entry: a tensor, or one expert of a tensor that stacks experts."""

    dtype: str
    shape: tuple[int, ...]
    bands: int
    """The most bands along an axis."""
    casts: tuple[str, ...] = ()
    """Other dtypes in which the entry was fingerprinted."""

    @cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @cached_property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype, *self.casts)

    @cached_property
    def marked(self) -> int:
        """How many of `dtypes` have marks. A cast between 16-bit floats is too rare to double a manifest for."""
        return len(self.dtypes) if self.dtype == "float32" else 1

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        """The rows, then the columns."""
        rows, cols = matrix_of(self.shape)
        return Axis.of(rows, self.bands), Axis.of(cols, self.bands)

    @cached_property
    def box(self) -> Box:
        return 0, self.axes[0].length, 0, self.axes[1].length

    @cached_property
    def marks(self) -> int:
        """The number of row bands and column bands together."""
        return sum(axis.bands for axis in self.axes)

    def to_row(self) -> SpecRow:
        return SpecRow(self.dtype, self.shape, self.bands, self.casts)

    @classmethod
    def from_row(cls, row: SpecRow) -> Self:
        if len(row.shape) > MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {len(row.shape):,} dimensions, and the limit is {MAX_DIMENSIONS}")
        spec = cls(row.dtype, row.shape, row.bands, row.casts)
        if unknown := set(spec.dtypes) - ITEM_BYTES.keys():
            raise ValueError(f"unknown dtype {unknown.pop()!r}")
        if not 0 < spec.bands <= BANDS or spec.bytes > MAX_TENSOR_BYTES or len(set(spec.dtypes)) < len(spec.dtypes):
            raise ValueError(f"impossible tensor of shape {list(row.shape)}")
        return spec


spec_of = lru_cache(maxsize=4096)(Spec)
"""Makes a Spec that equal entries share, along with its cached properties."""


def first_nan(dtype: str) -> int:
    return FIRST_NON_FINITE[dtype] + (dtype != "float8_e4m3fn")


def matrix_of(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns as which the fingerprint reads a tensor."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def bands_of(name: str) -> int:
    if name.endswith("]"):
        return STACKED_EXPERT_BANDS
    return EXPERT_BANDS if ".experts." in name else BANDS


def stacks_experts(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is listed expert by expert, as NAME[0], NAME[1] and so on, each a matrix of its own."""
    deep = len(shape) >= (2 if name.endswith("bias") else 3)
    return deep and all(shape) and shape[0] <= MAX_STACKED_EXPERTS and _STACK.search(name) is not None
