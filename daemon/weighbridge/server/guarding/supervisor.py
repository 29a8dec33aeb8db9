"""Runs each engine's guard: keeps its watch going, fails it when it lags, and does what the guard says on a failure."""

import asyncio
import math
import time
from dataclasses import dataclass

from grpc import StatusCode

from weighbridge.checker.report import Cause, Finding, Report
from weighbridge.server.commands.base import DEFAULT_NAME, Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine, Slot
from weighbridge.server.fleet.standing import Weights
from weighbridge.server.guarding import quarantine
from weighbridge.server.guarding.guards import Guards
from weighbridge.server.guarding.quarantine import Holder, Quarantines
from weighbridge.server.guarding.repair import Repairs
from weighbridge.server.incidents.coverage import Check, Kind, Result
from weighbridge.server.incidents.incident import Incident
from weighbridge.server.incidents.runs import Lag
from weighbridge.server.judging.wire import to_message
from weighbridge.server.watching.watch import Watch
from weighbridge.server.wording import name_ranks
from weighbridge.v1 import fleet_pb2 as pb
from weighbridge.v1.checker_pb2 import WATCH_TRIGGER_UPDATE, WatchRequest

_RETRY_SECONDS = 5.0
_ROUNDING = 1e-9


@dataclass(slots=True)
class _Post:
    """One engine under one guard."""

    guard: pb.Guard
    watch: Watch
    began: float
    lag_told: tuple[str, str] | None = None
    """The engine's version, and the one that it was told to reach."""
    rechecked: int = 0
    """The latest incident that another caller's check opened."""


@dataclass(slots=True)
class _Attempt:
    """The last repair that the daemon began by itself for an incident."""

    incident: int
    retry_at: float = math.inf
    weights: Weights | None = None
    """Once it has found no source: only other weights are worth another try."""


class Supervisor:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.guards = Guards(parts.store)
        self.quarantines = Quarantines(parts)
        self.repairs = Repairs(parts, self.quarantines)
        self._posts: dict[str, _Post] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._stopped = False
        parts.registry.listeners.append(self._on_rank)
        parts.incidents.listeners.append(self._act)

    async def load(self) -> None:
        await self.guards.load()
        await self.quarantines.load()
        self.assign_all()

    def stop(self) -> None:
        """Quarantines stay as they are."""
        self._stopped = True
        self.assign_all()

    async def close(self) -> None:
        self.stop()
        await self.quarantines.close()

    def guard_of(self, engine: str) -> pb.Guard | None:
        return post.guard if (post := self._posts.get(engine)) else None

    def engines_of(self, guard: pb.Guard) -> list[Engine]:
        engines = self._parts.registry.engines
        return [engines[name] for name, post in sorted(self._posts.items()) if post.guard.id == guard.id]

    def lag_of(self, engine: Engine) -> tuple[str, Lag | None]:
        """The run that it follows, and how far it is behind. Many runs may share the default name over time."""
        guard = self.guard_of(engine.name)
        run = guard.run if guard else engine.standing.run
        return run, self._parts.runs.lag(engine, run, belongs=bool(guard) and run != DEFAULT_NAME)

    def room_of(self, guard: pb.Guard) -> tuple[int, int, int]:
        """Of its engines that are attached: how many are in quarantine, how many may be, and how many there are."""
        engines = [engine for engine in self.engines_of(guard) if engine.connected]
        held = sum(engine.name in self.quarantines for engine in engines)
        return held, math.floor(guard.max_quarantined * len(engines) + _ROUNDING), len(engines)

    def assign_all(self) -> None:
        for engine in self._parts.registry.engines.values():
            self._assign(engine)

    def keep_house(self) -> None:
        """Called each second."""
        engines = self._parts.registry.engines
        for name, post in list(self._posts.items()):
            if post.watch.feed.has_ended and time.monotonic() - post.began > _RETRY_SECONDS:
                self._posts.pop(name).watch.stop()
                self._assign(engines[name])
            else:
                self._look_at_lag(engines[name], post)
        rooms: dict[int, tuple[int, int, int]] = {}
        for name in self._parts.incidents.open.keys() & engines.keys():
            self._act(engines[name], rooms)

    def _on_rank(self, engine: Engine, slot: Slot | None) -> None:
        if slot is None:
            self._attempts.pop(engine.name, None)
        if slot is None or slot.hello.rank == min(engine.slots):  # That rank's labels are the engine's.
            self._assign(engine)

    def _assign(self, engine: Engine) -> None:
        guard = None if self._stopped or engine.forgotten else self.guards.of(engine)
        old = self._posts.get(engine.name)
        if old and old.guard is guard:
            return
        self._posts.pop(engine.name, None)
        if guard:  # Before the old watch stops, so that the ranks go on scrubbing.
            request = WatchRequest(run=guard.run, budget_ms=guard.budget_ms, allow_unmapped=guard.allow_unmapped)
            watch = Watch(self._parts, f"guard {guard.id}", engine, request, is_guard=True)
            watch.start()
            self._posts[engine.name] = _Post(guard, watch, time.monotonic())
        if old:
            old.watch.stop()

    def _look_at_lag(self, engine: Engine, post: _Post) -> None:
        guard, (run, lag) = post.guard, self.lag_of(engine)
        due = lag and lag.overdue(guard.max_lag_versions, guard.max_lag_seconds)
        if not (lag and due) or post.lag_told == (engine.weight_version, due):
            return
        post.lag_told = engine.weight_version, due
        finding = Finding("weight version", Cause.STALE, detail=lag.describe(engine.weight_version, run))
        report = to_message(Report([finding]))
        report.engine, report.weight_version = engine.name, engine.weight_version
        report.reference, report.groups[0].summary = f"the latest versions of run {run}", finding.detail
        report.time.GetCurrentTime()
        check = Check(Kind.LAG, time.time(), engine.weights, identity=due, run=run)
        self._parts.spawn(post.watch.feed.post(WATCH_TRIGGER_UPDATE, Result(report, check)))

    def _act(self, engine: Engine, rooms: dict[int, tuple[int, int, int]] | None = None) -> None:
        incident, post = self._parts.incidents.open.get(engine.name), self._posts.get(engine.name)
        if incident is None or self._stopped or engine.name in self.repairs.running:
            return
        if incident.state.repairing is not None and not incident.state.released:
            request = pb.RepairRequest.FromString(incident.state.repairing)
            self._repair(engine, incident, request, "daemon", by_guard=incident.is_guards)
        elif post and not incident.is_guards:
            if post.rechecked != incident.message.id:
                post.rechecked = incident.message.id
                post.watch.recheck()
        elif post and post.guard.on_fail > pb.ON_FAIL_ALERT and not incident.state.released and engine.connected:
            is_out = self._isolate(engine, incident, post.guard, {} if rooms is None else rooms)
            if is_out and post.guard.on_fail == pb.ON_FAIL_REPAIR and not engine.poisoned:
                self._repair(engine, incident, pb.RepairRequest(), f"guard {post.guard.id}", by_guard=True)

    def _isolate(
        self, engine: Engine, incident: Incident, guard: pb.Guard, rooms: dict[int, tuple[int, int, int]]
    ) -> bool:
        """Returns whether the engine is out of service."""
        if engine.name in self.quarantines:
            return True
        held, most, engines = rooms[guard.id] = rooms.get(guard.id) or self.room_of(guard)
        if ranks := quarantine.unwilling(engine):
            obstacle = f"it has not consented ({name_ranks(ranks)}): WEIGHBRIDGE_ALLOW_QUARANTINE=1"
        elif held >= most:
            obstacle = f"the guard may have {most} of its {engines} engines in quarantine"
        else:
            del rooms[guard.id]
            self.quarantines.begin(engine, Holder.GUARD, f"guard {guard.id}", incident.message.summary)
            return True
        if not any(event.kind == "not_quarantined" and event.detail == obstacle for event in incident.message.events):
            incident.add_event("not_quarantined", f"guard {guard.id}", obstacle)
            self._parts.incidents.save(incident)
        return False

    def _repair(
        self, engine: Engine, incident: Incident, request: pb.RepairRequest, caller: str, *, by_guard: bool
    ) -> None:
        last = self._attempts.get(engine.name)
        if last and last.incident == incident.message.id:
            has_news = last.weights is not None and last.weights != engine.weights
            if not (has_news or time.monotonic() >= last.retry_at):
                return
        if not (engine.complete and engine.at_rest):
            return
        attempt = self._attempts[engine.name] = _Attempt(incident.message.id)

        def ended(task: "asyncio.Task[pb.RepairResponse]") -> None:
            if task.cancelled():
                return
            error = task.exception()
            passing = isinstance(error, Refusal) and error.code in (
                StatusCode.UNAVAILABLE,
                StatusCode.RESOURCE_EXHAUSTED,
            )
            if passing or (error is None and task.result().outcome == pb.REPAIR_OUTCOME_FAILED):
                attempt.retry_at = time.monotonic() + _RETRY_SECONDS
            else:
                attempt.weights = engine.weights

        self.repairs.start(engine, request, caller, self.guard_of(engine.name), by_guard=by_guard).add_done_callback(
            ended
        )
