"""A watch's results on their way to the history and to a reader who may be slow."""

import asyncio
import time
from collections import deque

from msgspec import structs

from weighbridge.server.commands import checks
from weighbridge.server.commands.base import Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.incidents.coverage import Result
from weighbridge.v1.checker_pb2 import (
    WATCH_TRIGGER_SCRUB,
    WATCH_TRIGGER_START,
    WATCH_TRIGGER_UPDATE,
    WatchResponse,
    WatchTrigger,
)
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_PASS

MAX_UNREAD = 64
_STORED_PASS_SECONDS = 600.0
"""Of a run of passed scrubs, one is stored in this time."""


def _is_routine(response: WatchResponse) -> bool:
    return response.trigger == WATCH_TRIGGER_SCRUB and response.report.verdict == VERDICT_PASS


class Feed:
    def __init__(self, parts: Parts, caller: str, engine: Engine, *, is_guard: bool = False) -> None:
        """A guard's has no reader."""
        self.is_guard = is_guard
        self._parts, self._caller, self._engine = parts, caller, engine
        self._unread: deque[WatchResponse] = deque()
        self._dropped = 0
        self._news = asyncio.Event()
        self._end: Refusal | None = None
        self._routine_due = 0.0
        self._unverified = engine.tally.unverified_updates

    async def post(self, trigger: WatchTrigger.ValueType, result: Result, *, unverified: int = 0) -> None:
        engine, (report, check) = self._engine, result
        response = WatchResponse(trigger=trigger, report=report, unverified_updates=unverified)
        if unverified:
            response.report.notes.append(
                f"{unverified:,} updates before this one were replaced before they could be verified"
            )
            # Each watch of an engine sees them all.
            self._unverified += unverified
            engine.tally.unverified_updates = max(engine.tally.unverified_updates, self._unverified)
        if report.verdict == VERDICT_INCONCLUSIVE and trigger not in (WATCH_TRIGGER_START, WATCH_TRIGGER_UPDATE):
            engine.standing.doubt = report.inconclusive_reasons[0]
        check = check and structs.replace(check, by_guard=self.is_guard)
        await checks.observe(self._parts, "watch", self._caller, engine, Result(response.report, check))
        routine = _is_routine(response)
        if not routine or time.monotonic() >= self._routine_due:
            self._routine_due = time.monotonic() + _STORED_PASS_SECONDS if routine else 0.0
            try:
                await checks.store_report(self._parts, "watch", self._caller, engine, response.report)
            except Refusal as refusal:
                # An alarm matters more than its record.
                response.report.notes.append(refusal.message)
        if self.is_guard:
            return
        if routine and self._unread and _is_routine(self._unread[-1]):
            self._unread.pop()
        self._unread.append(response)
        if len(self._unread) > MAX_UNREAD:
            older = list(self._unread)[:-1]
            del self._unread[next((at for at, old in enumerate(older) if old.report.verdict != VERDICT_FAIL), 0)]
            self._dropped += 1
        self._news.set()

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def end(self, reason: Refusal) -> None:
        self._end = self._end or reason
        self._news.set()

    async def next(self) -> WatchResponse:
        while not self._unread:
            if self._end:
                raise self._end
            self._news.clear()
            await self._news.wait()
        response = self._unread.popleft()
        if self._dropped:
            response.report.notes.append(f"{self._dropped} results were not sent to this slow reader; see the history")
            self._dropped = 0
        return response
