"""Reads what SGLang's serving benchmark and `vllm bench serve` write, as rows of cases with their measurements."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensor_cast.cases.columns import COLUMNS, normalise
from tensor_cast.cases.errors import CasesError
from tensor_cast.cases.reader import Row, read_cases
from tensor_cast.text import decode

Cells = dict[str, Any]

_MEASURED = {
    "mean_ttft_ms": "measured_ttft_ms",
    "mean_tpot_ms": "measured_tpot_ms",
    "output_throughput": "measured_output_tps",
    "p99_ttft_ms": "ttft_p99_ms",
}
_NUMBERS = ("completed", "num_prompts", "total_input_tokens", "total_output_tokens", "random_range_ratio")
# Keys that both programs use in another sense than the column of that name.
_NOT_SETTINGS = ("concurrency", "request_rate", "burstiness", "accept_length", "requests", "seed")
_QUANTS = {"fp8": "fp8", "w8a8_fp8": "fp8", "w8a8_int8": "w8a8", "modelopt_fp8": "fp8", "modelopt_fp4": "nvfp4"}
_METHODS = {"EAGLE3": "eagle3", "EAGLE": "eagle", "NEXTN": "mtp"}
MOST_FAILED = 0.05  # of a run's requests; with more, its figures are of another load than the one asked for


def is_benchmark_result(content: bytes) -> bool:
    return decode(content).lstrip().startswith(("{", "["))


def read_results(content: bytes, given: Mapping[str, str] | None = None) -> list[Row]:
    """One row for each run. `given` has the model and engine that the user named, which a result's own give way to."""
    lines, table, problems = [], [], []
    for line, result in _results(decode(content)):
        lines.append(line)
        try:
            table.append(_cells(result) | dict(given or {}))
            problems.append("")
        except (CasesError, TypeError, AttributeError, KeyError, ArithmeticError) as error:
            table.append({})
            problems.append(str(error) if isinstance(error, CasesError) else "its values are not a benchmark's")
    if not table:
        raise CasesError("the file holds no results")
    return [_row(*each) for each in zip(lines, table, problems, strict=True)]


def _results(text: str) -> Iterator[tuple[int, Any]]:
    """One object, a list of them, or one after another as both programs append them. Each with its line."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while rest := text[at:].lstrip():
        start = len(text) - len(rest)
        line += text.count("\n", at, start)
        try:
            found, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            if not at:
                raise CasesError(f"line {line} is not whole JSON") from None
            # A run that was interrupted leaves half a line.
            found, at = None, start + len(rest.partition("\n")[0])
        yield from ((line, each) for each in (found if isinstance(found, list) else [found]))
        line += text.count("\n", start, at)


def _row(line: int, cells: Cells, problem: str) -> Row:
    cells = {"seed": 0} | {name: value for name, value in cells.items() if value is not None}
    # The table's reader then checks each value as it would a user's. Six decimals keep 1.024 from looking like 1,024.
    values = [f"{value:.6f}" if isinstance(value, float) else " ".join(str(value).split()) for value in cells.values()]
    csv.writer(text := io.StringIO()).writerows([cells, values])
    (row,) = read_cases(text.getvalue().encode())
    problem = problem or (row.error or "").partition(", ")[2]
    return replace(row, line=line, error=f"line {line}, {problem}" if problem else None)


def _cells(result: Any) -> Cells:
    if not isinstance(result, dict) or not result.keys() >= {"completed", "total_input_tokens", "total_output_tokens"}:
        raise CasesError("it is not a whole result of SGLang's or vLLM's serving benchmark")
    for key in _NUMBERS:
        if (value := result.get(key)) is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise CasesError(f"{key} must be a number, not {str(value)[:40]!r}")
    done, rate, cap = result["completed"], result.get("request_rate"), result.get("max_concurrency")
    if not done or done < (1 - MOST_FAILED) * (result.get("num_prompts") or done):
        raise CasesError(f"only {done:,} of its requests succeeded")
    if rate == "trace" or result.get("ramp_up_strategy"):
        raise CasesError("its rate changed during the run, and the file does not say how")
    rate = float(rate) if rate and math.isfinite(float(rate)) else None
    bursty = rate and result.get("burstiness") not in (None, 1)
    steady = bursty and math.isinf(result["burstiness"])
    cells = {
        "model": result.get("model_id"),
        "engine": "vllm" if "model_id" in result else "sglang" if "sglang" in str(result.get("backend")) else None,
        "isl": max(round(result["total_input_tokens"] / done), 1),
        "osl": max(round(result["total_output_tokens"] / done), 1),
        "lengths": _lengths(result),
        "requests": done,
        "concurrency": cap,
        "request_rate": rate,
        "arrivals": "constant" if steady else None if rate or cap else "burst",
        "burstiness": float(result["burstiness"]) if bursty and not steady else None,
        # A run whose outputs have one token reports a TPOT of zero.
        **{column: float(result[key]) for key, column in _MEASURED.items() if result.get(key)},
    }
    if result.get("server_info"):
        cells |= _deployment(result["server_info"], result.get("accept_length"))
    # `vllm bench serve --metadata tp=2 device=h100` puts these beside the results.
    own = {normalise(key): value for key, value in result.items() if isinstance(value, str | int | float)}
    return cells | {name: value for name, value in own.items() if name in COLUMNS and name not in _NOT_SETTINGS}


def _lengths(result: Mapping[str, Any]) -> str:
    name = str(result.get("dataset_name"))
    if name.startswith("random") and (low := result.get("random_range_ratio")) is not None:
        return f"uniform {2 * low / (1 + low):.3f}-{2 / (1 + low):.3f}"  # SGLang draws from that share up to all
    if name == "sharegpt":
        return name
    # vLLM does not say which data set it sent.
    return "varied" if result["total_output_tokens"] % result["completed"] else "equal"


def _deployment(info: Mapping[str, Any], accept_length: float | None) -> Cells:
    """From SGLang's /server_info. Its router answers with the servers of each pool."""
    if not (info.get("decode") and info.get("prefill")):
        return _server(info, accept_length)
    prefill = _server(info["prefill"][0], None)
    pools = {"prefill_workers": len(info["prefill"]), "decode_workers": len(info["decode"])}
    pools |= {f"prefill_{name}": prefill[name] for name in ("tp", "dp", "ep", "pp")}
    return (
        _server(info["decode"][0], accept_length)
        | pools
        | {"chunked_prefill_tokens": prefill["chunked_prefill_tokens"]}
    )


def _server(info: Mapping[str, Any], accept_length: float | None) -> Cells:
    copies = info.get("dp_size") or 1
    # Before 1.0, `dp_size` counted attention ranks under a flag, and its chunk was already one rank's.
    dp = max(info.get("attn_dp_size") or 1, copies if info.get("enable_dp_attention") else 1)
    chunk, running = info.get("chunked_prefill_size") or 0, info.get("max_running_requests")
    graphs = (info.get("cuda_graph_config") or {}).get("decode") or {}
    cells: Cells = {
        "model": info.get("model_path"),
        "engine": "sglang",
        "engine_version": info.get("version"),
        "quant": _QUANTS.get(info.get("quantization") or ""),
        "kv_dtype": "fp8" if "fp8" in str(info.get("kv_cache_dtype")) else None,
        "tp": (info.get("tp_size") or 1) // dp,
        "dp": dp,
        "ep": info.get("ep_size") or 1,
        "pp": info.get("pp_size") or 1,
        "replicas": 1 if info.get("enable_dp_attention") else copies,
        "redundant_experts": info.get("ep_num_redundant_experts"),
        "memory_fraction": info.get("mem_fraction_static"),
        "max_kv_tokens": info.get("max_total_num_tokens"),
        "chunked_prefill_tokens": chunk if chunk > 0 else None,
        "max_running_requests": max(running // dp, 1) if running else None,
        "cuda_graphs": not (info.get("disable_cuda_graph") or graphs.get("backend") == "disabled"),
        "cuda_graph_max_batch": graphs.get("max_bs") or info.get("cuda_graph_max_bs"),
        "page_size": info.get("page_size"),
        "mixed_batches": info.get("enable_mixed_chunk"),
        "overlap_scheduling": not info.get("disable_overlap_schedule"),
        "stream_interval": info.get("stream_interval"),
        "expert_load_balancing": info.get("enable_eplb") or None,
        "two_batch_overlap": info.get("enable_two_batch_overlap") or None,
        "moe_kernels": "default" if info.get("moe_runner_backend") in ("auto", "triton") else None,
    }
    if dp > 1 and cells["ep"] > 1:
        cells["deepep_mode"] = "off" if info.get("moe_a2a_backend") in (None, "none") else info.get("deepep_mode")
    if algorithm := info.get("speculative_algorithm"):
        if algorithm not in _METHODS:
            raise CasesError(f"it drafted with {algorithm}, and only MTP and EAGLE are estimated")
        separate = info.get("speculative_draft_model_path") not in (None, info.get("model_path"))
        cells["speculation"] = _METHODS[algorithm] if separate else "mtp"
        cells |= {"draft_tokens": info.get("speculative_num_steps"), "accept_length": accept_length}
    return cells
