"""Repair: find what is wrong, take the engine out of service, rewrite, verify, and release.

The intent is stored and every rank is in quarantine before anything is written, and only a pass ends that quarantine.
So a daemon that dies at any step leaves an engine that is untouched or out of service, and the next one goes on.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress

from grpc import StatusCode
from msgspec import structs

from weighbridge.client.text import count, format_bytes
from weighbridge.server import limits
from weighbridge.server.commands import base, checks, compare, verify
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.commands.reset import require_consent
from weighbridge.server.errors import Refusal, invalid
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.guarding.quarantine import Holder, Quarantines
from weighbridge.server.guarding.sources import Source, Sources, Wrong
from weighbridge.server.incidents.coverage import UNCHANGED, Kind, Result, errors_of, is_cut
from weighbridge.server.incidents.incident import Incident
from weighbridge.server.logs import log_event
from weighbridge.server.store import Entry
from weighbridge.server.wording import summarise
from weighbridge.v1 import fleet_pb2 as pb
from weighbridge.v1.agent_pb2 import Command, CommandResult, RepairCommand
from weighbridge.v1.checker_pb2 import CompareRequest
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_PASS, Report

MAX_REPAIRS = 3
"""For one incident, and in one hour."""
_HOUR = 3600.0
_NO_TRUTH = "there is nothing to hold it against; publish a manifest, or name a checkpoint"
_FLUSH_SECONDS = {"vllm": 1.5}
"""By kind of engine: how long a busy one may take to drop its prefix cache."""


class Repairs:
    def __init__(self, parts: Parts, quarantines: Quarantines) -> None:
        self._parts, self._quarantines = parts, quarantines
        self.running: dict[str, asyncio.Task[pb.RepairResponse]] = {}

    def start(
        self, engine: Engine, request: pb.RepairRequest, caller: str, guard: pb.Guard | None, *, by_guard: bool = False
    ) -> "asyncio.Task[pb.RepairResponse]":
        """The engine's guard says which run it follows, and whether tensors may be unmapped."""
        limits.check_name("the snapshot's name", request.snapshot, required=False)
        run = verify.run_name(request.run or (guard.run if guard else engine.standing.run))
        if request.snapshot and request.checkpoint:
            raise invalid("give a snapshot or a checkpoint to repair from, not both")
        if engine.name in self.running:
            raise Refusal(StatusCode.UNAVAILABLE, f"engine {engine.name} is being repaired; see its incident")
        options = verify.Options(allow_unmapped=bool(guard and guard.allow_unmapped), as_loaded=True)
        repair = _Repair(self._parts, self._quarantines, engine, request, caller, options, by_guard)
        task = self.running[engine.name] = self._parts.spawn(repair.run(run), quiet=True)
        task.add_done_callback(lambda _: self.running.pop(engine.name))
        return task


class _Repair:
    def __init__(
        self,
        parts: Parts,
        quarantines: Quarantines,
        engine: Engine,
        request: pb.RepairRequest,
        caller: str,
        options: verify.Options,
        by_guard: bool,
    ) -> None:
        self._parts, self._quarantines, self._engine, self._request = parts, quarantines, engine, request
        self._caller, self._options, self._by_guard = caller, options, by_guard
        # Its own deadline, since it goes on without its caller. A checkpoint may have to be read whole.
        self._call = Call(caller, time.monotonic() + max(parts.default_timeout, _HOUR))
        self._sources = Sources(parts, self._call, engine, request)
        self._response = pb.RepairResponse(engine=engine.name)
        self._mended: set[str] = set()
        self._has_written = False
        self._failed_verify: Report | None = None
        self._subject: Incident | None = None
        """The incident that it is about, open or not."""
        self._update_counts: dict[int, int] = {}

    @property
    def _incident(self) -> Incident | None:
        """The open one."""
        incident = self._parts.incidents.open.get(self._engine.name)
        self._subject = incident or self._subject
        return incident

    async def run(self, run: str) -> pb.RepairResponse:
        response, self._subject = self._response, self._incident
        try:
            await self._begin(run)
            response.outcome, response.detail = await self._mend()
        except Refusal as refusal:
            if not self._has_written:
                if refusal.code is not StatusCode.UNAVAILABLE:  # Otherwise it is tried again.
                    await self._finish("not_repaired", str(refusal))
                raise
            response.outcome, response.detail = pb.REPAIR_OUTCOME_FAILED, str(refusal)
        if response.outcome != pb.REPAIR_OUTCOME_NOT_NEEDED:
            self._engine.tally.repairs[response.outcome] += 1
            is_done = response.outcome == pb.REPAIR_OUTCOME_REPAIRED
            await self._finish("repaired" if is_done else "not_repaired", response.detail)
        await self._quarantines.end_if_mended(self._engine)
        response.quarantined = self._engine.name in self._quarantines
        response.incident_id = self._subject.message.id if self._subject else 0
        return response

    async def _begin(self, run: str) -> None:
        engine = self._engine
        async with base.turn(engine, self._call):
            slots = base.all_ranks(engine)
        require_consent(engine, slots)
        base.require_ready(engine, slots)
        if engine.poisoned:
            message = f"engine {engine.name} holds poison from a reset: reload and compare, or restore"
            raise Refusal(StatusCode.FAILED_PRECONDITION, message)
        self._update_counts = {rank: slot.status.update_count for rank, slot in slots.items()}
        faults = self._incident.state.faults if self._incident and not self._by_guard else ()
        named = next((fault.check.identity for fault in faults if fault.check.kind is Kind.CHECKPOINT), "")
        await self._sources.find_truth(run, named)
        await self._verify()

    async def _mend(self) -> tuple[pb.RepairOutcome.ValueType, str]:
        response, obstacles = self._response, dict[str, str]()
        if self._sources.truth is None and self._incident is None:
            await self._compare_with_kept_values()
        if self._incident is None:
            if response.report.verdict == VERDICT_PASS:
                return pb.REPAIR_OUTCOME_NOT_NEEDED, summarise(response.report)
            why = response.report.inconclusive_reasons[0] if response.report.inconclusive_reasons else _NO_TRUTH
            raise Refusal(StatusCode.FAILED_PRECONDITION, f"engine {self._engine.name} is not known to be wrong: {why}")
        tried: set[tuple[Source, tuple[str, ...]]] = set()
        async for source in self._sources.candidates():
            if not (wrong := self._wrong()) or (source, tuple(wrong.names)) in tried:
                continue
            tried.add((source, tuple(wrong.names)))
            if obstacle := await self._try(source, wrong):
                obstacles[source.label] = obstacle
            if self._incident is None:
                written = f"{count(response.tensors, 'tensor')}, {format_bytes(response.bytes)},"
                return pb.REPAIR_OUTCOME_REPAIRED, f"rewrote {written} from {response.source}"
        if self._has_written:
            return pb.REPAIR_OUTCOME_FAILED, f"it has not passed since: {summarise(response.report)}"
        return self._resend(obstacles)

    def _resend(self, obstacles: dict[str, str]) -> tuple[pb.RepairOutcome.ValueType, str]:
        response, wrong, incident = self._response, self._wrong(), self._incident
        if incident is None or not incident.state.faults:
            return pb.REPAIR_OUTCOME_NOT_NEEDED, "its incident has closed"
        if wrong is None:
            response.resend_all = True
            detail = f"it must take an update, to pass against {incident.state.faults[0].reference}"
        else:
            response.resend[:], response.resend_all = wrong.names, wrong.cut
            why = "; ".join(obstacles.values()) or "no snapshot kept values, and no checkpoint has this version"
            what = "a whole update" if wrong.cut else count(len(wrong.names), "tensor")
            detail = f"the trainer must send {what} again: {why}"
        incident.message.resend[:], incident.message.resend_all = response.resend, response.resend_all
        return pb.REPAIR_OUTCOME_RESEND, detail

    def _wrong(self) -> Wrong | None:
        """None if no rewriting of this version's tensors would close the incident."""
        engine, runs, report = self._engine, self._parts.runs, self._failed_verify
        faults = self._incident.state.faults if self._incident else []
        if any(runs.is_before(f.check.run, engine.weight_version, f.check.identity) for f in faults):
            return None
        if report:
            return Wrong(sorted({one.tensor for one in errors_of(report)}), is_cut(report))
        unseen = [fault for fault in faults if fault.check.kind in UNCHANGED]
        names = sorted({name for fault in unseen for _, name in fault.tensors})
        return Wrong(names, any(fault.cut for fault in unseen)) if unseen else None

    async def _try(self, source: Source, wrong: Wrong) -> str:
        """Returns why the source cannot serve, if it cannot."""
        try:
            command = await self._sources.command(source, wrong)
            command.dry_run = True
            planned = await self._ask(command)
        except Refusal as refusal:
            is_named = self._request.snapshot or self._request.checkpoint
            if refusal.code is StatusCode.UNAVAILABLE or (is_named and not self._has_written):
                raise
            return str(refusal).removeprefix(f"engine {self._engine.name}: ")
        if not any(result.repaired.tensors for result in planned.values()):
            return f"{source.label} has no other values for them"
        incident = await self._take_out_of_service(source)
        if incident is None:
            return ""
        command.dry_run, response = False, self._response
        incident.no_pass_before = math.inf
        try:
            for result in (await self._ask(command)).values():
                self._mended.update(result.repaired.tensors)
                response.tensors += len(result.repaired.tensors)
                response.bytes += result.repaired.bytes
            await asyncio.sleep(_FLUSH_SECONDS.get(self._engine.identity.kind, 0.0))
        finally:
            incident.no_pass_before = time.time()
        response.source = (
            source.label if response.source in ("", source.label) else f"{response.source} and {source.label}"
        )
        await self._verify()
        if source.snapshot and self._incident and not self._failed_verify:
            await self._compare(source.snapshot)
        return ""

    async def _take_out_of_service(self, source: Source) -> Incident | None:
        engine, incidents, incident = self._engine, self._parts.incidents, self._incident
        if incident is None:
            return None
        if not self._has_written:
            self._require_few(incident)
            incident.state.repairing = self._request.SerializeToString()
        incident.add_event("repairing", self._caller, f"from {source.label}")
        try:
            await incidents.save(incident)
        except Refusal as refusal:
            raise Refusal(refusal.code, f"the repair was not begun, since it could not be audited: {refusal}") from None
        await asyncio.shield(self._quarantines.begin(engine, Holder.REPAIR, self._caller, "it is being repaired"))
        if engine.name not in self._quarantines:
            raise Refusal(StatusCode.FAILED_PRECONDITION, f"engine {engine.name} was released, so it is not rewritten")
        if not self._has_written:
            self._has_written = True
            incident.state.repairs += 1
            engine.standing.repairs = [*engine.standing.repairs[1 - MAX_REPAIRS :], time.time()]
            incidents.save_standing(engine)
            await incidents.saved(incident)
        return incident

    def _require_few(self, incident: Incident) -> None:
        """A fault that comes back is the device's or the loader's, and rewriting only hides it."""
        recent = sum(time.time() - began < _HOUR for began in self._engine.standing.repairs)
        if max(incident.state.repairs, recent) >= MAX_REPAIRS and not self._request.force:
            how = "for this incident" if incident.state.repairs >= MAX_REPAIRS else "in the last hour"
            message = f"engine {self._engine.name} has been rewritten {MAX_REPAIRS} times {how}"
            raise Refusal(StatusCode.FAILED_PRECONDITION, f"{message}; replace it, or set force (--force)")

    async def _ask(self, repair: RepairCommand) -> dict[int, CommandResult]:
        engine = self._engine
        async with base.turn(engine, self._call):
            slots = base.all_ranks(engine)
            if self._update_counts != {rank: slot.status.update_count for rank, slot in slots.items()}:
                raise Refusal(
                    StatusCode.UNAVAILABLE, f"engine {engine.name} has taken an update since the repair began"
                )
            call = Call(self._caller, time.monotonic() + self._parts.default_timeout)
            # An update that slips in first would be overwritten with the version before it.
            asked = (
                base.ask(call, {rank: slot}, Command(repair=repair, if_update_count=self._update_counts[rank]))
                for rank, slot in slots.items()
            )
            answers = {rank: answer for own in await asyncio.gather(*asked) for rank, answer in own.items()}
        return base.require_success(engine, answers)

    async def _verify(self) -> None:
        weights = self._engine.weights
        if (result := await self._sources.verify(self._options)) is None:
            return
        counts = {rank: slot.status.update_count for rank, slot in self._engine.slots.items()}
        if counts != self._update_counts or self._engine.weights.version != weights.version:
            # The truth is that of the weights before, so a failure would be a false alarm.
            raise Refusal(
                StatusCode.UNAVAILABLE, f"engine {self._engine.name} has taken an update since the repair began"
            )
        self._failed_verify = result.report if result.report.verdict == VERDICT_FAIL else None
        await self._record("verify", result)

    async def _compare(self, snapshot: str) -> None:
        await self._record(
            "compare", await compare.check(self._parts, self._call, self._engine, CompareRequest(snapshot=snapshot))
        )

    async def _compare_with_kept_values(self) -> None:
        """With no reference at all, a snapshot of this very update is what shows a fault."""
        async for source in self._sources.candidates():
            if not source.snapshot:
                return
            try:
                await self._ask(RepairCommand(snapshot=source.snapshot, dry_run=True))
            except Refusal:
                if self._request.snapshot:
                    raise
            else:
                await self._compare(source.snapshot)
                return

    async def _record(self, kind: str, result: Result) -> None:
        report, check = result
        check = check and structs.replace(check, mended=frozenset(self._mended), by_guard=self._by_guard)
        with suppress(Refusal):  # A full disk loses the record, and not the verdict.
            await checks.record(self._parts, self._call, kind, self._engine, Result(report, check))
        self._response.report.CopyFrom(report)

    async def _finish(self, kind: str, detail: str) -> None:
        parts, name = self._parts, self._engine.name
        log_event("repair", logging.WARNING, engine=name, caller=self._caller, outcome=kind, detail=detail)
        if incident := self._subject:
            incident.state.repairing = None
            incident.add_event(kind, self._caller, detail)
            await parts.incidents.saved(incident)
        if self._has_written:
            with suppress(Refusal):
                await parts.store.add(Entry("repair", name, self._caller, f"{kind.replace('_', ' ')}: {detail}"))
