"""VerifyReplicas."""

import asyncio
import dataclasses
import time
from collections import Counter

from grpc import StatusCode

from weighbridge.server import limits
from weighbridge.server.commands import base, checks, verify
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.errors import Busy, Refusal, invalid
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.fleet.registry import Registry
from weighbridge.server.incidents.coverage import Kind, Result
from weighbridge.server.wording import worst_verdict
from weighbridge.server.workers.progress import ignore_progress
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.report_pb2 import VERDICT_FAIL, Report

_NAMES_IN_A_LABEL = 8
_POLL_SECONDS = 0.1


async def verify_replicas(
    parts: Parts, call: Call, engines: list[Engine], request: pb.VerifyReplicasRequest
) -> pb.VerifyReplicasResponse:
    limits.check_patterns("skip", request.skip)
    rounds = await _survey_all(parts, call, engines, request)
    # An update reaches replicas one after another, which is no fault.
    if len(_versions(rounds)) > 1 and await _converge(call, engines):
        rounds = await _survey_all(parts, call, engines, request)
    versions = _versions(rounds)
    reports = await _judge(parts, call, rounds, request.allow_unmapped)
    if len(versions) > 1 and any(report.verdict == VERDICT_FAIL for report in reports.values()):
        listed = ", ".join(f"{version or '(none)'} on {count}" for version, count in versions.most_common(8))
        for report in reports.values():
            report.notes.append(f"the replicas report different weight versions: {listed}")

    for engine in engines:
        others = [other.name for other in engines if other is not engine]
        label = ", ".join(others) if len(others) <= _NAMES_IN_A_LABEL else f"({len(others)} engines)"
        checks.conclude(reports[engine.name], engine, f"replicas {label}", rounds[engine.name])
    facts = {"peers": frozenset(name for name, own in rounds.items() if own.results), "skip": frozenset(request.skip)}
    results = {name: Result(report, rounds[name].check(Kind.REPLICAS, **facts)) for name, report in reports.items()}
    await asyncio.gather(*(checks.record(parts, call, "verify", engine, results[engine.name]) for engine in engines))

    worst = worst_verdict(report.verdict for report in reports.values())
    odd = [name for name, report in reports.items() if report.verdict == VERDICT_FAIL]
    return pb.VerifyReplicasResponse(verdict=worst, reports=reports.values(), odd_ones_out=odd)


def choose(registry: Registry, request: pb.VerifyReplicasRequest) -> list[Engine]:
    limits.check_count("replicas", len(request.engines), limits.MAX_REPLICAS)
    engines = [registry.get(name) for name in dict.fromkeys(request.engines)]
    if request.selector:
        engines += registry.select_some(request.selector)
    elif not engines:
        raise invalid("name the replicas, or give a selector")
    elif len(engines) == 1 and (model := engines[0].identity.model):
        engines += [engine for engine in registry.engines.values() if engine.identity.model == model]
    engines = sorted(set(engines), key=lambda engine: engine.name)
    if len(engines) < 2:
        message = f"engine {engines[0].name} has no replica to be compared with; name two engines or more"
        raise Refusal(StatusCode.FAILED_PRECONDITION, message)
    limits.check_count("replicas", len(engines), limits.MAX_REPLICAS)
    return engines


async def _survey_all(
    parts: Parts, call: Call, engines: list[Engine], request: pb.VerifyReplicasRequest
) -> dict[str, checks.Round]:
    quiet = dataclasses.replace(call, progress=ignore_progress)
    rounds: dict[str, checks.Round] = {}

    async def survey(engine: Engine) -> None:
        try:
            rounds[engine.name] = await verify.survey(parts, quiet, engine, None, request.skip)
        except Refusal as refusal:
            rounds[engine.name] = checks.Round(engine.world_size, doubt=str(refusal))
        call.progress("waiting for replicas", len(rounds), len(engines), "engines")

    call.progress("waiting for replicas", 0, len(engines), "engines")
    await asyncio.gather(*map(survey, engines))
    return {engine.name: rounds[engine.name] for engine in engines}


def _versions(rounds: dict[str, checks.Round]) -> Counter[str]:
    return Counter(round_.weight_version for round_ in rounds.values() if round_.results)


async def _converge(call: Call, engines: list[Engine]) -> bool:
    """Waits a while for the engines to report one version."""
    until = call.share(0.3, base.SETTLE_SECONDS)
    while len({engine.weight_version for engine in engines if engine.connected}) > 1:
        if time.monotonic() >= until:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True


async def _judge(parts: Parts, call: Call, rounds: dict[str, checks.Round], allow_unmapped: bool) -> dict[str, Report]:
    surveys = {
        name: {rank: result.survey for rank, result in round_.results.items()} for name, round_ in rounds.items()
    }
    sizes = {name: round_.world_size for name, round_ in rounds.items()}
    call.progress("judging", 0, 0, "engines")
    try:
        async with base.limited(call.cutoff, "judge the replicas' answers"):
            return await parts.judge.replicas(surveys, sizes, allow_unmapped=allow_unmapped)
    except Busy as busy:
        for round_ in rounds.values():
            round_.doubt = round_.doubt or str(busy)
        return {name: Report() for name in rounds}
