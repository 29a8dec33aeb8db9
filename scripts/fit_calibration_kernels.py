"""Fits one efficiency curve per kernel family and device, from aiconfigurator's kernel timings.

Used by fit_calibration.py. Run alone, it prints the curves and how well each one fits:

    python scripts/fit_calibration_kernels.py DATA/kernel_timings
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from tensor_cast.calibration.curves import Array, Curve, experts_touched, transfer_time
from tensor_cast.device import DeviceProfile, get_device

MAX_ROWS = 3000
BEST_EFFICIENCY = 0.95
# With 4-bit operands hardly a timed MoE layer is compute bound, so the fit is told that none beats a dense GEMM.
BEST_FP4_EXPERT_EFFICIENCY = 0.5
SHORTEST_KERNEL_US = 1.5
# A curve this far off does not describe its table (timings served from a large L2 cache), and is left out.
WORST_MEDIAN_ERROR = 0.3
# The tables' name for a format -> family, bytes per weight with scales, and the peak that its efficiency refers to.
GEMMS = {
    "bfloat16": ("bf16", 2.0, "bf16"),
    "fp8": ("fp8", 1.0, "fp8"),
    "fp8_block": ("fp8_block", 1.0, "fp8"),
    "nvfp4": ("fp4", 0.5625, "fp4"),
}
EXPERTS = {
    "bfloat16": ("bf16", 2.0, "bf16"),
    "fp8_block": ("fp8", 1.0, "fp8"),
    "nvfp4": ("fp4", 0.5625, "fp4"),
    "int4_wo": ("int4", 0.53, "bf16"),
    "w4a8_mxfp4_mxfp8": ("mxfp4", 0.53, "bf16"),  # how engines run weight-only MXFP4 where the hardware can
}
CACHES = {"bfloat16": ("bf16", 2.0), "fp8": ("fp8", 1.0)}
# Timed on Blackwell alone, and no guide to other GPUs: there, the usual MoE kernels are Triton's already.
OF_ONE_ARCHITECTURE = ("mla_prefill/", "triton_experts/")
# A timed MoE layer is this many kernels (sort, two GEMMs, activation, combine); the curve describes one GEMM.
KERNELS_PER_MOE_LAYER = 5


@dataclass(frozen=True)
class Fitted:
    family: str
    curve: Curve
    rows: int
    median_error: float


def fit_device(folder: Path) -> list[Fitted]:
    device = get_device(folder.name)
    fitters = {
        "gemm_perf": _gemms,
        "moe_perf": _experts,
        "context_attention_perf": _prefill_attention,
        "context_mla_perf": _prefill_mla,
        "generation_attention_perf": _decode_attention,
        "generation_mla_perf": _decode_mla,
        "gdn_perf": _scans,
        "custom_allreduce_perf": _all_reduces,
        "nccl_perf": _other_collectives,
    }
    tables = {name: folder / f"{name}.parquet" for name in fitters}
    return [
        fitted
        for name, path in tables.items()
        if path.exists()
        for fitted in fitters[name](pd.read_parquet(path), device)
        if fitted.median_error <= WORST_MEDIAN_ERROR
    ]


def fit_curves(folder: Path) -> dict[str, dict[str, Curve]]:
    """Curves by device name, by architecture (the mean of its devices), and under "any" for everything else."""
    by_device = {
        path.name: {fitted.family: fitted.curve for fitted in fit_device(path)}
        for path in sorted(folder.iterdir())
        if path.is_dir()
    }
    curves = dict(by_device)
    for architecture in sorted({get_device(name).architecture for name in by_device}):
        curves[architecture] = _typical([c for n, c in by_device.items() if get_device(n).architecture == architecture])
    typical = _typical(list(by_device.values()))
    curves["any"] = {family: curve for family, curve in typical.items() if not family.startswith(OF_ONE_ARCHITECTURE)}
    return curves


def _typical(tables: list[dict[str, Curve]]) -> dict[str, Curve]:
    families = dict.fromkeys(family for table in tables for family in table)
    return {
        family: _rounded(*np.median([astuple(table[family]) for table in tables if family in table], axis=0))
        for family in families
    }


def _gemms(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    table = table.query("n >= 256 and 512 <= k <= 32768 and n * k <= 6e8 and m <= 16384")
    for name, rows in table.groupby("gemm_dtype"):
        family, width, precision = GEMMS[name]
        m, n, k, measured = _columns(rows, "m", "n", "k")
        memory = (n * k * width + 2 * m * (n + k)) * _us_per_byte(device)
        compute = 2 * m * n * k / device.peak_flops(precision) * 1e6
        # The timings of quantised GEMMs include quantising the input, which a trace has as an op of its own.
        quantise = 0.0 if width == 2 else m * k * (2 + width) * _us_per_byte(device) / 0.5
        yield _fit_roofline(f"gemm/{family}", measured, memory, compute, serial=k / 1e3, other=quantise)


def _experts(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    table = table.query("distribution == 'power_law_1.01' and moe_ep_size == 1 and moe_tp_size <= 8")
    for name, rows in table.query("num_experts >= 32").groupby("moe_dtype"):
        if name in EXPERTS:
            family, *form = EXPERTS[name]
            best, triton = _main_kernel(rows, prefer="trtllm"), rows[rows.kernel_source.str.contains("triton")]
            yield _expert_curve(best, device, f"experts/{family}", *form)
            if len(triton) and "triton" not in best.kernel_source.iloc[0]:
                yield _expert_curve(triton, device, f"triton_experts/{family}", *form)


def _expert_curve(rows: pd.DataFrame, device: DeviceProfile, family: str, width: float, precision: str) -> Fitted:
    tokens, hidden, inner, top_k, experts, tp, measured = _columns(
        rows, "num_tokens", "hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size"
    )
    weights = 3 * hidden * inner / tp
    compute = 2 * weights * tokens * top_k / device.peak_flops(precision) * 1e6
    activations = 2 * tokens * top_k * (2 * hidden + 3 * inner / tp) * _us_per_byte(device)

    def predict(p: Array) -> Array:
        read = experts_touched(tokens, experts, top_k, p[3]) * weights * width * _us_per_byte(device)
        return KERNELS_PER_MOE_LAYER * p[0] + np.hypot(read / p[1], compute / p[2]) + p[4] * activations

    # The last two belong to the benchmark's own routing, and to the kernels around the GEMMs.
    best = BEST_FP4_EXPERT_EFFICIENCY if precision == "fp4" else BEST_EFFICIENCY
    p, error = _solve(predict, measured, [4, 0.7, 0.4, 1, 2], [500, BEST_EFFICIENCY, best, 100, 3])
    return Fitted(family, _rounded(*p[:3]), len(measured), error)


def _grouped_query(table: pd.DataFrame) -> pd.DataFrame:
    if "window_size" in table:
        table = table.query("window_size == 0")
    return table.query("head_dim <= 256 and num_heads >= 4 * num_key_value_heads and num_key_value_heads <= 8")


def _prefill_attention(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    table = _grouped_query(table).query("isl >= 256 and batch_size * isl <= 32768")
    for name, rows in table.groupby("kv_cache_dtype"):
        batch, length, heads, kv_heads, size, measured = _columns(
            _main_kernel(rows), "batch_size", "isl", "num_heads", "num_key_value_heads", "head_dim"
        )
        memory = batch * length * (heads + kv_heads) * size * 4 * _us_per_byte(device)
        compute = 2 * batch * length**2 * heads * size / device.peak_flops("bf16") * 1e6
        yield _fit_roofline(f"attention_prefill/{CACHES[name][0]}", measured, memory, compute)


def _prefill_mla(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    # Hopper's rows time attention on the latents, which engines do not use for a fresh prompt.
    table = table.query("kernel_source == 'trtllm_mla' and isl >= 256 and batch_size * isl <= 32768 and num_heads >= 8")
    for name, rows in table.groupby("kv_cache_dtype"):
        batch, length, heads, measured = _columns(rows, "batch_size", "isl", "num_heads")
        memory = batch * length * heads * (192 + 128) * 4 * _us_per_byte(device)
        compute = batch * length**2 * heads * (192 + 128) / device.peak_flops("bf16") * 1e6
        yield _fit_roofline(f"mla_prefill/{CACHES[name][0]}", measured, memory, compute)


def _decode_attention(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    for name, rows in _grouped_query(table).query("step >= 255 and batch_size <= 512").groupby("kv_cache_dtype"):
        family, width = CACHES[name]
        batch, length, heads, kv_heads, size, measured = _columns(
            _main_kernel(rows), "batch_size", "step", "num_heads", "num_key_value_heads", "head_dim"
        )
        memory = batch * length * kv_heads * size * 2 * width * _us_per_byte(device)
        compute = 4 * batch * length * heads * size / device.peak_flops("bf16") * 1e6
        yield _fit_roofline(f"attention_decode/{family}", measured, memory, compute)


def _decode_mla(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    # Hopper's FP8 rows time a path that first converts the whole cache, which no deployment would choose.
    rows = table.query("step >= 255 and num_heads >= 8 and kv_cache_dtype == 'bfloat16'")
    if len(rows) and (rows.kernel_source != "triton").all():
        batch, length, heads, measured = _columns(rows, "batch_size", "step", "num_heads")
        memory = batch * length * 576 * 2 * _us_per_byte(device)
        compute = 2 * batch * length * heads * (576 + 512) / device.peak_flops("bf16") * 1e6
        yield _fit_roofline("mla_decode", measured, memory, compute)


def _scans(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    table = table.query("num_tokens <= 32768")
    kernels = {"chunk_gated": "scan_prefill", "fused_": "scan_decode"}
    for prefix, family in kernels.items():
        rows = table[table.kernel_source.str.startswith(prefix)]
        if family == "scan_prefill":
            rows = rows.query("batch_size <= 8 and seq_len >= 256")
        if not len(rows):
            continue
        batch, tokens, k_heads, k_size, v_heads, v_size, measured = _columns(
            _main_kernel(rows), "batch_size", "num_tokens", "num_k_heads", "head_k_dim", "num_v_heads", "head_v_dim"
        )
        moved = batch * v_heads * k_size * v_size * 8 + tokens * (k_heads * k_size + v_heads * v_size) * 4
        if family == "scan_prefill":  # it writes the state after each chunk of 64 tokens, and reads it back
            moved += tokens / 64 * v_heads * k_size * v_size * 4
        yield _fit_roofline(family, measured, moved * _us_per_byte(device), None)


def _all_reduces(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    if "backend" in table and table.backend.str.contains("graph").any():
        table = table[table.backend.str.contains("graph")]
    yield from _collectives("all_reduce", table, device)


def _other_collectives(table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    for name, kind in (("all_gather", "all_gather"), ("alltoall", "all_to_all")):
        yield from _collectives(kind, table[(table.op_name == name) & (table.nccl_dtype == "half")], device)


def _collectives(kind: str, table: pd.DataFrame, device: DeviceProfile) -> Iterator[Fitted]:
    for ranks, rows in table.query("2048 <= message_size <= 2 ** 27 and num_gpus <= 8").groupby("num_gpus"):
        elements, measured = _columns(rows, "message_size")
        peak = 2 * elements * device.collective_cost(kind, 1.0, ranks)[1] * 1e6
        p, error = _solve(
            lambda p, peak=peak: p[0] + transfer_time(peak, p[1], p[2]), measured, [5, 0.7, 1], [500, 1.0, 1e3]
        )
        yield Fitted(f"{kind}/{ranks}", _rounded(p[0], p[1], 1.0, p[2]), len(measured), error)


def _fit_roofline(
    family: str,
    measured: Array,
    memory: Array,
    compute: Array | None,
    serial: Array | None = None,
    other: Array | float = 0.0,
) -> Fitted:
    def predict(p: Array) -> Array:
        squares = (memory / p[1]) ** 2
        squares += 0 if compute is None else (compute / p[2]) ** 2
        squares += 0 if serial is None else (serial * p[3]) ** 2
        return p[0] + np.sqrt(squares) + other

    p, error = _solve(predict, measured, [5, 0.7, 0.5, 0.5], [500, BEST_EFFICIENCY, BEST_EFFICIENCY, 100])
    curve = _rounded(p[0], p[1], BEST_EFFICIENCY if compute is None else p[2], 0.0 if serial is None else p[3])
    return Fitted(family, curve, len(measured), error)


def _solve(
    predict: Callable[[Array], Array], measured: Array, start: list[float], upper: list[float]
) -> tuple[Array, float]:
    result = least_squares(
        lambda logs: np.log(predict(np.exp(logs)) / measured),
        np.log(start),
        bounds=(np.log([SHORTEST_KERNEL_US] + [1e-3] * (len(start) - 1)), np.log(upper)),
        loss="soft_l1",
        f_scale=0.1,
    )
    return np.exp(result.x), float(np.median(np.abs(np.expm1(result.fun))))


def _main_kernel(rows: pd.DataFrame, prefer: str = "") -> pd.DataFrame:
    """The tables also time fallbacks for odd shapes; the kernel with the most rows is the engine's usual one."""
    counts = rows.kernel_source.value_counts()
    preferred = [name for name in counts.index if prefer and prefer in name]
    return rows[rows.kernel_source == (preferred or counts.index)[0]]


def _columns(rows: pd.DataFrame, *names: str) -> list[Array]:
    """The named columns, and then the latency in microseconds."""
    if len(rows) > MAX_ROWS:
        rows = rows.sample(MAX_ROWS, random_state=0)
    return [*(rows[name].to_numpy(float) for name in names), rows.latency.to_numpy(float) * 1e3]


def _us_per_byte(device: DeviceProfile) -> float:
    return 1e6 / device.memory_bandwidth


def _rounded(*values: float) -> Curve:
    return Curve(*(float(f"{value:.3g}") for value in values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder with one folder of .parquet tables per device")
    for device_folder in sorted(path for path in parser.parse_args().folder.iterdir() if path.is_dir()):
        for fit in fit_device(device_folder):
            print(
                f"{device_folder.name:9} {fit.family:23} {fit.rows:5} rows {fit.median_error:6.1%}", astuple(fit.curve)
            )
