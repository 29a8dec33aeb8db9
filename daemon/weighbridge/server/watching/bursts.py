"""Updates that come faster than verifies: some are verified as they pass, and the rest are counted."""

import asyncio
import math
import time

from weighbridge.server.commands import checks, verify
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.incidents.coverage import Result
from weighbridge.server.watching.feed import Feed
from weighbridge.v1.agent_pb2 import RankStatus
from weighbridge.v1.checker_pb2 import RANK_STATE_UPDATING, WATCH_TRIGGER_UPDATE
from weighbridge.v1.report_pb2 import VERDICT_INCONCLUSIVE

_PAUSE_SECONDS = 0.2
_SILENT_SECONDS = 10.0
"""A burst in which nothing could be verified is told of after this long."""
_REMEMBERED_VERSIONS = 1024


class Bursts:
    """Follows rank 0. An update may come in parts, so one is counted when it sets a version, is whole, or settles."""

    def __init__(self, parts: Parts, caller: str, engine: Engine, feed: Feed, run: str, allow_unmapped: bool) -> None:
        self._parts, self._caller, self._engine, self._feed = parts, caller, engine, feed
        self._run, self._allow_unmapped = run, allow_unmapped
        self._seen = self._told = 0
        self._numbers: dict[str, int] = {}
        """Which update set each version."""
        self._counted_at: int | None = None
        """The rank's `update_count` after the latest update that was counted."""
        self._in_one_part = 0
        """How many updates in a row have come in one part, each with a version."""

    def on_status(self, before: RankStatus, now: RankStatus) -> None:
        under_way = now.state == RANK_STATE_UPDATING
        count = now.update_count + under_way
        last = before.update_count if self._counted_at is None else self._counted_at
        if now.weight_version != before.weight_version:
            # Some engines hear of the version just after the weights, which may have been counted already.
            names_the_last = before.unversioned_update and count == last
            self._seen += not names_the_last
            with_weights = under_way or before.unversioned_update or now.update_count != before.update_count
            self._in_one_part = self._in_one_part + 1 if with_weights and count - last <= 1 else 0
            self._counted_at, self._numbers[now.weight_version] = count, self._seen
            if len(self._numbers) > _REMEMBERED_VERSIONS:
                del self._numbers[next(iter(self._numbers))]
        elif now.checkpoint and now.update_count != before.update_count:
            self.on_baseline(now)
        elif self._counted_at is None:
            self._counted_at = last

    def on_baseline(self, status: RankStatus) -> None:
        if status.unversioned_update and status.update_count != self._counted_at:
            self._seen, self._counted_at = self._seen + 1, status.update_count

    def passed_over(self, number: int | None = None) -> int:
        """A result is going out for this update, or the latest. Returns how many before it have had none."""
        number = self._seen if number is None else number
        missed, self._told = max(0, number - self._told - 1), max(self._told, number)
        return missed

    async def run(self) -> None:
        while True:
            await self._engine.until(self._is_behind, math.inf)
            give_up = time.monotonic() + _SILENT_SECONDS
            while self._is_behind():
                # Between the parts of an update the weights are no version's, so it takes a pause to verify those.
                if self._in_one_part > 1 and (result := await self._verify()):
                    number = self._numbers.get(result.report.weight_version, 0)
                    await self._feed.post(WATCH_TRIGGER_UPDATE, result, unverified=self.passed_over(number))
                    break
                if time.monotonic() >= give_up and self._is_behind():
                    report = checks.unchecked(self._engine, "watch", "updates come faster than they can be verified")
                    missed, self._told = self._seen - 1 - self._told, self._seen - 1
                    await self._feed.post(WATCH_TRIGGER_UPDATE, Result(report), unverified=missed)
                    break
                await asyncio.sleep(_PAUSE_SECONDS)

    def _is_behind(self) -> bool:
        return self._seen - self._told > 1

    async def _verify(self) -> Result | None:
        """Whichever version the ranks hold when they are asked."""
        parts = self._parts
        call = Call(self._caller, time.monotonic() + parts.default_timeout)
        try:
            if (reference := await verify.published(parts, self._run, parts.runs.latest(self._run))) is None:
                return None
            options = verify.Options(allow_unmapped=self._allow_unmapped, as_loaded=True, follows=True, only_named=True)
            result = await verify.check(parts, call, self._engine, reference, options)
        except Refusal:
            return None
        report, check = result
        is_judged = check is not None and check.identity == report.weight_version
        return result if is_judged and report.verdict != VERDICT_INCONCLUSIVE else None
