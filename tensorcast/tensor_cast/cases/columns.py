"""The columns that describe a case, and how a header's words become column names."""

import re
import unicodedata
from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    TEXT = auto()  # kept as written
    WORD = auto()  # letter case does not matter
    COUNT = auto()  # a whole number above zero
    WHOLE = auto()  # a whole number, or zero
    SHARE = auto()  # from 0 to 1, or a percentage
    NUMBER = auto()
    FLAG = auto()


@dataclass(frozen=True)
class Column:
    kind: Kind
    part: str | None  # of a request, where it sets the field of its own name; None if `settings_of` interprets it
    # Other tools' names. One counts only when the file lacks the column under its own name.
    aliases: tuple[str, ...] = ()


def _alike(kind: Kind, part: str, *names: str) -> dict[str, Column]:
    return dict.fromkeys(names, Column(kind, part))


COLUMNS = {
    "model": Column(Kind.TEXT, "", ("model_name", "model_id", "model_path")),
    "device": Column(Kind.TEXT, "", ("gpu", "gpu_type", "hardware", "system")),
    "engine": Column(Kind.WORD, "", ("backend", "framework")),
    "engine_version": Column(Kind.TEXT, ""),
    "quant": Column(Kind.WORD, "", ("quantization", "quantisation", "precision")),
    "kv_dtype": Column(Kind.WORD, "", ("kv_cache_dtype",)),
    **_alike(Kind.WORD, "", "quant_scope", "router"),
    "replicas": Column(Kind.COUNT, ""),
    "tp": Column(Kind.COUNT, "layout", ("tp_size", "tensor_parallel_size")),
    "dp": Column(Kind.COUNT, "layout", ("attn_dp_size", "attention_dp")),
    "ep": Column(Kind.COUNT, "layout", ("ep_size", "expert_parallel_size")),
    "pp": Column(Kind.COUNT, "layout", ("pp_size", "pipeline_parallel_size")),
    **_alike(Kind.COUNT, "layout", "o_proj_tp", "mlp_tp", "lmhead_tp", "moe_dp"),
    "embedding": Column(Kind.WORD, "layout"),
    **_alike(Kind.WHOLE, "layout", "redundant_experts", "external_shared_experts"),
    **_alike(Kind.FLAG, "layout", "shared_expert_tp", "route_after_gather"),
    "isl": Column(Kind.COUNT, "workload", ("isl_tokens", "input_len", "input_length", "input_tokens", "prompt_tokens")),
    "osl": Column(Kind.COUNT, "workload", ("osl_tokens", "output_len", "output_length", "output_tokens")),
    "concurrency": Column(Kind.COUNT, "workload", ("conc", "max_concurrency")),
    "requests": Column(Kind.COUNT, "workload", ("num_prompts", "num_requests")),
    "request_rate": Column(Kind.NUMBER, "workload", ("qps",)),
    "prefix_hit_rate": Column(Kind.SHARE, "workload"),
    "equal_lengths": Column(Kind.FLAG, "workload"),
    "traffic": Column(Kind.TEXT, "workload"),
    **_alike(Kind.WHOLE, "workload", "image_tokens", "seed"),
    **_alike(Kind.WORD, "workload", "lengths", "arrivals"),
    **_alike(Kind.NUMBER, "workload", "burstiness", "goodput_ttft_ms", "goodput_tpot_ms"),
    "max_osl": Column(Kind.COUNT, "workload"),
    "load": Column(Kind.WORD, None),
    "memory_fraction": Column(Kind.SHARE, "options", ("mem_fraction_static", "gpu_memory_utilization")),
    "chunked_prefill_tokens": Column(Kind.COUNT, "options", ("max_num_batched_tokens",)),
    "max_running_requests": Column(Kind.COUNT, "options", ("max_num_seqs",)),
    "cap_sliding_window": Column(Kind.FLAG, "options", ("cap_window",)),
    **_alike(Kind.COUNT, "options", "max_kv_tokens", "cuda_graph_max_batch", "page_size", "stream_interval"),
    **_alike(Kind.FLAG, "options", "cuda_graphs", "mixed_batches", "overlap_scheduling"),
    **_alike(Kind.FLAG, "options", "expert_load_balancing", "two_batch_overlap"),
    **_alike(Kind.WORD, "options", "deepep_mode", "moe_kernels"),
    "host_overhead_ms": Column(Kind.NUMBER, "options"),
    "flags": Column(Kind.TEXT, None),
    "speculation": Column(Kind.WORD, None),
    "draft_tokens": Column(Kind.WHOLE, "speculation"),
    "acceptance_rate": Column(Kind.SHARE, "speculation"),
    "accept_length": Column(Kind.NUMBER, None),
    **_alike(Kind.WHOLE, "pools", "prefill_workers", "decode_workers"),
    "transfer_gb_s": Column(Kind.NUMBER, "pools"),
    **_alike(Kind.COUNT, "prefill", "prefill_tp", "prefill_dp", "prefill_ep", "prefill_pp"),
}
_ALIASES = {alias: name for name, column in COLUMNS.items() for alias in column.aliases}


def normalise(title: str) -> str:
    """Turns "Measured TTFT (ms)" into "measured_ttft_ms"."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", title).lower()))


def column_names(titles: list[str]) -> list[str]:
    """Gives each title's column name, and "" for an untitled column."""
    names = [normalise(title) for title in titles]
    return [_ALIASES[name] if name in _ALIASES and _ALIASES[name] not in names else name for name in names]


def holds_numbers(name: str) -> bool:
    """Whether the column's cells show how the file writes numbers. A version such as 12.4 does not."""
    numeric = (Kind.COUNT, Kind.WHOLE, Kind.SHARE, Kind.NUMBER)
    return COLUMNS[name].kind in numeric if name in COLUMNS else name.endswith("_ms")
