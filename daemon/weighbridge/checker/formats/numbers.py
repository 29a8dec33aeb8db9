"""The small number types: how they decode, and how coarse they are."""

import math
from typing import NamedTuple

import torch

from weighbridge.checker.fingerprint.coded import NUMBER_OF, Field, Number, look_up

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
WIDE_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
UE8M0 = (torch.uint8, torch.float8_e8m0fnu)
FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)

PLACEHOLDER = 1e30
"""Engines fill a scale that is yet to be loaded with the lowest float."""
FP8_ROUNDING = 2.0**-4
"""The most that rounding to e4m3 moves a value, as a share of it."""
FP8_SUBNORMAL = 2.0**-16
"""Half the smallest step of e4m3, as a share of the largest value, with room for a scale that is a power of two."""

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e4m3fnuz: 3, torch.float8_e5m2: 2, torch.float8_e5m2fnuz: 2}


def decode_bytes(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return look_up(codes, NUMBER_OF[dtype])


def real(tensor: torch.Tensor) -> torch.Tensor | None:
    """Float32 or float64 values of a tensor in which each element is one number. None for packed codes."""
    if tensor.dtype in (*FP8, torch.float8_e8m0fnu):
        return decode_bytes(tensor, tensor.dtype)
    if tensor.dtype in (torch.float32, torch.float64, torch.int64):
        return tensor.double()
    return tensor.float() if tensor.dtype in (*WIDE_FLOATS, torch.int8, torch.int16) else None


def scale_field(grid: torch.Tensor, block: tuple[int, int]) -> Field:
    return Field(grid, block, Number.UE8M0 if grid.dtype in UE8M0 else None)


class Spacing(NamedTuple):
    """How far honest rounding may have moved a code: `share` of the power of two below it, within these limits."""

    share: float
    lowest: float = 1.0
    highest: float = math.inf
    top: float = -1.0
    """If the scale may have been rounded down, the largest code, which stands for all up to the next power of two."""
    top_slack: float = 0.0

    def slack(self, codes: torch.Tensor) -> torch.Tensor:
        size = codes.abs()
        power = (size.clamp(self.lowest, self.highest).view(torch.int32) & 0x7F800000).view(torch.float32)
        return torch.where(size == self.top, self.top_slack, power * self.share) if self.top > 0 else power * self.share


EXACT, INTEGER, FP4 = Spacing(0.0, highest=1.0), Spacing(0.5, highest=1.0), Spacing(0.25)
SATURATING_FP4 = FP4._replace(top=6.0, top_slack=2.0)


def fp8_spacing(dtype: torch.dtype, *, saturates: bool) -> Spacing:
    info = torch.finfo(dtype)
    spacing = Spacing(2.0 ** -(_MANTISSA_BITS[dtype] + 1), info.smallest_normal)
    return spacing._replace(top=info.max, top_slack=info.max / 7) if saturates else spacing
