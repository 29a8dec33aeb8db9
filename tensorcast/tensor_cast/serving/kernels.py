"""From a step's ops to time on a device, split by cause.

Nothing here depends on a constant that is fitted to serving runs: each cause is weighted by its constant later, in
`step_times`. So a fit costs the ops of each measured run once, and then only does arithmetic on a few sums.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tensor_cast import OpKind
from tensor_cast.calibration.curves import Array, Curve, find_curve, transfer_time
from tensor_cast.costs.op import VECTOR
from tensor_cast.device import DeviceProfile

if TYPE_CHECKING:
    from tensor_cast import Op
    from tensor_cast.program import Costs

# Seconds that add up, each weighted by the constant of the same name.
CAUSES = (
    "gemm_memory",
    "gemm_compute",
    "attention_decode",
    "attention_prefill",
    "sparse_attention",
    "pointwise",
    "scatter",
    "transfer",
    "dispatch",
    "dispatch_floor",
    "collective_floor",
    "kernel_floor",
    "expert_floor",
    "quantised_floor",
    "small_kernel",
)
FIXED_CAUSES = ("collective_floor", "kernel_floor", "expert_floor", "quantised_floor", "small_kernel")
# `expert_read` is for all of this rank's experts; the `peak` rows are at the hardware's limits.
TERMS = (
    *CAUSES,
    "expert_read",
    "expert_math",
    "layers",
    "intricate_layers",
    "expert_layers",
    "peak",
    "peak_expert_read",
    "peak_expert_math",
)
TERM = {name: index for index, name in enumerate(TERMS)}
# NCCL's share of a network's line rate. No timing across nodes was at hand to fit it to.
NETWORK_EFFICIENCY = 0.75
# In sparse attention every query has keys of its own, so only its heads can fill the rows of a matrix tile.
SPARSE_TILE_HEADS = 64

_COLLECTIVES = {  # op kind -> what the topology calls it, and the kernel that it resembles
    OpKind.ALL_REDUCE: ("all_reduce", "all_reduce"),
    OpKind.ALL_GATHER: ("all_gather", "all_gather"),
    OpKind.REDUCE_SCATTER: ("reduce_scatter", "all_gather"),
    OpKind.ALL_TO_ALL: ("all_to_all", "all_to_all"),
    OpKind.SEND_RECV: ("send", "all_to_all"),
}


@dataclass(frozen=True)
class OpSeconds:
    """Arrays [ops, steps], over all the calls of each op."""

    calls: Array
    memory: Array  # for a collective, its transfer; for experts, reading all of them
    compute: Array
    terms: Array  # [TERMS, steps]


def weight_family(op: Op, device: DeviceProfile) -> str:
    """The kernels that multiply by weights of this op's format on this device."""
    compute = device.compute_precision(op.compute)
    if op.kind is OpKind.GROUPED_GEMM:
        if compute == "fp4":
            return "fp4"
        if "4" in op.precision:
            return "mxfp4" if op.precision.startswith("mxfp4") and device.supports("fp4") else "int4"
        return "fp8" if compute in ("fp8", "int8") else "bf16"
    if compute in ("fp8", "int8"):
        return "fp8_block" if op.block_scaled else "fp8"
    return "fp4" if compute == "fp4" else "bf16"


class KernelModel:
    """The curves of a fixed list of ops on one device, laid out so that many steps cost a few array operations."""

    def __init__(
        self,
        ops: Sequence[Op],
        device: DeviceProfile,
        curves: Mapping[str, Curve],
        *,
        gathers: bool = False,
        triton: bool = False,
    ) -> None:
        """`gathers`: tokens reach other ranks' experts by an all-gather of them all, and not by an all-to-all.

        `triton`: the experts run on Triton's kernels even where there are better ones.
        """
        self.ops, self._gathers = tuple(ops), gathers
        self._experts = "triton_experts" if triton else "experts"
        self._top_k = max((op.top_k for op in ops if op.kind is OpKind.GROUPED_GEMM), default=1)
        self._is_dispatch = np.array([is_dispatch(op) for op in ops], dtype=float)
        self._device, self._curves = device, curves
        size = len(self.ops)
        # [TERMS, ops]: where each op's memory time, compute time and calls go.
        self.of_memory, self.of_compute, self.of_calls = np.zeros((3, len(TERMS), size))
        self._per_byte, self._per_flop, self._serial, self._peak_per_flop = np.zeros((4, size, 1))
        self._link, self._link_efficiency, self._knee = np.zeros((size, 1)), np.ones((size, 1)), np.zeros((size, 1))
        self._expert_bytes, self._relay_saving = np.zeros((2, size, 1))
        for index, op in enumerate(self.ops):
            if op.kind.is_collective:
                self._add_collective(index, op)
            else:
                self._add_kernel(index, op)
        # Host time goes by layers, not by kernels. Latent attention, scans and experts are several Python steps each,
        # and run outside the engines' compiled graphs.
        mixers = [op for op in self.ops if op.kind in (OpKind.ATTENTION_PREFILL, OpKind.SCAN_PREFILL)]
        plain = sum(op.count for op in mixers if op.variant in ("full", "sliding"))
        experts = sum(op.count for op in self.ops if op.variant == "down")
        self._layers = np.array([[plain], [sum(op.count for op in mixers) - plain], [experts]])
        self.is_expert = np.array([op.kind is OpKind.GROUPED_GEMM for op in self.ops], dtype=float)
        self._is_dense = 1 - self.is_expert
        self._is_expert_column, self._is_dense_column = self.is_expert[:, None], self._is_dense[:, None]
        self.categories = tuple(dict.fromkeys(map(self.category, self.ops)))
        self.in_category = np.array([[self.category(op) == name for name in self.categories] for op in self.ops], float)

    @staticmethod
    def category(op: Op) -> str:
        return "communication" if op.kind.is_collective else op.part

    def seconds(self, costs: Costs, relayed: Array | float = 0.0) -> OpSeconds:
        """`costs` must have been evaluated with every expert touched. `relayed` is 1 in DeepEP's normal mode."""
        calls = costs.calls
        weights = costs.experts * self._expert_bytes
        moved = costs.bytes - weights
        memory, compute = moved * self._per_byte, costs.flops * self._per_flop
        link = costs.message_bytes * (self._link - relayed * self._relay_saving)

        # Split the time between its two causes in the ratio of their squares.
        stall = memory * memory + self._serial
        share = self._is_dense_column / np.sqrt(stall + compute * compute + 1e-40)
        memory_time = stall * share + weights * self._per_byte + transfer_time(link, self._link_efficiency, self._knee)
        compute_time = compute * compute * share + (compute + memory) * self._is_expert_column
        memory_time *= calls
        compute_time *= calls

        terms = self.of_memory @ memory_time + self.of_compute @ compute_time + self.of_calls @ calls
        terms[TERM["layers"] : TERM["expert_layers"] + 1] = self._layers * calls.any(0)
        math = costs.flops * self._peak_per_flop * calls
        bandwidth = self._device.memory_bandwidth
        terms[TERM["peak"]] = (self._is_dense - self._is_dispatch) @ np.maximum(
            math, np.maximum(moved / bandwidth, link) * calls
        )
        terms[TERM["peak_expert_read"]] = (weights * calls).sum(0) / bandwidth
        terms[TERM["peak_expert_math"]] = self.is_expert @ math
        return OpSeconds(calls, memory_time, compute_time, terms)

    def _add_kernel(self, index: int, op: Op) -> None:
        device = self._device
        plain = find_curve(self._curves, "gemm/bf16")
        peak = best = device.vector_flops if op.compute == VECTOR else device.peak_flops(op.compute)
        if op.kind in (OpKind.GEMM, OpKind.BATCHED_GEMM):
            curve = find_curve(self._curves, f"gemm/{weight_family(op, device)}")
            causes = ("gemm_memory", "gemm_compute")
            self._serial[index] = (op.k / 1e3 * curve.serial_us * 1e-6) ** 2
            extra = max(0.0, curve.floor_us - plain.floor_us)
            floors = {"kernel_floor": curve.floor_us - extra, "quantised_floor": extra}
        elif op.kind is OpKind.GROUPED_GEMM:
            curve = find_curve(self._curves, f"{self._experts}/{weight_family(op, device)}")
            causes, floors = ("expert_read", "expert_math"), {"expert_floor": curve.floor_us}
            self._expert_bytes[index] = op.weight_bytes
            if self._is_dispatch.any() and not self._gathers:
                # Tokens that were sent arrive sorted by expert, and each whole expert is then an ordinary GEMM.
                dense = find_curve(self._curves, f"gemm/{weight_family(replace(op, kind=OpKind.GEMM), device)}")
                curve = replace(curve, compute=max(curve.compute, dense.compute))
        elif (attention := _attention_family(op)) is not None:
            curve = find_curve(self._curves, attention[0])
            causes, floors = (attention[1], attention[1]), {"kernel_floor": curve.floor_us}
            # The attention curves give their share of the 16-bit peak, whatever the cache holds.
            peak = min(peak, device.peak_flops("bf16"))
            if op.variant == "sparse":
                peak /= max(1.0, SPARSE_TILE_HEADS / op.heads)
        else:
            curve = plain
            cause = "scatter" if op.kind in (OpKind.PERMUTE, OpKind.ROUTE) else "pointwise"
            causes, floors = (cause, cause), {"small_kernel": device.kernel_latency * 1e6}
        self._per_byte[index] = 1 / (device.memory_bandwidth * curve.memory)
        self._per_flop[index] = 1 / (peak * curve.compute)
        self._peak_per_flop[index] = 1 / best
        self.of_memory[TERM[causes[0]], index] = self.of_compute[TERM[causes[1]], index] = 1
        for cause, microseconds in floors.items():
            self.of_calls[TERM[cause], index] = microseconds * 1e-6

    def _add_collective(self, index: int, op: Op) -> None:
        device = self._device
        kind, kernel = _COLLECTIVES[op.kind]
        ranks = max(op.group_size, 2)
        stride = op.stride
        latency, self._link[index] = device.collective_cost(kind, 1.0, ranks, stride)
        if is_dispatch(op) and self._gathers:
            kernel = "all_gather"
            latency, self._link[index] = device.collective_cost(kernel, ranks / self._top_k, ranks, stride)
        elif is_dispatch(op):
            self._relay_saving[index] = max(self._link[index, 0] - _relayed(device, ranks, self._top_k), 0)
        curve = self._curves[f"{kernel}/{2 if ranks <= 2 else 4 if ranks <= 4 else 8}"]
        floor, efficiency = curve.floor_us * 1e-6, curve.memory
        if device.link(ranks, stride) is device.inter_node:
            floor, efficiency = floor + latency, min(efficiency, NETWORK_EFFICIENCY)
        elif ranks > 8:  # one switch fabric, wider than any that was timed
            floor *= np.log2(ranks) / 3
        self._link_efficiency[index], self._knee[index] = efficiency, curve.serial_us * 1e-6
        causes = ("dispatch", "dispatch_floor") if is_dispatch(op) else ("transfer", "collective_floor")
        self.of_memory[TERM[causes[0]], index] = 1
        self.of_calls[TERM[causes[1]], index] = max(floor, latency / 2)


def is_dispatch(op: Op) -> bool:
    """Whether the op takes tokens to other ranks' experts, or brings their results back."""
    return op.kind is OpKind.ALL_TO_ALL and op.name.startswith("experts.")


def _relayed(device: DeviceProfile, ranks: int, top_k: int) -> float:
    """Seconds for each byte of a token's `top_k` copies, if one goes to each node and is passed on to its ranks."""

    def reached(places: int) -> float:
        return places * (1 - (1 - 1 / places) ** top_k) / top_k

    local = min(ranks, device.devices_per_node)
    nodes = -(-ranks // local)
    inside = device.collective_cost("all_to_all", reached(ranks), local)[1]
    return max(inside, reached(nodes) * (nodes - 1) / nodes / device.inter_node.bandwidth)


def _attention_family(op: Op) -> tuple[str, str] | None:
    """The curve and the cause of an op that mixes tokens."""
    cache = "fp8" if op.precision in ("fp8", "int8") else "bf16"
    sparse = op.variant == "sparse"
    match op.kind:
        case OpKind.ATTENTION_DECODE:
            family = "mla_decode" if sparse or op.variant == "mla" else f"attention_decode/{cache}"
            return family, "sparse_attention" if sparse else "attention_decode"
        case OpKind.ATTENTION_PREFILL:
            family = "mla_prefill" if op.variant == "mla" else "attention_prefill"
            return f"{family}/{cache}", "sparse_attention" if sparse else "attention_prefill"
        case OpKind.INDEXER:
            return "attention_prefill/fp8", "sparse_attention"
        case OpKind.SCAN_DECODE:
            return "scan_decode", "attention_decode"
        case OpKind.SCAN_PREFILL:
            return "scan_prefill", "attention_prefill"
    return None
