"""One watch of one engine, for a caller or for a guard.

Its loops look at the engine's present state, and not at a queue of events, so a burst of updates costs one verify
and a reconnect loses nothing: `Updates` verifies, `Bursts` does so while updates never pause, `Scrubs` merges the
ranks' own reports, `_probe_ranks` finds threads that hang behind a live stream, and `_watch_ranks` tells of ranks that
are lost or stay apart.
"""

import asyncio
import time
from typing import Any, Self

from grpc import StatusCode

from weighbridge.server import limits
from weighbridge.server.commands import base, checks
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.commands.verify import run_name
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import SILENCE_SECONDS, Engine, Slot
from weighbridge.server.incidents.coverage import Result
from weighbridge.server.logs import log_crash
from weighbridge.server.watching.bursts import Bursts
from weighbridge.server.watching.feed import Feed
from weighbridge.server.watching.scrubs import Scrubs
from weighbridge.server.watching.updates import Updates
from weighbridge.server.wording import in_one_line
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.agent_pb2 import Command, RankStatus, WatchEvent

_LOOK_SECONDS = 1.0
_LOST_SECONDS = 1.0
_APART_SECONDS = 10.0
_STUCK_SECONDS = 60.0
_LABEL = "watch"


class Watch:
    def __init__(
        self, parts: Parts, caller: str, engine: Engine, request: pb.WatchRequest, *, is_guard: bool = False
    ) -> None:
        self.budget_ms, self.is_guard = limits.check_amount("`budget_ms`", request.budget_ms), is_guard
        if not is_guard:
            watches = 1 + sum(not watcher.is_guard for watcher in engine.watchers)
            limits.check_count(f"watches of engine {engine.name}", watches, limits.MAX_WATCHES_PER_ENGINE)
        self.feed = Feed(parts, caller, engine, is_guard=is_guard)
        self._engine = engine
        self._run = run_name(request.run)
        self._bursts = Bursts(parts, caller, engine, self.feed, self._run, request.allow_unmapped)
        self._updates = Updates(
            parts, caller, engine, self.feed, self._run, self._bursts, allow_unmapped=request.allow_unmapped
        )
        self._scrubs = Scrubs(parts, engine, self.feed, self._updates)
        self._tasks: list[asyncio.Task[None]] = []
        self._caller = caller
        self._stuck_seconds = min(_STUCK_SECONDS, parts.default_timeout)
        self._active: set[Slot] = set()
        self._hung: set[Slot] = set()

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._engine.watchers.append(self)
        self._engine.send_watch_settings()
        self._tasks = [
            asyncio.create_task(loop())
            for loop in (self._updates.run, self._bursts.run, self._scrubs.run, self._probe_ranks, self._watch_ranks)
        ]
        for task in self._tasks:
            task.add_done_callback(self._on_loop_ended)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._engine.watchers.remove(self)
        self._engine.send_watch_settings()

    def recheck(self) -> None:
        self._updates.recheck()

    def on_status(self, slot: Slot, before: RankStatus) -> None:
        if slot.hello.rank == 0:
            self._bursts.on_status(before, slot.status)

    def on_event(self, slot: Slot, event: WatchEvent) -> None:
        self._active.add(slot)
        self._hung.discard(slot)
        if event.trigger in (pb.WATCH_TRIGGER_SCRUB, pb.WATCH_TRIGGER_WAKE):
            self._scrubs.on_report(slot, event)
        else:
            self._updates.on_baseline(event)
            self._scrubs.on_baseline(slot)
            if slot.hello.rank == 0 and event.trigger == pb.WATCH_TRIGGER_UPDATE:
                self._bursts.on_baseline(event.status)

    def on_manifest(self, run: str, version: str) -> None:
        if run == self._run:
            self._updates.on_manifest(version)

    def end(self, reason: Refusal) -> None:
        self.feed.end(reason)

    def _on_loop_ended(self, task: "asyncio.Task[Any]") -> None:
        """A watch that no longer checks must not look like a quiet one."""
        log_crash(task)
        self.end(Refusal(StatusCode.INTERNAL, "the watch failed; the daemon's log says why"))

    async def _probe_ranks(self) -> None:
        """A pass over a busy engine can take any time, so a rank that has sent nothing for a while is asked."""
        while True:
            self._active.clear()
            await asyncio.sleep(self._stuck_seconds / 2)
            if self._engine.queue_depth:
                continue  # A command may have the threads, and it reports the ranks that do not answer.
            slots = self._engine.connected
            quiet = {
                rank: slot
                for rank, slot in slots.items()
                if slot not in self._active and slot.status.state == pb.RANK_STATE_READY
            }
            call = Call(self._caller, time.monotonic() + self._stuck_seconds / 2)
            answers = await base.ask(call, quiet, Command(describe=pb.DescribeEngineRequest()))
            unanswered = {a.slot for a in answers.values() if a.result is None or a.code in base.NEVER_STARTED}
            self._hung = unanswered - self._active

    async def _watch_ranks(self) -> None:
        seen, told, since = "", "", 0.0
        while True:
            trigger, trouble, patience = self._trouble()
            if trouble != seen:
                seen, since = trouble, time.monotonic()
            if not trouble:
                told = ""
            elif trouble != told and time.monotonic() - since >= patience:
                told = trouble
                report = checks.unchecked(self._engine, _LABEL, trouble)
                report.inconclusive_reasons[:] = [trouble]
                await self.feed.post(trigger, Result(report))
            # Only silence comes with no news.
            await self._engine.changed(time.monotonic() + (_LOOK_SECONDS if trouble != told else SILENCE_SECONDS / 2))

    def _trouble(self) -> tuple[pb.WatchTrigger.ValueType, str, float]:
        """What keeps the engine from being checked, and for how long that is normal."""
        engine = self._engine
        slots = engine.connected
        if lost := engine.absent() | {rank: "silent" for rank, slot in slots.items() if not slot.alive}:
            return pb.WATCH_TRIGGER_RANK_LOST, in_one_line(lost), _LOST_SECONDS
        if problem := engine.problem:
            return pb.WATCH_TRIGGER_RANK_LOST, problem, _LOST_SECONDS
        states = {rank: slot.status.state for rank, slot in slots.items()}
        if obstacles := {rank: base.OBSTACLES[state] for rank, state in states.items() if state in base.OBSTACLES}:
            if not self._updates.has_begun:
                return pb.WATCH_TRIGGER_START, in_one_line(obstacles), _LOST_SECONDS
            if set(states.values()) == {pb.RANK_STATE_ASLEEP}:
                return pb.WATCH_TRIGGER_UNSPECIFIED, "", 0.0
            return pb.WATCH_TRIGGER_UPDATE, in_one_line(obstacles), self._stuck_seconds
        if apart := engine.apart({rank: slot.status for rank, slot in slots.items()}):
            return pb.WATCH_TRIGGER_UPDATE, apart, _APART_SECONDS
        hung = {rank: "reaches no safe point" for rank, slot in slots.items() if slot in self._hung}
        if hung or engine.poisoned:
            return pb.WATCH_TRIGGER_RANK_LOST, in_one_line(hung), 0.0
        unsettled = {rank: "has taken no baseline to scrub against" for rank, slot in slots.items() if not slot.settled}
        return pb.WATCH_TRIGGER_RANK_LOST, in_one_line(unsettled), self._stuck_seconds
