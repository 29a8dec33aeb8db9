"""Verifies a watched engine each time its weights have come to rest."""

import asyncio
import math
import time
from dataclasses import dataclass

from weighbridge.checker.names import is_adapter
from weighbridge.server.commands import checks, verify
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.incidents.coverage import Result
from weighbridge.server.judging.judge import RECEIVED, Reference
from weighbridge.server.watching.bursts import Bursts
from weighbridge.server.watching.feed import Feed
from weighbridge.server.workers.progress import ignore_progress
from weighbridge.v1.agent_pb2 import RankStatus, WatchEvent
from weighbridge.v1.checker_pb2 import RANK_STATE_READY, WATCH_TRIGGER_START, WATCH_TRIGGER_UPDATE
from weighbridge.v1.report_pb2 import SEVERITY_ERROR, VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_PASS, Report

_RETRY_SECONDS = 10.0
_LOOK_SECONDS = 1.0
_LABEL = "watch"
_NO_TRUTH = "nothing to verify against: "

_Weights = tuple[tuple[str, int], ...]
"""Tells one set of weights from the next: each rank's process, and its count of updates."""


@dataclass(frozen=True, slots=True)
class _Moment:
    weights: _Weights
    version: str
    baselines: int
    manifests: int


class _NoTruth(Exception):
    pass


class Updates:
    def __init__(
        self, parts: Parts, caller: str, engine: Engine, feed: Feed, run: str, bursts: Bursts, *, allow_unmapped: bool
    ) -> None:
        self._parts, self._caller, self._engine, self._feed = parts, caller, engine, feed
        self._run, self._bursts = run, bursts
        self._options = verify.Options(allow_unmapped=allow_unmapped, as_loaded=True)
        self._baselines = self._manifests = 0
        self._done: _Moment | None = None
        self._named: tuple[str, _Weights] | None = None
        """The engine's version, and the weights that it was first seen with."""
        self._moves: tuple[str | None, list[int]] = None, []
        """The engine's version, and each rank's count of rearrangements when it was first seen."""
        self._updated = False
        self._trigger = WATCH_TRIGGER_START
        self._latest: Result | None = None
        self._passed: tuple[list[int], str] | None = None
        """When the ranks loaded their checkpoint, and the digest of the manifest that they then matched."""

    @property
    def has_begun(self) -> bool:
        return self._done is not None

    @property
    def current(self) -> Result | None:
        """The verify of the weights that the engine holds now, once there is one."""
        moment = self._moment()
        return self._latest if moment and moment == self._done else None

    def on_baseline(self, event: WatchEvent) -> None:
        self._baselines += 1
        self._updated |= event.trigger == WATCH_TRIGGER_UPDATE

    def on_manifest(self, version: str) -> None:
        if version == self._engine.weight_version:
            self.recheck()

    def recheck(self) -> None:
        self._manifests += 1
        self._engine.notify()

    async def run(self) -> None:
        retry_at = math.inf
        while True:
            moment = self._moment()
            if moment is None or (moment == self._done and time.monotonic() < retry_at):
                # A rival's claim ends with no news of it.
                soon = time.monotonic() + _LOOK_SECONDS if self._engine.problem else math.inf
                await self._engine.changed(soon if moment is None else retry_at)
            elif outcome := await self._verify_unless_overtaken(moment):
                result, may_succeed_later = outcome
                retry_at = time.monotonic() + _RETRY_SECONDS if may_succeed_later else math.inf
                await self._post(moment, result)

    async def _post(self, moment: _Moment, result: Result) -> None:
        previous = self._latest if moment == self._done else None
        if not (previous and _says_the_same(previous.report, result.report)):
            same_weights = self._done is not None and self._done.weights == moment.weights
            if not same_weights or self._updated:
                self._trigger = WATCH_TRIGGER_UPDATE if self._updated else WATCH_TRIGGER_START
            self._updated = False
            await self._feed.post(self._trigger, result, unverified=self._bursts.passed_over())
        self._done, self._latest = moment, result
        self._engine.notify()

    def _moment(self) -> _Moment | None:
        """None unless every rank is at rest, at one update, and scrubs against a baseline taken there."""
        engine = self._engine
        slots = [slot for _, slot in sorted(engine.slots.items())]
        if not engine.complete or not all(slot.settled and slot.status.state == RANK_STATE_READY for slot in slots):
            return None
        if not engine.at_rest or engine.problem:
            return None
        weights = tuple((slot.hello.process_id, slot.status.update_count) for slot in slots)
        return _Moment(weights, engine.weight_version, self._baselines, self._manifests)

    async def _verify_unless_overtaken(self, moment: _Moment) -> tuple[Result, bool] | None:
        work = asyncio.create_task(self._verify(moment))
        work.add_done_callback(lambda _: self._engine.notify())
        try:
            await self._engine.until(lambda: work.done() or self._moment() != moment, math.inf)
            # The result describes weights that are gone, or a mix of two versions.
            return work.result() if work.done() and self._moment() == moment else None
        finally:
            work.cancel()

    async def _verify(self, moment: _Moment) -> tuple[Result, bool]:
        """Returns the result, and whether another try could do better."""
        parts, engine = self._parts, self._engine
        statuses = [slot.status for slot in engine.slots.values()]
        renamed = self._names_other_weights(moment, statuses)
        moves = [status.rearrangement_count for status in statuses]
        if self._moves[0] != moment.version:
            self._moves = moment.version, moves
        moved = moves != self._moves[1]
        try:
            reference = await self._reference(moment.version, statuses, renamed)
        except _NoTruth as reason:
            return await self._fall_back(_LABEL, str(reason))
        try:
            call = Call(self._caller, time.monotonic() + parts.default_timeout)
            report, _ = result = await verify.check(parts, call, engine, reference, self._options)
        except Refusal as refusal:
            return Result(checks.unchecked(engine, reference.label, str(refusal))), True
        if report.verdict == VERDICT_FAIL and (excuse := self._excuse(reference, statuses, renamed)):
            return await self._fall_back(reference.label, excuse)
        if report.verdict == VERDICT_FAIL and reference.run and moved and _is_about_adapters_only(report):
            excuse = (
                f"an adapter has come or gone since version {moment.version} was set, so its manifest may not apply"
            )
            return Result(checks.unchecked(engine, reference.label, excuse)), False
        if report.verdict == VERDICT_PASS and reference.checkpoint:
            self._passed = [status.checkpoint_loaded_unix_ns for status in statuses], reference.digest
        elif report.verdict == VERDICT_PASS and renamed:
            # The old version's manifest also passes an update that the loader dropped whole.
            arrived = await self._fall_back(reference.label, f"the weights are still those of version {moment.version}")
            if arrived[0].report.verdict == VERDICT_FAIL:
                return arrived
        if report.verdict == VERDICT_FAIL:
            self._named = None  # These weights were not the version's, so a second push of it is judged too.
        return result, _may_do_better(report)

    async def _fall_back(self, label: str, lack: str) -> tuple[Result, bool]:
        """With no other truth, what arrived is the reference, if the engine has a record of that."""
        parts, engine = self._parts, self._engine
        call = Call(self._caller, time.monotonic() + parts.default_timeout)
        try:
            report, _ = result = await verify.check_received(parts, call, engine, self._options)
        except Refusal as refusal:
            return Result(checks.unchecked(engine, label, f"{lack}; and what arrived cannot be used: {refusal}")), True
        if report.reference == RECEIVED:  # It has no digest, so the ranks gave no manifest.
            without = checks.unchecked(engine, label, lack)
            without.notes.extend(f"what arrived cannot be used: {reason}" for reason in report.inconclusive_reasons)
            return Result(without), False
        report.notes.append(lack.removeprefix(_NO_TRUTH))
        return result, _may_do_better(report)

    def _names_other_weights(self, moment: _Moment, statuses: list[RankStatus]) -> bool:
        """Whether an update has followed the one that set the engine's version."""
        processes = [process for process, _ in moment.weights]
        if not self._named or (self._named[0], [process for process, _ in self._named[1]]) != (
            moment.version,
            processes,
        ):
            self._named = (moment.version, moment.weights)
        return self._named[1] != moment.weights or any(status.unversioned_update for status in statuses)

    async def _reference(self, version: str, statuses: list[RankStatus], renamed: bool) -> Reference:
        checkpoints = {status.checkpoint for status in statuses}
        checkpoint = checkpoints.pop() if len(checkpoints) == 1 else ""
        manifest = await verify.published(self._parts, self._run, version) if version else None
        if manifest and not (renamed and checkpoint):
            return manifest
        if not version:
            lack = "the engine reports no weight version"
        elif manifest:
            lack = f"the latest update set no new weight version, so the manifest of version {version} does not apply"
        else:
            lack = f"run {self._run} has no manifest for version {version}"
        obstacle = "its weights did not come whole from one checkpoint"
        if checkpoint:
            try:
                return await self._parts.judge.read_checkpoint(checkpoint, ignore_progress)
            except Refusal as refusal:
                obstacle = f"its checkpoint cannot be used: {refusal}"
        if version and not renamed:
            await asyncio.sleep(verify.PUBLISH_SECONDS)  # A manifest that arrives overtakes this verify.
        raise _NoTruth(f"{_NO_TRUTH}{lack}, and {obstacle}")

    def _excuse(self, reference: Reference, statuses: list[RankStatus], renamed: bool) -> str:
        """Says why a difference from the reference is no alarm, if it is none."""
        if reference.checkpoint is None:
            excuse = f"the latest update set no new weight version, and the weights are no longer {reference.version}'s"
            return excuse if renamed else ""
        loaded_ns, digest = self._passed or ([], reference.digest)
        same_load = loaded_ns == [status.checkpoint_loaded_unix_ns for status in statuses]
        if reference.changed_since_loaded(statuses) or (same_load and digest != reference.digest):
            return "the checkpoint's files were written after the engine loaded them"
        return ""


def _is_about_adapters_only(report: Report) -> bool:
    """A slot that differs from the adapter's host copy is a fault under any reference."""
    errors = [finding for finding in report.findings if finding.severity == SEVERITY_ERROR]
    whole = report.finding_count == len(report.findings) or all(
        is_adapter(group.model) for group in report.groups if group.severity == SEVERITY_ERROR
    )
    return whole and all(is_adapter(error.model) and "host copy" not in error.detail for error in errors)


def _may_do_better(report: Report) -> bool:
    unanswered = not report.bytes_checked or any(rank.problem for rank in report.ranks)
    return report.verdict == VERDICT_INCONCLUSIVE and unanswered


def _says_the_same(previous: Report, report: Report) -> bool:
    return previous.verdict == report.verdict and previous.inconclusive_reasons == report.inconclusive_reasons
