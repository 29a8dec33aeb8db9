"""Turns ten thousand findings into a few lines that a person can read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from weighbridge.checker.names import LAYER, counted, size, spans
from weighbridge.checker.report.findings import TARGET, Cause, Finding, Severity, Unchecked

SEVERITY_ORDER = {Severity.ERROR: 0, Severity.WARNING: 1, Severity.NOTE: 2}
MAX_SCRATCH_NAMES = 2
_INDEX = re.compile(r"(?<![^.\[])\d{1,9}(?![^.\]])")


@dataclass(frozen=True, slots=True)
class FindingGroup:
    """Findings that share a cause and differ only in layer, expert or rank."""

    summary: str
    cause: Cause
    severity: Severity
    count: int
    ranks: tuple[int, ...] = ()
    model: str = TARGET


def any_index(name: str) -> str:
    """With a star for each layer's or expert's number."""
    return _INDEX.sub("*", name)


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Errors first, and otherwise in the order of first appearance."""
    return [_group(members) for members in _gather(findings)]


def group_unchecked(unchecked: Iterable[Unchecked]) -> list[Unchecked]:
    """One entry for tensors that differ only in their indices, or for many that are scratch alike. Largest first."""
    groups: defaultdict[tuple[str, str], dict[str, list[Unchecked]]] = defaultdict(dict)
    for entry in unchecked:
        groups[entry.model, entry.reason].setdefault(any_index(entry.tensor), []).append(entry)
    merged = []
    for (_, reason), by_pattern in groups.items():
        entries = [
            _sum(members, members[0].tensor if len({one.tensor for one in members}) == 1 else pattern)
            for pattern, members in by_pattern.items()
        ]
        if reason.startswith("scratch") and len(entries) > MAX_SCRATCH_NAMES:
            largest = max(entries, key=lambda entry: entry.bytes)
            entries = [_sum(entries, f"{largest.tensor} and {len(entries) - 1} more")]
        merged += entries
    return sorted(merged, key=lambda entry: -entry.bytes)


def _sum(entries: Sequence[Unchecked], name: str) -> Unchecked:
    return replace(
        entries[0], tensor=name, bytes=sum(one.bytes for one in entries), count=sum(one.count for one in entries)
    )


def _in_model(model: str, text: str) -> str:
    return text if model == TARGET else f"{model}: {text}"


def _gather(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: defaultdict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        key = (finding.model, any_index(finding.tensor), finding.cause, finding.severity, finding.parts)
        groups[key].append(finding)
    return sorted(groups.values(), key=lambda members: SEVERITY_ORDER[members[0].severity])


def _group(members: Sequence[Finding]) -> FindingGroup:
    first = members[0]
    ranks = tuple(sorted({member.rank for member in members if member.rank is not None}))
    experts = {expert for member in members for expert in member.experts}
    places = [", ".join(first.parts)] if first.parts else []
    places += [counted("expert", experts)] if experts else []
    places += [counted("rank", ranks)] if ranks else []
    summary = _name({member.tensor for member in members})
    summary += f" [{'; '.join(places)}]" if places else ""
    summary = f"{_in_model(first.model, summary)}: {first.cause.replace('_', ' ')}"
    return FindingGroup(summary, first.cause, first.severity, len(members), ranks, first.model)


def _name(tensors: set[str]) -> str:
    """`layers 0-60, mlp.experts.{0-7}.weight` for names that differ only in their indices."""
    example = min(tensors)
    if len(tensors) == 1:
        return example
    columns = list(zip(*(map(int, _INDEX.findall(tensor)) for tensor in tensors), strict=False))
    layer, prefix, start = LAYER.search(example), "", 0
    if layer and layer.end() < len(example) and not _INDEX.search(example[: layer.start()]) and columns:
        stem = example[: layer.start()]
        prefix = f"{'' if stem in ('', 'model') else stem + ' '}{counted('layer', columns.pop(0))}, "
        start = layer.end()

    def fill(index: re.Match[str]) -> str:
        numbers = set(columns.pop(0)) if columns else set()
        return index[0] if len(numbers) <= 1 else f"{{{spans(numbers)}}}"

    return prefix + _INDEX.sub(fill, example[start:])


def finding_lines(findings: Iterable[Finding]) -> tuple[list[str], list[str]]:
    """A line for each group: those of the errors, and those of the rest."""
    errors: list[str] = []
    others: list[str] = []
    for members in _gather(findings):
        first = members[0]
        line = f"{first.severity}: {_group(members).summary}"
        if first.detail:
            line += f" ({first.detail})" if len(members) == 1 else f" ({len(members)} findings; first: {first.detail})"
        if measured := [one for one in members if one.max_error is not None or one.share is not None]:
            worst = max(measured, key=lambda one: (one.relative_error or 0.0, one.max_error or 0.0))
            line += f", {sizes_text(worst.share, worst.relative_error)}" if worst.share is not None else ""
            if worst.max_error is not None:
                line += f", max error {worst.max_error:.3g}, mean error {worst.mean_error or 0.0:.3g}"
        (errors if first.severity is Severity.ERROR else others).append(line)
    return errors, others


def sizes_text(share: float, relative_error: float | None) -> str:
    text = f"{share * 100:.3g}% of elements differ"
    return text if relative_error is None else f"{text}, relative error {relative_error:.3g}"


def advice_lines(findings: Iterable[Finding]) -> list[str]:
    """One for each cause of an error or a warning."""
    first = {finding.cause: finding for finding in findings if finding.severity is not Severity.NOTE}
    return [f"next, for {cause.replace('_', ' ')}: {finding.advice}" for cause, finding in first.items()]


def unchecked_lines(unchecked: Iterable[Unchecked]) -> list[str]:
    return [
        f"not checked: {_in_model(entry.model, entry.tensor)}, {size(entry.bytes)} ({entry.reason})"
        for entry in group_unchecked(unchecked)
    ]
