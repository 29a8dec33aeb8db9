"""Every check's result comes here. A failure opens an incident, and a pass that covers its faults closes it."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from weighbridge.server.fleet.engine import Engine
from weighbridge.server.fleet.registry import Registry
from weighbridge.server.fleet.standing import Standing
from weighbridge.server.incidents.coverage import Check, Fault, Kind, Result, has_unmapped
from weighbridge.server.incidents.incident import Incident, State
from weighbridge.server.incidents.passes import Pass, Passes
from weighbridge.server.incidents.requests import Served
from weighbridge.server.incidents.runs import Runs
from weighbridge.server.incidents.webhook import Webhook, notice_of
from weighbridge.server.logs import log_crash, log_event, log_failed_write
from weighbridge.server.store import Store
from weighbridge.server.store.fleet import IncidentRow
from weighbridge.server.wording import summarise
from weighbridge.v1 import fleet_pb2 as pb
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_PASS, Report

_COLLECT_SECONDS = 15.0
"""Between looks at the requests of an engine that is wrong. One that dies takes at most this many with it."""


class Incidents:
    def __init__(self, store: Store, registry: Registry, runs: Runs, webhook: Webhook | None) -> None:
        self.open: dict[str, Incident] = {}
        """By engine."""
        self.listeners: list[Callable[[Engine], None]] = []
        """Called once a failure or a closing is on the disk."""
        self._store, self._registry, self._runs, self.webhook = store, registry, runs, webhook
        self._last_id = 0
        self._passes: weakref.WeakKeyDictionary[Engine, Passes] = weakref.WeakKeyDictionary()
        self._unsaved: set[Incident] = set()
        self._tasks: set[asyncio.Future[None]] = set()

    @property
    def in_memory(self) -> set[Incident]:
        """Those that are open, and those that the store could not take."""
        return {*self.open.values(), *self._unsaved}

    async def load(self) -> None:
        tables = self._store.fleet
        self._last_id = await tables.last_incident_id()
        self.open = {row.incident.engine: Incident.of_row(row) for row in await tables.open_incidents()}
        standings = await tables.standings()
        for engine in self._registry.engines.values():
            if engine.name in standings:
                engine.standing = msgspec.json.decode(standings[engine.name], type=Standing)
            elif engine.name not in self.open:
                await self._take_over(engine)
        if self.webhook:
            self._start(self.webhook.run())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def observe(self, engine: Engine, caller: str, result: Result) -> None:
        """Returns once what follows from the result is on the disk, if the disk can take it."""
        report, check = result
        if check and report.reference_bytes and not check.skip:
            engine.standing.coverage = report.reference_bytes_covered / report.reference_bytes
            engine.standing.run = check.run or engine.standing.run
        if report.verdict == VERDICT_FAIL:
            assert check is not None
            await self._failed(engine, caller, report, check)
        elif report.verdict == VERDICT_PASS:
            assert check is not None
            await self._passed(engine, caller, report, check)
        elif report.inconclusive_reasons:
            engine.standing.unproved = report.inconclusive_reasons[0]

    def recorded(self, engine: Engine, report: Report) -> None:
        """The report is in the history."""
        self.save_standing(engine)
        closed_at_once = [one for one in self._passes_of(engine).incidents if one.message.first_bad == report.time]
        for incident in (self.open.get(engine.name), *closed_at_once):
            if incident and report.verdict == VERDICT_FAIL and not incident.message.record_id:
                incident.message.record_id = report.record_id
                self.save(incident)

    def save_standing(self, engine: Engine) -> None:
        write = self._store.fleet.save_standing(engine.name, msgspec.json.encode(engine.standing))
        write.add_done_callback(log_failed_write)

    async def end(self, incident: Incident, kind: str, caller: str, detail: str) -> None:
        message = incident.message
        message.open = False
        message.closed.GetCurrentTime()
        incident.add_event(kind, caller, detail)
        del self.open[message.engine]
        log_event(f"incident {kind}", incident=message.id, engine=message.engine, caller=caller, detail=detail)
        await self.saved(incident)
        if engine := self._registry.engines.get(message.engine):
            self.save_standing(engine)
            self._tell(engine)

    async def collect(self, incident: Incident) -> None:
        """Brings its requests up to date."""
        incident.collected_at = time.monotonic()
        if engine := self._registry.engines.get(incident.message.engine):
            served, ids = incident.state.served, incident.request_ids
            missing = await served.collect(engine, ids)
            if incident.message.open and (served.count(ids), missing) != (
                incident.message.request_count,
                incident.message.requests_missing,
            ):
                incident.message.request_count, incident.message.requests_missing = served.count(ids), missing
                self.save(incident, with_ids=True)

    def keep_house(self) -> None:
        for incident in list(self._unsaved):
            self.save(incident, with_ids=True)
        for name, incident in self.open.items():
            if name in self._registry.engines and time.monotonic() - incident.collected_at > _COLLECT_SECONDS:
                self._collect_soon(incident)

    def save(self, incident: Incident, *, with_ids: bool = False) -> "asyncio.Future[None]":
        """If the write fails, the incident goes on in memory, and is written when the disk allows."""
        events, incident.unsaved_events = incident.unsaved_events, []
        notices = [notice_of(incident.message, event) for event in events] if self.webhook else []
        ids = list(incident.request_ids) if with_ids else None
        row = IncidentRow(incident.message, msgspec.json.encode(incident.state), ids)
        self._unsaved.discard(incident)

        def written(write: "asyncio.Future[None]") -> None:
            if write.exception():
                incident.unsaved_events[:0] = events
                self._unsaved.add(incident)
            elif self.webhook and notices:
                self.webhook.wake()

        write = self._store.fleet.save_incident(row, notices)
        write.add_done_callback(written)
        return write

    async def saved(self, incident: Incident) -> None:
        await asyncio.wait([self.save(incident)])

    async def _failed(self, engine: Engine, caller: str, report: Report, check: Check) -> None:
        fault = Fault.of(report, check)
        if later := self._passes_of(engine).covering(fault, self._runs):
            await self._failed_before(later, engine, caller, report, check)
            return
        is_first = engine.name not in self.open
        incident = self.open.get(engine.name) or self._begin(engine, engine.standing, report, check)
        if incident.add_fault(fault, self._runs) | incident.add_findings(report):
            incident.add_event("opened" if is_first else "failed", caller, summarise(report))
        try:
            await self.saved(incident)
        finally:
            if is_first:
                self._collect_soon(incident)
            self._tell(engine)

    async def _failed_before(self, later: Pass, engine: Engine, caller: str, report: Report, check: Check) -> None:
        """Leaves what the two would have left in their own order. With no fault in the incident, no guard acts."""
        incident = later.incident or self.open.get(engine.name)
        if is_first := incident is None:
            is_known = max(later.before.good_at, later.before.unchanged_at) <= check.began
            incident = self._begin(engine, later.before if is_known else Standing(), report, check)
            incident.add_event("opened", caller, summarise(report))
        assert incident is not None
        later.incident = incident
        incident.add_findings(report)
        report.notes.append(
            f"the weights were rewritten after this check, and passed; see incident {incident.message.id}"
        )
        if is_first:
            await asyncio.shield(self._start(self._close_at_once(incident, caller, later.report)))
        else:
            await self.saved(incident)

    async def _close_at_once(self, incident: Incident, caller: str, passed: Report) -> None:
        await self.collect(incident)
        if incident.message.open and not incident.state.faults:
            await self.end(incident, "closed", caller, summarise(passed))

    def _passes_of(self, engine: Engine) -> Passes:
        return self._passes.setdefault(engine, Passes())

    def _begin(self, engine: Engine, standing: Standing, report: Report, check: Check) -> Incident:
        since = max(standing.good_at, standing.unchanged_at if check.kind is Kind.SCRUB else 0.0)
        self._last_id += 1
        message = pb.Incident(
            id=self._last_id, engine=engine.name, open=True, summary=summarise(report), first_bad=report.time
        )
        if since:
            message.last_good.FromNanoseconds(int(since * 1e9))
            is_proved = standing.proved is not None and since == standing.good_at
            message.last_good_version = (
                standing.proved.version if standing.proved and is_proved else report.weight_version
            )
        message.requests_missing = "the ranks have not been asked yet"
        processes = {rank: slot.hello.process_id for rank, slot in engine.slots.items()}
        engine.tally.incidents += 1
        incident = self.open[engine.name] = Incident(message, State(Served(since, processes)))
        log_event("incident opened", logging.WARNING, incident=message.id, engine=engine.name)
        return incident

    async def _passed(self, engine: Engine, caller: str, report: Report, check: Check) -> None:
        incident = self.open.get(engine.name)
        if incident and check.began < incident.no_pass_before:
            return
        self._passes_of(engine).add(report, check, engine.standing, incident)
        if incident:
            state = incident.state
            state.faults = [fault for fault in state.faults if not fault.is_covered_by(report, check, self._runs)]
            if not state.faults:
                await asyncio.shield(self._collect_soon(incident))
            if state.faults:
                return
        self._credit(engine, report, check)
        if incident and incident.message.open:
            await asyncio.shield(self.end(incident, "closed", caller, summarise(report)))

    @staticmethod
    def _credit(engine: Engine, report: Report, check: Check) -> None:
        standing = engine.standing
        if check.kind is Kind.SCRUB:
            standing.unchanged_at, standing.doubt = max(standing.unchanged_at, check.began), ""
        if check.proves or check.kind is Kind.SNAPSHOT:
            standing.passed_at = report.time.ToNanoseconds() / 1e9
        if not check.proves:
            return
        if check.skip or (has_unmapped(report) and not check.by_guard):
            standing.unproved = "the latest verify left tensors out"
        elif check.began >= standing.good_at or check.weights == engine.weights:
            standing.proved, standing.good_at = check.weights, max(standing.good_at, check.began)
            standing.proved_at, standing.doubt, standing.unproved = report.time.ToNanoseconds() / 1e9, "", ""
            if check.kind is not Kind.SCRUB:
                standing.reference = report.reference

    async def _take_over(self, engine: Engine) -> None:
        """A store of version 1 has no incidents: an engine was failing from a failed check until any passed."""
        failure_id, passed_at = await self._store.latest_checks(engine.name)
        engine.standing.good_at = engine.standing.passed_at = passed_at or 0.0
        if failure_id and (record := await self._store.record(failure_id)):
            # Its reference is known only by name, so it is taken for the kind that most checks cover.
            kind = Kind.SNAPSHOT if record.kind == "compare" else Kind.SCRUB
            name = record.report.reference.removeprefix("snapshot ")
            stored = (await self._store.snapshots(engine.name)).get(name)
            check = Check(kind, record.time.ToNanoseconds() / 1e9, engine.weights, stored.id if stored else "")
            await self._failed(engine, record.caller, record.report, check)
            self.recorded(engine, record.report)
        else:
            self.save_standing(engine)

    def _collect_soon(self, incident: Incident) -> "asyncio.Future[None]":
        incident.collected_at = time.monotonic()
        return self._start(self.collect(incident))

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(log_crash)
        return task

    def _tell(self, engine: Engine) -> None:
        engine.notify()
        for listener in self.listeners:
            listener(engine)
