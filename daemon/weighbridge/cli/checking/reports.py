"""A report as lines of text, for terminals and for JUnit files."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from weighbridge.cli.common import Cell, count, format_bytes, line, plain

if TYPE_CHECKING:
    from weighbridge.v1.report_pb2 import Finding, Report

MAX_FINDINGS_IN_FULL = 6
MAX_GROUPS = 20
MAX_REASONS = 10
MAX_UNCHECKED = 3
MAX_NOTES = 5
MAX_ROW_RANGES = 4
_LABEL_WIDTH = 10
_VERDICT_STYLES = {"PASS": "bold green", "FAIL": "bold red", "INCONCLUSIVE": "bold yellow"}

T = TypeVar("T")


class _Item(NamedTuple):
    label: Cell
    text: Cell


def verdict_cell(wire: int) -> tuple[str, str]:
    from weighbridge.client import Verdict

    verdict = Verdict.of(wire)
    return verdict.value, _VERDICT_STYLES[verdict]


def show_report(report: "Report", verbose: bool = False, indent: int = 0) -> None:
    line(verdict_cell(report.verdict), "  ", (report.engine, "bold"), _against(report), indent=indent)
    show_body(report, verbose, indent)


def show_body(report: "Report", verbose: bool = False, indent: int = 0) -> None:
    _show_items(_items(report, verbose), indent)


def show_findings(findings: "Sequence[Finding]") -> None:
    _show_items((item for finding in findings for item in _finding(finding, several_ranks=True)), 0)


def _show_items(items: Iterator[_Item], indent: int) -> None:
    for label, text in items:
        line(label, " " * (_LABEL_WIDTH - len(_text(label))), text, indent=indent + 2, hang=_LABEL_WIDTH)


def report_text(report: "Report") -> str:
    """All of it, unwrapped and without colour."""
    lines = [f"{verdict_cell(report.verdict)[0]}  {report.engine}{_against(report)}"]
    lines += [f"  {_text(label):{_LABEL_WIDTH}}{_text(text)}" for label, text in _items(report, verbose=True)]
    return "\n".join(map(plain, lines))


def headline(report: "Report") -> str:
    """The first thing that is wrong, or else how much was checked."""
    verdict = verdict_cell(report.verdict)[0]
    if verdict == "FAIL" and report.groups:
        return report.groups[0].summary + _and_more(len(report.groups) - 1)
    if verdict != "PASS" and report.inconclusive_reasons:
        return report.inconclusive_reasons[0] + _and_more(len(report.inconclusive_reasons) - 1)
    return _extent(report, with_share=report.reference_bytes_covered == report.reference_bytes) + _shortfall(report)


def _shortfall(report: "Report") -> str:
    from weighbridge import client

    return f"; {text}" if (text := client.Report(report).shortfall) else ""


def _and_more(number: int) -> str:
    return f"; and {number:,} more" if number else ""


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell[0]


def _against(report: "Report") -> str:
    version = f" at version {report.weight_version}" if report.weight_version else ""
    return (f"{version} against {report.reference}" if report.reference else version) + _shortfall(report)


def _extent(report: "Report", with_share: bool = True) -> str:
    extent = f"{count(report.tensors_checked, 'tensor')}, {format_bytes(report.bytes_checked)}"
    if len(report.ranks) > 1:
        answered = sum(not rank.problem for rank in report.ranks)
        extent += f" on {'' if answered == len(report.ranks) else f'{answered} of '}{len(report.ranks)} ranks"
    if report.reference_bytes and with_share:
        # Rounded down, so that 100% means every byte.
        share = report.reference_bytes_covered * 1000 // report.reference_bytes / 10
        extent += f"; {share:g}% of the reference"
    if report.bytes_sealed:
        direct = format_bytes(report.bytes_checked - report.bytes_sealed)
        extent += f"; {direct} directly, {format_bytes(report.bytes_sealed)} through a seal"
    return extent


def _items(report: "Report", verbose: bool) -> Iterator[_Item]:
    def first(items: Sequence[T], limit: int) -> tuple[Sequence[T], int]:
        return (items, 0) if verbose or len(items) <= limit + 1 else (items[:limit], len(items) - limit)

    def more(number: int, noun: str) -> list[_Item]:
        return [_Item("", (f"and {count(number, f'more {noun}')}; --verbose shows all", "dim"))] if number else []

    total = max(report.finding_count, len(report.findings))
    few = total <= MAX_FINDINGS_IN_FULL and total == len(report.findings)
    if not few:
        groups, left = first(report.groups, MAX_GROUPS)
        yield from (_Item(_severity(group.severity), group.summary) for group in groups)
        yield from more(left, "group")
        listed = "" if verbose else "; --verbose lists them"
        listed += f" (the first {len(report.findings):,})" if len(report.findings) < total else ""
        yield _Item("", (f"{count(total, 'finding')} in all{listed}", "dim"))
    if few or verbose:
        for finding in report.findings:
            yield from _finding(finding, several_ranks=len(report.ranks) > 1)
    advice = dict.fromkeys(one.advice for one in report.findings if one.advice and one.cause != "reencoded")
    yield from (_Item(("next", "dim"), text) for text in advice)

    reasons, left = first(report.inconclusive_reasons, MAX_REASONS)
    yield from (_Item(("unknown", "yellow"), reason) for reason in reasons)
    yield from more(left, "reason")

    yield _Item(("checked", "dim"), _extent(report))
    unchecked, left = first(sorted(report.unchecked, key=lambda entry: -entry.bytes), MAX_UNCHECKED)
    for entry in unchecked:
        size = f"{count(entry.count, 'tensor')}, " * (entry.count > 1) + format_bytes(entry.bytes)
        yield _Item(("left out", "dim"), f"{_in_model(entry.model)}{entry.tensor} ({size}): {entry.reason}")
    yield from more(left, "kind")

    notes, left = first(report.notes, MAX_NOTES)
    yield from (_Item(("note", "dim"), text) for text in notes)
    yield from more(left, "note")


def _finding(finding: "Finding", several_ranks: bool) -> Iterator[_Item]:
    from weighbridge.checker.names import spans
    from weighbridge.checker.report.grouping import sizes_text

    rows = [str(span.start) + f"-{span.stop - 1}" * (span.stop > span.start + 1) for span in finding.rows]
    rows[MAX_ROW_RANGES:] = ["..."] * (len(rows) > MAX_ROW_RANGES)
    # How far poison lies from the weights says nothing.
    measured = finding.HasField("max_error") and finding.cause != "never_written"
    relative = finding.relative_error if finding.HasField("relative_error") else None
    places = {
        "rank": str(finding.rank) if finding.HasField("rank") and several_ranks else "",
        "expert" if len(finding.experts) == 1 else "experts": spans(finding.experts),
        "slice": ", ".join(finding.parts),
        "row" if len(rows) == 1 and rows[0].isdigit() else "rows": ""
        if "at row" in finding.detail
        else ", ".join(rows),
        "other:": finding.other if finding.other not in finding.detail else "",
        "size:": sizes_text(finding.share, relative) if finding.HasField("share") else "",
        "largest error": f"{finding.max_error:.3g}" if measured else "",
    }
    where = "; ".join(f"{name} {value}" for name, value in places.items() if value)
    name = f"{_in_model(finding.model)}{finding.tensor}"
    yield _Item(_severity(finding.severity), (f"{name}: {finding.cause.replace('_', ' ')}", "bold"))
    if finding.detail or where:
        yield _Item("", f"{finding.detail} ({where})" if finding.detail and where else finding.detail or where)


def _in_model(model: str) -> str:
    return "" if model in ("", "target") else f"{model}:"


def _severity(wire: int) -> Cell:
    from weighbridge.v1.report_pb2 import SEVERITY_NOTE, SEVERITY_WARNING

    milder = {int(SEVERITY_NOTE): ("note", "dim"), int(SEVERITY_WARNING): ("warning", "yellow")}
    return milder.get(wire, ("error", "red"))
