"""Short phrases about ranks and verdicts."""

import itertools
from collections.abc import Iterable, Mapping

from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_PASS, Report, Verdict


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0-3, 7"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def by_rank(facts: Mapping[int, str]) -> list[str]:
    """One line for each distinct fact, such as "ranks 0-3: asleep"."""
    ranks: dict[str, list[int]] = {}
    for rank, fact in sorted(facts.items()):
        ranks.setdefault(fact, []).append(rank)
    return [f"{name_ranks(some)}: {fact}" for fact, some in ranks.items()]


def in_one_line(facts: Mapping[int, str]) -> str:
    return "; ".join(by_rank(facts))


def worst_verdict(verdicts: Iterable[int]) -> Verdict.ValueType:
    """Having none is no pass."""
    seen = set(verdicts)
    return VERDICT_FAIL if VERDICT_FAIL in seen else VERDICT_PASS if seen == {VERDICT_PASS} else VERDICT_INCONCLUSIVE


def verdict_name(verdict: int) -> str:
    return Verdict.Name(Verdict.ValueType(verdict)).removeprefix("VERDICT_")


def summarise(report: Report) -> str:
    if report.verdict == VERDICT_FAIL:
        more = f", and {len(report.groups) - 1:,} more" if len(report.groups) > 1 else ""
        detail = (report.groups[0].summary if report.groups else "failed") + more
    elif report.inconclusive_reasons:
        detail = report.inconclusive_reasons[0]
    else:
        detail = f"{report.tensors_checked:,} tensors, {report.bytes_checked:,} bytes"
        if report.unchecked:
            detail += f"; {sum(item.bytes for item in report.unchecked):,} bytes not checked"
    return f"{report.reference}: {detail}"
