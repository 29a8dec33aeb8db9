"""What compare, verify and watch share: asking all ranks at one moment, the final verdict, and its record."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from weighbridge.client.errors import ITS_VERDICT, UNSTORED_REPORT
from weighbridge.server.commands import base
from weighbridge.server.commands.base import Answer, Call, Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine, weights_of
from weighbridge.server.fleet.standing import Weights
from weighbridge.server.incidents.coverage import Check, Kind, Result
from weighbridge.server.logs import log_event
from weighbridge.server.store import Entry
from weighbridge.server.wording import by_rank, summarise, verdict_name
from weighbridge.v1 import report_pb2 as pb
from weighbridge.v1.agent_pb2 import Command, CommandResult, RankStatus
from weighbridge.v1.checker_pb2 import RANK_STATE_UPDATING

MAX_TRIES = 4
_MAX_REASONS = 32


@dataclass(slots=True)
class Round:
    """What an engine's ranks said to one command."""

    world_size: int
    answers: dict[int, Answer] = field(default_factory=dict)
    absent: dict[int, str] = field(default_factory=dict)
    doubt: str = ""
    """Why the answers cannot be taken together. Then none of them is judged."""
    began: float = field(default_factory=time.time)
    whole: Weights | None = None

    def check(self, kind: Kind, **facts: Any) -> Check:
        weights = weights_of([(self.answers[rank].slot, status) for rank, status in sorted(self.statuses.items())])
        # Part of an engine would pass for other weights than the whole, so what it holds now stands in.
        return Check(kind, self.began, weights if len(self.statuses) == self.world_size else self.whole, **facts)

    @property
    def statuses(self) -> dict[int, RankStatus]:
        results = {rank: answer.result for rank, answer in self.answers.items()}
        return {rank: result.status for rank, result in results.items() if result and result.HasField("status")}

    @property
    def results(self) -> dict[int, CommandResult]:
        """Those that can be judged."""
        answers = {} if self.doubt else self.answers
        return {rank: answer.result for rank, answer in answers.items() if answer.result and not answer.code}

    @property
    def problems(self) -> dict[int, str]:
        return self.absent | {rank: answer.problem for rank, answer in self.answers.items() if answer.code}

    @property
    def weight_version(self) -> str:
        versions = {status.weight_version for status in self.statuses.values()}
        return versions.pop() if len(versions) == 1 else ""


async def ask_once(call: Call, engine: Engine, command: Command) -> Round:
    round_ = Round(engine.world_size, absent=engine.absent(), doubt=engine.problem)
    if not round_.doubt:
        round_.answers = await base.ask(call, engine.connected, command)
        round_.doubt, round_.whole = engine.problem or engine.apart(round_.statuses), engine.weights
    return round_


async def ask_at_one_moment(call: Call, engine: Engine, command: Callable[[], Command]) -> Round:
    """Ranks reach their safe points one by one, so an update can fall between them. Then it asks again."""
    settled_by = None
    for _ in range(MAX_TRIES - 1):
        round_ = await ask_once(call, engine, command())
        updating = any(status.state == RANK_STATE_UPDATING for status in round_.statuses.values())
        if engine.problem or not (round_.doubt or updating):
            return round_
        call.progress("waiting for a weight update to end", 0, 0, "ranks")
        settled_by = settled_by or call.share(0.5, base.SETTLE_SECONDS)
        if not await engine.until(lambda: engine.at_rest, settled_by):
            return round_
    return await ask_once(call, engine, command())


def raise_common_refusal(engine: Engine, round_: Round) -> None:
    """When every rank refuses alike, the request is at fault and not the ranks."""
    codes = {answer.code for answer in round_.answers.values()}
    if len(codes) == 1 and codes <= base.REFUSALS - {"NOT_FOUND"}:
        raise base.refusal_from(engine, round_.answers)


def conclude(
    report: pb.Report, engine: Engine, reference: str, round_: Round, problems: Mapping[int, str] = {}
) -> pb.Report:
    """Completes a judged report. A pass survives only if every rank of the engine is accounted for."""
    judged = {outcome.rank: outcome for outcome in report.ranks}
    problems = round_.problems | dict(problems) | {rank: o.problem for rank, o in judged.items() if o.problem}
    outcomes = []
    for rank in range(round_.world_size):
        outcome = pb.RankOutcome(rank=rank, verdict=pb.VERDICT_INCONCLUSIVE, problem=problems.get(rank, ""))
        if rank in judged and rank not in problems:
            outcome.CopyFrom(judged[rank])
        elif rank not in problems and not round_.doubt:
            outcome.problem = problems[rank] = "sent no report"
        if (answer := round_.answers.get(rank)) and answer.result:
            outcome.seconds = answer.result.seconds
        outcomes.append(outcome)
    del report.ranks[:]
    report.ranks.extend(outcomes)

    reasons = by_rank(problems)
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"and {len(reasons) - _MAX_REASONS} more problems, listed by rank"]
    doubt(report, [round_.doubt, *reasons] if round_.doubt else reasons)
    if report.verdict == pb.VERDICT_PASS:  # An agent of the first release does not say this in its survey.
        poisoned = [rank for rank, status in round_.statuses.items() if status.poisoned_snapshot]
        doubt(report, by_rank(dict.fromkeys(poisoned, "may hold poison from a reset: compare, or restore")))
    if report.verdict not in (pb.VERDICT_PASS, pb.VERDICT_FAIL) and not report.inconclusive_reasons:
        doubt(report, ["no tensor was checked"])
    report.engine = engine.name
    report.reference = reference
    report.weight_version = round_.weight_version or engine.weight_version
    report.time.GetCurrentTime()
    return report


def doubt(report: pb.Report, reasons: Iterable[str]) -> None:
    """Puts reasons first. They end a pass, and leave a failure as it is."""
    if reasons := list(reasons):
        report.inconclusive_reasons[:] = [*reasons, *report.inconclusive_reasons]
        if report.verdict != pb.VERDICT_FAIL:
            report.verdict = pb.VERDICT_INCONCLUSIVE


def unchecked(engine: Engine, reference: str, reason: str) -> pb.Report:
    """The report of a check that asked no rank."""
    return conclude(pb.Report(), engine, reference, Round(engine.world_size, absent=engine.absent(), doubt=reason))


async def observe(parts: Parts, kind: str, caller: str, engine: Engine, result: Result) -> None:
    """Before the report is stored, so that the history never holds a failure that has no incident."""
    engine.tally.checks[kind, result.report.verdict] += 1
    engine.tally.bytes_checked += result.report.bytes_checked
    await parts.incidents.observe(engine, caller, result)


async def store_report(parts: Parts, kind: str, caller: str, engine: Engine, report: pb.Report) -> None:
    summary, verdict = summarise(report), verdict_name(report.verdict)
    level = logging.INFO if report.verdict == pb.VERDICT_PASS else logging.WARNING
    log_event("check", level, kind=kind, engine=report.engine, caller=caller, verdict=verdict, summary=summary)
    try:
        report.record_id = await parts.store.add(Entry(kind, report.engine, caller, summary, report))
    except Refusal as refusal:
        raise Refusal(refusal.code, f"{UNSTORED_REPORT}{refusal}{ITS_VERDICT}{verdict}, on {summary}") from None
    parts.incidents.recorded(engine, report)


async def record(parts: Parts, call: Call, kind: str, engine: Engine, result: Result) -> pb.Report:
    await observe(parts, kind, call.caller, engine, result)
    await store_report(parts, kind, call.caller, engine, result.report)
    return result.report
