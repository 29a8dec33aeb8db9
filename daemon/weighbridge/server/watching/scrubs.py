"""Merges what a watched engine's ranks find when they hold their weights against their own baselines."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from weighbridge.server.commands import checks
from weighbridge.server.commands.base import Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine, Slot
from weighbridge.server.incidents.coverage import Check, Kind, Result
from weighbridge.server.watching.feed import Feed
from weighbridge.server.watching.updates import Updates
from weighbridge.v1.agent_pb2 import RankStatus, WatchEvent
from weighbridge.v1.checker_pb2 import WATCH_TRIGGER_SCRUB, WATCH_TRIGGER_WAKE, WatchTrigger
from weighbridge.v1.report_pb2 import SEVERITY_ERROR, VERDICT_FAIL, VERDICT_PASS, Report

_LABEL = "the weights as they were after the last update"
_PASS_SECONDS = 1.0
"""The least time between two passed scrubs that are sent."""
_MAX_UNJUDGED_PER_RANK = 4
_MAX_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class _News:
    slot: Slot
    trigger: WatchTrigger.ValueType
    document: bytes
    counts: tuple[int, int]
    """The rank's updates and writes."""
    began: float
    """When the rank's previous report or baseline came. It read nothing for this one before that."""
    came: float
    baseline_id: str

    @property
    def is_current(self) -> bool:
        return self.slot.connected and _counts(self.slot.status) == self.counts


def _counts(status: RankStatus) -> tuple[int, int]:
    return status.update_count, status.write_count


class Scrubs:
    def __init__(self, parts: Parts, engine: Engine, feed: Feed, updates: Updates) -> None:
        self._parts, self._engine, self._feed, self._updates = parts, engine, feed, updates
        self._unjudged: dict[int, list[_News]] = {}
        self._passed: dict[WatchTrigger.ValueType, dict[int, _News]] = {WATCH_TRIGGER_WAKE: {}, WATCH_TRIGGER_SCRUB: {}}
        self._told: dict[int, tuple[_News, set[object]]] = {}
        """For each rank that is not passing: what has been said of it, so that each pass does not say it again."""
        self._pass_due = 0.0
        self._heard: dict[int, float] = {}
        self._news = asyncio.Event()

    def on_baseline(self, slot: Slot) -> None:
        self._heard[slot.hello.rank] = time.time()

    def on_report(self, slot: Slot, event: WatchEvent) -> None:
        rank, now = slot.hello.rank, time.time()
        began, self._heard[rank] = self._heard.get(rank, 0.0), now
        waiting = self._unjudged.setdefault(rank, [])
        counts = _counts(event.status)
        waiting.append(_News(slot, event.trigger, event.report, counts, began, now, self._engine.baseline_id))
        # A fault that lasts is found again by the next pass, but a wake's report does not come again.
        if len(waiting) > _MAX_UNJUDGED_PER_RANK:
            del waiting[next((at for at, news in enumerate(waiting) if news.trigger == WATCH_TRIGGER_SCRUB), 0)]
        self._news.set()

    async def run(self) -> None:
        while True:
            self._news.clear()
            while self._unjudged:
                rank = next(iter(self._unjudged))
                for news in self._unjudged.pop(rank):
                    await self._judge(rank, news)
                await asyncio.sleep(0)
            for trigger in self._passed:
                await self._post_if_all_passed(trigger)
            waiting = any(len(passed) == self._engine.world_size for passed in self._passed.values())
            with suppress(TimeoutError):
                async with asyncio.timeout(_PASS_SECONDS if waiting else None):
                    await self._news.wait()

    async def _judge(self, rank: int, news: _News) -> None:
        """What is not a pass goes out at once, without waiting for the other ranks."""
        report = await self._merge({rank: news})
        if report.verdict == VERDICT_PASS:
            self._told.pop(rank, None)
            self._passed[news.trigger][rank] = news
            return
        for passed in self._passed.values():
            passed.pop(rank, None)
        facts: set[object] = {*report.inconclusive_reasons, *(outcome.problem for outcome in report.ranks)}
        facts |= {(f.model, f.tensor, f.cause) for f in report.findings if f.severity == SEVERITY_ERROR}
        earlier, told = self._told.get(rank, (news, set()))
        if not earlier.is_current or news.trigger == WATCH_TRIGGER_WAKE or len(told) > _MAX_REMEMBERED:
            told = set()
        self._told[rank] = (news, told | facts)
        # Another caller's check may have closed the incident, though the fault is still there.
        unknown = (
            report.verdict == VERDICT_FAIL and news.is_current and self._engine.name not in self._parts.incidents.open
        )
        if not told or facts - told or unknown:
            check = Check(Kind.SCRUB, news.came, self._engine.weights if news.is_current else None, news.baseline_id)
            await self._feed.post(news.trigger, Result(self._about_one_rank(report), check))

    def _about_one_rank(self, report: Report) -> Report:
        engine = self._engine
        round_ = checks.Round(engine.world_size, absent=engine.absent())
        reported = {outcome.rank for outcome in report.ranks}
        others = {rank: "not waited for" for rank in engine.connected if rank not in reported}
        own_reasons = list(report.inconclusive_reasons)
        checks.conclude(report, engine, _LABEL, round_, others)
        if own_reasons or report.verdict == VERDICT_FAIL:
            report.inconclusive_reasons[:] = own_reasons
        return report

    async def _post_if_all_passed(self, trigger: WatchTrigger.ValueType) -> None:
        engine, passed = self._engine, self._passed[trigger]
        if len(passed) < engine.world_size or (trigger == WATCH_TRIGGER_SCRUB and time.monotonic() < self._pass_due):
            return
        for rank in [rank for rank, news in passed.items() if not news.is_current]:
            del passed[rank]
        verified = self._updates.current
        if len(passed) < engine.world_size or verified is None:
            return
        self._passed[trigger] = {}
        self._pass_due = time.monotonic() + _PASS_SECONDS
        # Weights that were wrong after the update, and have not changed since, are wrong still.
        if verified.report.verdict == VERDICT_FAIL:
            if trigger == WATCH_TRIGGER_WAKE:
                await self._feed.post(trigger, verified)
            return
        vouches = verified.report.verdict == VERDICT_PASS
        baselines = {news.baseline_id for news in passed.values()}
        began, baseline = min(news.began for news in passed.values()), "" if len(baselines) > 1 else baselines.pop()
        check = Check(Kind.SCRUB, began, engine.weights, baseline, vouched=vouches)
        report = checks.conclude(await self._merge(passed), engine, _LABEL, checks.Round(engine.world_size))
        if not vouches:
            report.notes.append("this shows only that the weights have not changed: they were not verified")
        await self._feed.post(trigger, Result(report, check))

    async def _merge(self, news: dict[int, _News]) -> Report:
        try:
            return await self._parts.judge.merge({rank: each.document for rank, each in news.items()})
        except Refusal as refusal:
            return Report(inconclusive_reasons=[refusal.message])
