"""How close a family of kernels comes to the hardware's peak."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# Where a family was not measured on a device, the nearest one that was stands in for it.
_STAND_INS = {
    "gemm/fp4": "gemm/fp8",
    "gemm/fp8_block": "gemm/fp8",
    "gemm/fp8": "gemm/bf16",
    "experts/fp4": "experts/fp8",
    "experts/fp8": "experts/bf16",
    "experts/mxfp4": "experts/int4",
    "experts/int4": "experts/bf16",
    "attention_prefill/fp8": "attention_prefill/bf16",
    "attention_decode/fp8": "attention_decode/bf16",
    "mla_decode": "attention_decode/bf16",
    **{f"mla_prefill/{cache}": f"attention_prefill/{cache}" for cache in ("bf16", "fp8")},
    **{f"triton_experts/{form}": f"experts/{form}" for form in ("bf16", "fp8", "fp4", "mxfp4", "int4")},
}
REQUIRED_FAMILIES = (
    "gemm/bf16",
    "experts/bf16",
    "attention_prefill/bf16",
    "attention_decode/bf16",
    "scan_prefill",
    "scan_decode",
    *(f"{kind}/{ranks}" for kind in ("all_reduce", "all_gather", "all_to_all") for ranks in (2, 4, 8)),
)


@dataclass(frozen=True)
class Curve:
    """A kernel takes `floor_us`, plus its memory, compute and serial times added in quadrature."""

    floor_us: float
    memory: float  # share of peak bandwidth on large inputs; for a collective, of the link's
    compute: float = 1.0  # share of peak FLOP/s on large inputs
    # GEMM: microseconds per 1,000 steps along k, which a small output cannot spread over the device.
    # Collective: the transfer time at which the link runs at half its final rate.
    serial_us: float = 0.0


def find_curve(curves: Mapping[str, Curve], family: str) -> Curve:
    while family not in curves:
        family = _STAND_INS[family]
    return curves[family]


def transfer_time(peak_seconds: Array, efficiency: Array | float, knee_seconds: Array | float) -> Array:
    """Small messages do not fill a link's pipeline, and the loss fades only as the square root of their size."""
    return (peak_seconds + np.sqrt(peak_seconds * knee_seconds)) / efficiency


def experts_touched(tokens: Array, experts: Array | float, top_k: Array | float, evenness: Array | float) -> Array:
    """Distinct experts that `tokens` tokens pick in one layer.

    The experts' popularity is gamma distributed with shape `evenness`; uniform routing is the limit of a large shape.
    The first token takes `top_k` experts, and each later one has its chance at the others.
    """
    exposure = -np.maximum(tokens - 1.0, 0.0) * np.log1p(-np.minimum(top_k / experts, 1 - 1e-9))
    return top_k + (experts - top_k) * (1.0 - (1.0 + exposure / evenness) ** -evenness)
