"""What a row sets in a request."""

from __future__ import annotations

import re
from typing import Any

from tensor_cast import Layout
from tensor_cast.cases.columns import COLUMNS
from tensor_cast.cases.errors import CasesError
from tensor_cast.cases.reader import Row

# By part of the request: "", layout, workload, options, speculation, pools, prefill.
Settings = dict[str, dict[str, Any]]

_NO_SPECULATION = ("none", "off", "no", "false")
# The engines' own flags, in a `flags` cell, for settings that benchmarks seldom give a column.
_SWITCHES = {
    "--async-scheduling": ("overlap_scheduling", True),
    "--no-async-scheduling": ("overlap_scheduling", False),
    "--disable-overlap-schedule": ("overlap_scheduling", False),
    "--enable-eplb": ("expert_load_balancing", True),
    "--enable-two-batch-overlap": ("two_batch_overlap", True),
    "--enable-dbo": ("two_batch_overlap", True),
    "--enable-mixed-chunk": ("mixed_batches", True),
    "--enforce-eager": ("cuda_graphs", False),
    "--disable-cuda-graph": ("cuda_graphs", False),
}
# Only a whole command shows that a flag was not given.
_LAUNCH = re.compile(r"\bserve\b|launch_server|api_server")
_CHOOSES_MOE_KERNELS = re.compile(
    r"moe.(runner.)?backend[ =]+(?!auto|triton)|flashinfer\S*moe|use_aiter\w*=(1|true)|extra.llm.api.options",
    re.IGNORECASE,
)


def settings_of(row: Row) -> Settings:
    """A part that the row says nothing of is absent. One that it switches off is there, and empty."""
    values: dict[str, Any] = row.values
    settings: Settings = {}
    for word in re.findall(r"--[\w-]+", values.get("flags", "")):
        if switch := _SWITCHES.get(word.replace("_", "-")):
            settings.setdefault("options", {})[switch[0]] = switch[1]
    if _LAUNCH.search(flags := values.get("flags", "")) and not _CHOOSES_MOE_KERNELS.search(flags):
        settings.setdefault("options", {})["moe_kernels"] = "default"
    for name, value in values.items():
        if (part := COLUMNS[name].part) is not None:
            settings.setdefault(part, {})[name.removeprefix("prefill_") if part == "prefill" else name] = value
    try:
        if "load" in values:
            _load(values["load"], settings.setdefault("workload", {}))
        _speculation(values, settings)
    except CasesError as error:
        raise CasesError(f"line {row.line}, {error}") from None
    if 0 in (values.get("prefill_workers"), values.get("decode_workers")):
        settings["pools"] = {}
        settings.pop("prefill", None)
    return settings


def request_of(row: Row, **fields: Any) -> Any:
    """The row as a `serving.Request`. `fields` take the place of the row's, such as `model` with a path."""
    from tensor_cast import serving
    from tensor_cast.traffic import read_traffic

    if row.error:
        raise CasesError(row.error)
    settings = settings_of(row)
    layout, workload = Layout(**settings.get("layout", {})), settings.get("workload", {})
    if "traffic" in workload:
        workload["traffic"] = read_traffic(workload["traffic"])
    pools, prefill, speculation = (settings.get(part) or {} for part in ("pools", "prefill", "speculation"))
    parts: dict[str, Any] = {
        "layout": layout,
        "workload": serving.Workload.of(**workload),
        "options": serving.EngineOptions(**settings.get("options", {})),
        "speculation": serving.Speculation(**speculation) if speculation else None,
        "pools": serving.Pools(Layout(**prefill) if prefill else layout, **pools) if pools or prefill else None,
    }
    return serving.Request(**settings.get("", {}) | parts | fields)


def _load(kind: str, workload: dict[str, Any]) -> None:
    from tensor_cast.serving.loads import REQUESTS_PER_CLIENT

    if kind == "open":
        if not workload.keys() & {"request_rate", "traffic"}:
            raise CasesError("column load: an open load needs a request_rate or traffic")
    elif kind == "burst":
        if "concurrency" in workload:
            workload.setdefault("requests", workload["concurrency"])
        elif "request_rate" not in workload:
            workload.setdefault("arrivals", "burst")
    elif kind != "closed":
        raise CasesError(f"column load: {kind[:40]!r} is not closed, burst or open")
    elif "request_rate" in workload:  # the rate only spreads the clients' start
        workload.setdefault("requests", REQUESTS_PER_CLIENT * workload.setdefault("concurrency", 1))


def _speculation(values: dict[str, Any], settings: Settings) -> None:
    from tensor_cast.serving import Speculation

    if values.get("speculation") in _NO_SPECULATION or values.get("draft_tokens") == 0:
        settings["speculation"] = {}
        return
    if "speculation" in values:
        settings.setdefault("speculation", {})["method"] = values["speculation"]
    if (length := values.get("accept_length")) is not None:
        speculation = settings.setdefault("speculation", {})
        if "acceptance_rate" in speculation:
            raise CasesError("column accept_length: acceptance_rate says the same; keep one")
        drafts = speculation.setdefault("draft_tokens", Speculation.draft_tokens)
        if not 1 <= length <= drafts + 1:
            raise CasesError(
                f"column accept_length: {drafts} draft tokens yield from 1 to {drafts + 1}, not {length:g}"
            )
        speculation["acceptance_rate"] = Speculation.rate_for(drafts, length)
