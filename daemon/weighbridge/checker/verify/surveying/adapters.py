"""Fingerprints each LoRA adapter's factors, and holds the copies that kernels read against them.

reference == the host copy (by fingerprints, in the daemon) == the device's slot (here, on the rank)
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weighbridge.checker.fingerprint.spec import stacks_experts
from weighbridge.checker.fingerprint.tensors import Piece, fingerprints, unreadable
from weighbridge.checker.lora import factor_of
from weighbridge.checker.model.adapters import Copy, LiveAdapter, LiveFactor, peft_scalings
from weighbridge.checker.model.slices import dtype_name
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.names import Patterns, is_adapter, unwrapped
from weighbridge.checker.pauses import at_once
from weighbridge.checker.report import Cause, Unchecked
from weighbridge.checker.verify.surveying.result import Survey, SurveyedAdapter, SurveyedFactor, finding_on


@at_once()
@torch.no_grad()
def survey_adapters(result: Survey, walk: Inventory, main: str) -> None:
    skip = Patterns(result.skip)
    for adapter in _adapters_of(walk, main):
        surveyed = SurveyedAdapter(adapter.name, adapter.model, [], adapter.path)
        skipped = set(_left_out(adapter, walk))
        skipped.update(name for live in adapter.factors if skip.match(surveyed.label, name := live.factor.name))
        surveyed.factors = _fingerprinted(adapter, skipped)
        result.adapters.append(surveyed)
        copies = [
            copy
            for copy in adapter.copies
            if copy.live.numel()
            and copy.factor.name not in skipped
            and not skip.match(surveyed.label, copy.factor.name)
        ]
        _check_copies(result, surveyed.label, copies)
        reason = "the adapter's device slot has a layout that is not known"
        result.unmapped += [
            Unchecked(name, reason, size, surveyed.label)
            for name, size in adapter.unread
            if not skip.match(surveyed.label, name)
        ]


def _adapters_of(walk: Inventory, main: str) -> list[LiveAdapter]:
    """The engine's own account of its adapters, or else those whose tensors have PEFT's names."""
    if walk.hints.adapters is not None:
        return list(walk.hints.adapters(walk.describer(main), walk.models))
    found: dict[tuple[str, str], LiveAdapter] = {}
    scalings: dict[str, dict[str, float]] = {}
    for entry in (*walk.entries, *walk.left_out.values()):
        if "lora_" not in entry.name or not (entry.model == main or is_adapter(entry.model)):
            continue
        name, root = unwrapped(entry.name), walk.models.get(entry.model)
        if (factor := factor_of(name)) is None or unreadable(entry.tensor):
            continue
        if entry.model not in scalings:
            scalings[entry.model] = dict(peft_scalings(root))
        label = (factor.adapter or "default") if entry.model == main else entry.model.split(":", 1)[-1]
        adapter = found.setdefault((entry.model, label), LiveAdapter(label, entry.model))
        adapter.factors.append(LiveFactor(factor, entry.tensor, scalings[entry.model].get(name, _stated_scaling(root))))
    return list(found.values())


def _stated_scaling(holder: Any) -> float | None:
    scaling = holder.get("scaling") if isinstance(holder, Mapping) else getattr(holder, "scaling", None)
    return float(scaling) if isinstance(scaling, int | float) else None


def _left_out(adapter: LiveAdapter, walk: Inventory) -> Iterator[str]:
    """The walk has applied the engine's own patterns to the host copy, of which the factors are views."""
    own = (one.tensor for one in walk.left_out.values() if one.model == adapter.model and "lora_" in one.name)
    ranges = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in own if not unreadable(tensor))
    for live in adapter.factors if ranges else ():
        start, size = ranges[bisect_left(ranges, (live.tensor.data_ptr() + 1,)) - 1]
        if start <= live.tensor.data_ptr() < start + size:
            yield live.factor.name


def _fingerprinted(adapter: LiveAdapter, skipped: set[str]) -> list[SurveyedFactor]:
    rows: list[SurveyedFactor] = []
    places: list[tuple[SurveyedFactor, str]] = []

    def pieces() -> Iterator[Piece]:
        for live in adapter.factors:
            for expert, tensor in _entries(live):
                unless = live.unless and live.unless + expert
                shape, size = tuple(tensor.shape), tensor.nbytes
                rows.append(
                    SurveyedFactor(live.factor.name + expert, shape, {}, size, live.scaling, unless, live.optional)
                )
                for form in () if live.factor.name in skipped else _forms(tensor):
                    places.append((rows[-1], dtype_name(form)))
                    yield Piece(form, temporary=form is not tensor)

    sums = fingerprints(pieces())
    for (row, dtype), value in zip(places, sums, strict=True):
        row.sums[dtype] = value
    return rows


def _entries(live: LiveFactor) -> Iterator[tuple[str, torch.Tensor]]:
    """A manifest has an entry for each expert of a stack."""
    if stacks_experts(f"{live.factor.name}.weight", tuple(live.tensor.shape)):
        yield from ((f"[{expert}]", matrix) for expert, matrix in enumerate(live.tensor))
    elif live.tensor.numel():
        yield "", live.tensor


def _forms(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """PEFT widens a 16-bit adapter to float32 as it loads it."""
    yield tensor
    for dtype in (torch.bfloat16, torch.float16) if tensor.dtype is torch.float32 else ():
        if tensor[:1].to(dtype).float().equal(tensor[:1]) and (narrow := tensor.to(dtype)).float().equal(tensor):
            yield narrow


def _check_copies(result: Survey, label: str, copies: list[Copy]) -> None:
    def expected() -> Iterator[Piece]:
        for copy in copies:
            if copy.source is not None:
                source = copy.source if copy.scale == 1 else copy.source * copy.scale
                form = source.to(copy.live.dtype)
                yield Piece(form, temporary=form is not copy.source)

    wanted, report = iter(fingerprints(expected())), result.report
    findings = []
    for copy, held in zip(copies, fingerprints(Piece(copy.live) for copy in copies), strict=True):
        report.bytes_checked += copy.live.nbytes
        report.tensors_checked += copy.source is not None
        if copy.source is None:
            if not held or not copy.live.any():
                continue
            cause, detail = Cause.STALE, "holds values where its host copy has none, as an earlier adapter would leave"
        elif next(wanted) == held and copy.live.shape == copy.source.shape:
            continue
        elif held:
            cause, detail = Cause.CHANGED, "differs from its host copy"
        else:
            cause, detail = Cause.ZEROED, "holds zeros where its host copy does not"
        detail = f"the adapter's {copy.where} {detail}: unload the adapter and load it again"
        findings.append(finding_on(copy.factor.name, cause, detail, label))
    report.findings += dict.fromkeys(findings)
