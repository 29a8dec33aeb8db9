"""Verify and PublishManifest."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from grpc import StatusCode

from weighbridge.server import limits
from weighbridge.server.commands import adapters, base, checks, received
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.errors import Busy, Refusal, invalid
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.incidents.coverage import Result
from weighbridge.server.incidents.runs import LATEST
from weighbridge.server.judging.judge import RECEIVED, Reference, Surveys, digest_of
from weighbridge.server.store import Entry, StoredManifest
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.agent_pb2 import Command, SurveyCommand
from weighbridge.v1.report_pb2 import VERDICT_FAIL, Report

EARLIER_VERSIONS = 4
"""A failure is held against this many earlier manifests, to tell whether the engine holds one of them."""
MEASURE_SECONDS = 30.0
PUBLISH_SECONDS = 2.0
"""A trainer may publish a manifest this long after it pushes the weights."""
_POLL_SECONDS = 0.05
_VERSIONS_IN_A_HINT = 5


@dataclass(frozen=True, slots=True)
class Options:
    skip: Sequence[str] = ()
    allow_unmapped: bool = False
    named: Mapping[str, bytes] = field(default_factory=dict)
    as_loaded: bool = False
    """These two are about adapters: see `adapters.named` and `adapters.loaded_from`."""
    follows: bool = False
    """The reference is the published manifest of whichever version the ranks hold when they are asked."""
    only_named: bool = False
    """Weights that came with no version are not judged."""


class _Unknowable(Exception):
    """No verdict can be reached, through no fault of the request."""


def run_name(run: str) -> str:
    return limits.check_name("the run's name", run or base.DEFAULT_NAME)


async def verify(parts: Parts, call: Call, engine: Engine, request: pb.VerifyRequest) -> pb.VerifyResponse:
    limits.check_patterns("skip", request.skip)
    follows = request.HasField("published") and not request.published.weight_version
    label = f"checkpoint {request.checkpoint}" if request.HasField("checkpoint") else "manifest"
    try:
        async with base.limited(call.deadline, "read the adapters' references"):
            named = await adapters.named(parts, call, request.adapters)
        options = Options(request.skip, request.allow_unmapped, named, follows=follows)
        if request.HasField("received"):
            result = await check_received(parts, call, engine, options)
            return pb.VerifyResponse(report=await checks.record(parts, call, "verify", engine, result))
        for _ in range(checks.MAX_TRIES):
            reference = await _reference(parts, call, engine, request)
            label = reference.label
            report, made = result = await check(parts, call, engine, reference, options)
            if not (follows and made and report.bytes_checked and report.weight_version != made.identity):
                break
        else:
            raise _Unknowable("the engine's weight version changed during each try")
        if follows and made and (latest := parts.runs.latest(made.run)) != made.identity:
            report.notes.append(f"this is not the latest version: run {made.run} has published {latest} since")
    except (Busy, _Unknowable) as obstacle:
        result = Result(checks.unchecked(engine, label, str(obstacle)))
    return pb.VerifyResponse(report=await checks.record(parts, call, "verify", engine, result))


async def check(parts: Parts, call: Call, engine: Engine, reference: Reference, options: Options) -> Result:
    async with parts.judge.room_for(reference, engine.world_size, call.deadline):
        round_ = await survey(parts, call, engine, reference, options.skip)
        checks.raise_common_refusal(engine, round_)
        if options.only_named and any(status.unversioned_update for status in round_.statuses.values()):
            round_.doubt = "the latest update has set no weight version"
        try:
            async with base.limited(call.cutoff, "judge the ranks' answers"):
                if options.follows and round_.results:
                    reference = await _of_version(parts, reference, round_.weight_version, options.skip)
                statuses = round_.statuses.values() if round_.results else ()
                folders = await adapters.loaded_from(parts, call, statuses, options.named, as_loaded=options.as_loaded)
                call.progress("judging", 0, 0, "ranks")
                surveys = await Surveys.of({rank: result.survey for rank, result in round_.results.items()})
                judge = functools.partial(
                    parts.judge.surveys,
                    *(reference, surveys, round_.world_size),
                    allow_unmapped=options.allow_unmapped,
                    adapters=options.named,
                    loaded_from=folders,
                )
                report = await judge(earlier=())
        except Busy as busy:
            round_.doubt = str(busy)
            return Result(checks.conclude(Report(), engine, reference.label, round_))
        if report.verdict == VERDICT_FAIL:
            report = await _explained(parts, call, reference, round_, report, judge)
        checks.conclude(report, engine, reference.label, round_)
        if report.verdict == VERDICT_FAIL and reference.checkpoint:
            with suppress(Busy, Refusal):  # The verdict stands without the sizes.
                async with base.limited(call.share(0.5, MEASURE_SECONDS), "measure the faults"):
                    report = await _measured(parts, call, engine, reference, round_, report)
    made = round_.check(
        reference.kind,
        identity=reference.identity,
        digest=reference.digest,
        run=reference.run or "",
        skip=frozenset(options.skip),
        adapters=frozenset([await digest_of(manifest) for manifest in options.named.values()]),
    )
    return Result(report, made)


async def _of_version(parts: Parts, reference: Reference, version: str, skip: Sequence[str]) -> Reference:
    """An update may land before the ranks are asked. Their surveys serve for any version that has the same plan."""
    if reference.run is None or version == reference.version:
        return reference
    give_up = time.monotonic() + PUBLISH_SECONDS
    while not parts.runs.has(reference.run, version) and time.monotonic() < give_up:
        await asyncio.sleep(_POLL_SECONDS)
    own = await published(parts, reference.run, version)
    return own if own and await parts.judge.plan(own, skip) == await parts.judge.plan(reference, skip) else reference


async def _measured(
    parts: Parts, call: Call, engine: Engine, reference: Reference, first: checks.Round, report: Report
) -> Report:
    """Has the ranks read the wrong tensors from the checkpoint, to say how wrong they are."""
    if not (plan := await parts.judge.plan_to_measure(reference, report)):
        return report
    async with base.turn(engine, call):
        second = await checks.ask_once(call, engine, Command(survey=SurveyCommand(plan=plan)))
    counts = {rank: status.update_count for rank, status in first.statuses.items()}
    same = {rank: one.survey for rank, one in second.results.items() if one.status.update_count == counts.get(rank)}
    return await parts.judge.add_sizes(report, same)


async def check_received(parts: Parts, call: Call, engine: Engine, options: Options) -> Result:
    try:
        return await received.check(parts, call, engine, lambda arrived: check(parts, call, engine, arrived, options))
    except Busy as busy:
        return Result(checks.unchecked(engine, RECEIVED, str(busy)))


async def survey(
    parts: Parts, call: Call, engine: Engine, reference: Reference | None, skip: Sequence[str]
) -> checks.Round:
    async with base.limited(call.deadline, "read the reference"):
        command = Command(survey=SurveyCommand(plan=await parts.judge.plan(reference, skip)))
    async with base.turn(engine, call):
        return await checks.ask_at_one_moment(call, engine, lambda: command)


async def _explained(
    parts: Parts,
    call: Call,
    reference: Reference,
    round_: checks.Round,
    report: Report,
    judge: Callable[..., Awaitable[Report]],
) -> Report:
    """Adds what may have caused a failure. It stands whether or not there is time for that."""
    if reference.run:
        try:
            async with base.limited(call.cutoff, "search earlier versions"):
                if earlier := await _earlier(parts, reference.run, reference.version, round_.weight_version):
                    report = await judge(earlier=earlier)
        except Refusal as refusal:
            report.notes.append(f"whether the engine holds an earlier version is not known: {refusal}")
        if any(status.unversioned_update for status in round_.statuses.values()):
            report.notes.append("the engine's latest update set no weight version")
    loaded = [status for status in round_.statuses.values() if _same_place(status.checkpoint, reference)]
    if reference.changed_since_loaded(loaded):
        report.notes.append("the checkpoint's files have changed since the engine loaded them")
    return report


def _same_place(loaded: str, reference: Reference) -> bool:
    return bool(loaded) and (loaded == reference.checkpoint or reference.label == f"checkpoint {loaded}")


async def published(parts: Parts, run: str, version: str) -> Reference | None:
    digest = await parts.store.manifest_digest(run, version)
    if digest and (
        stored := await parts.judge.published.get((run, version, digest), lambda _: parts.store.manifest(run, version))
    ):
        label = f"manifest of version {version}" + ("" if run == base.DEFAULT_NAME else f" in run {run}")
        return Reference(label, stored.document, stored.digest, run=run, version=version)
    return None


async def publish(parts: Parts, call: Call, request: pb.PublishManifestRequest) -> pb.PublishManifestResponse:
    run, version = run_name(request.key.run), limits.check_name("the weight version", request.key.weight_version)
    document = request.manifest
    tensors, size = await parts.judge.measure(document)
    entry = Entry("manifest", "", call.caller, f"run {run}, version {version}: {tensors:,} tensors, {size:,} bytes")
    manifest = StoredManifest(version, await digest_of(document), document)

    async def store() -> None:
        await parts.store.add_manifest(entry, run, manifest, replace=request.replace)
        await parts.runs.load(run)
        for engine in parts.registry.engines.values():
            for watcher in engine.watchers:
                watcher.on_manifest(run, version)

    await asyncio.shield(store())  # The write goes on when the caller has left, so the news must too.
    return pb.PublishManifestResponse(key=pb.ManifestKey(run=run, weight_version=version), tensors=tensors, bytes=size)


async def _reference(parts: Parts, call: Call, engine: Engine, request: pb.VerifyRequest) -> Reference:
    match request.WhichOneof("reference"):
        case "checkpoint":
            async with base.limited(call.deadline, "read the checkpoint"):
                return await parts.judge.read_checkpoint(request.checkpoint, call.progress)
        case "manifest":
            return await call.shared.get("manifest", lambda _: _sent(request.manifest))
        case "published":
            run = run_name(request.published.run)
            asked = limits.check_name("the weight version", request.published.weight_version, required=False)
            version = asked or await _reported_version(call, engine)
            if not asked and parts.runs.latest(run) and not parts.runs.has(run, version):
                # The ranks' news of an update may still be on its way.
                await engine.until(lambda: engine.weight_version != version, call.share(0.25, PUBLISH_SECONDS))
                version = await _reported_version(call, engine)
            if asked == LATEST and not parts.runs.has(run, LATEST):
                version = await call.shared.get(LATEST, lambda _: _latest(parts, run))
            if reference := await published(parts, run, version):
                return reference
            latest = (await parts.store.versions(run))[:_VERSIONS_IN_A_HINT]
            hint = f"its latest: {', '.join(latest)}" if latest else "it has none at all"
            raise Refusal(StatusCode.NOT_FOUND, f"run {run} has no manifest for version {version} ({hint})")
    raise invalid("say what to verify against: `checkpoint`, `manifest`, `published` or `received`")


async def _latest(parts: Parts, run: str) -> str:
    """Asked once for all engines of a call, so that they are held against one version."""
    return parts.runs.latest(run) or LATEST


async def _sent(document: bytes) -> Reference:
    digest = await digest_of(document)
    return Reference(f"manifest {digest[:12]}", document, digest)


async def _reported_version(call: Call, engine: Engine) -> str:
    await engine.until(lambda: engine.connected, base.reconnect_deadline(engine, call))
    await engine.until(lambda: engine.at_rest, call.share(0.5, base.SETTLE_SECONDS))
    statuses = {rank: slot.status for rank, slot in engine.connected.items()}
    if not statuses:
        raise _Unknowable("no rank is connected to say which version the engine holds")
    if engine.weight_version:
        return engine.weight_version
    if not engine.at_rest:
        raise _Unknowable(engine.apart(statuses) or "the engine is in the middle of a weight update")
    raise Refusal(StatusCode.FAILED_PRECONDITION, f"engine {engine.name} reports no weight version; name one")


async def _earlier(parts: Parts, run: str, version: str | None, reported: str) -> list[Reference]:
    versions = await parts.store.versions(run)
    before = versions[versions.index(version) + 1 :] if version in versions else []
    suspects = before[:EARLIER_VERSIONS] + [name for name in before[EARLIER_VERSIONS:] if name == reported]
    return [reference for name in suspects if (reference := await published(parts, run, name))]
