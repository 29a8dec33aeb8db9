"""One instance of an engine: its attention-DP ranks step in lockstep, and its microbatches follow each other."""

from __future__ import annotations

import math
from collections import deque

from tensor_cast.simulation.req import Req
from tensor_cast.simulation.run import pack_step
from tensor_cast.simulation.running_batch import RunningBatch
from tensor_cast.simulation.schedulers.base import NO_CHUNKS, Chunk, Scheduler
from tensor_cast.simulation.timing import StepTable, Timing


class _Lane:
    """One rank's batch, and its part of the step."""

    def __init__(self, rank: Scheduler, batch: RunningBatch) -> None:
        self.rank, self.batch = rank, batch
        self.chunks = NO_CHUNKS
        self.decodes = False


class _Microbatch:
    """One batch on each rank, and the step that they are in."""

    def __init__(self, lanes: list[_Lane]) -> None:
        self.lanes = lanes
        self.seconds = self.slope = self.end = 0.0
        self.shape = (0, 0, 0.0, 0, 0.0, 0.0)  # of the busiest rank's batch, for the log


class Server:
    """`start` plans a stretch of steps, `arrive` may cut it short, and `finish` ends it at `self.end`."""

    def __init__(self, number: int, ranks: list[Scheduler], timing: Timing, log: bytearray, overlaps: bool) -> None:
        self.number, self.ranks = number, ranks
        self.end = math.inf  # of the stretch; infinite while the server is idle
        self.frontend_free = 0.0
        self.links_free = [0.0] * len(ranks)  # when each rank has sent or received the caches in its queue
        self._has_one_rank = len(ranks) == 1
        self._timing, self._log, self._overlaps = timing, log, overlaps
        config = ranks[0].config
        self._receives = config.role == "decode"
        self._rate, self._width = config.tokens_per_step, 1 + config.draft_tokens
        self._microbatches = [
            _Microbatch([_Lane(rank, rank.batches[place]) for rank in ranks]) for place in range(config.microbatches)
        ]
        self._active: list[_Microbatch] = []
        self._inbox: deque[Req] = deque()
        self._turn = -1
        self._stalled = 0.0  # seconds so far in which prefill held up decoding
        # The stretch: its first step ends at `_first`, the next takes `_period + _slope`, and so on.
        self._start = self._first = self._period = self._slope = 0.0
        self._steps = 0
        self._planned_at = self._first_stage_free = self._last_stage_free = 0.0

    def assign(self) -> int:
        """The rank that takes the next request."""
        ranks = self.ranks
        if self._has_one_rank:
            self._turn = 0
        elif ranks[0].balances_ranks:
            self._turn = 0
            for number in range(1, len(ranks)):
                if ranks[number].load < ranks[self._turn].load:
                    self._turn = number
        else:
            self._turn = (self._turn + 1) % len(ranks)
        ranks[self._turn].load += 1
        return self._turn

    def arrive(self, req: Req, now: float) -> bool:
        """True if that moved `end`. An idle server wakes at once, after the other arrivals of this moment."""
        self._inbox.append(req)
        if self.end == math.inf:
            self.end = now
            return True
        if self._steps <= 1 or len(self._inbox) > 1:
            return False
        steps = 2 if self._overlaps else 1
        if (late := now - self._first) > 0:
            pace = self._period + self._slope / 2
            square = pace * pace + 2 * self._slope * late
            steps += math.ceil(2 * late / (pace + math.sqrt(square) if square > 0 else pace) - 1e-9)
        if steps >= self._steps:
            return False
        end = self._end_of(steps)
        self._steps, self.end = steps, end if end > now else now
        return True

    def start(self, now: float) -> None:
        inbox = self._inbox
        # With overlap, this step was planned as the one before it began.
        planned = self._planned_at if self._overlaps and self._active else now
        while inbox and inbox[0].arrives <= planned:
            req = inbox.popleft()
            self.ranks[req.bound_for].waiting.append(req)
        self._active = active = []
        steps = 1.0 if inbox else math.inf
        for microbatch in self._microbatches:
            if steady := self._plan(microbatch, now):
                active.append(microbatch)
                if steady < steps:
                    steps = steady
        if not active:
            self._steps, self.end = 0, math.inf
            if inbox or any(rank.waiting or rank.chunked for rank in self.ranks):  # all that ran was preempted
                self.start(now)
            return
        if len(self._microbatches) == 1:
            only = active[0]
            self._period, self._slope = only.seconds, only.slope
            self._first = only.end = now + only.seconds
        else:
            self._fill_pipeline(now)
        self._start, self._steps = now, int(steps)
        self.end = self._first if steps == 1 else self._end_of(self._steps)

    def finish(self) -> list[Req]:
        """The requests that leave the server, each at its `left`."""
        leaving: list[Req] = []
        steps, later = self._steps, self.end - self._first
        if not steps:
            return leaving
        start = self._start
        self._planned_at = start if steps == 1 else self._end_of(steps - 1)
        cached = 0.0
        for rank in self.ranks:
            cached += rank.cache.used
        for microbatch in self._active:
            end = microbatch.end = microbatch.end + later
            prompts, size, prefix, requests, context, share = microbatch.shape
            self._log += pack_step(
                self.number, start, self.end - start, steps, prompts, size, prefix, requests, context, share, cached
            )
            for lane in microbatch.lanes:
                rank = lane.rank
                if lane.decodes:
                    rank.decoded(lane.batch, steps - 1)
                    while (done := rank.next_done(lane.batch)) is not None:
                        done.stall += self._stalled
                        done.left = end
                        leaving.append(done)
                for req, tokens, before in lane.chunks:
                    if math.isnan(req.started):
                        req.started = start
                    if tokens + before == req.prompt + req.generated and not self._prefilled(rank, req, end):
                        req.left = end
                        leaving.append(req)
        self._first_stage_free += later
        self._last_stage_free += later
        return leaving

    def _prefilled(self, rank: Scheduler, req: Req, end: float) -> bool:
        """False if the request is done on this server."""
        if not req.generated:
            req.prefilled = req.first_token = end
            req.stall = -self._stalled
        if (batch := rank.prefilled(req)) is None:
            req.stall += self._stalled
            return False
        if len(self._microbatches) > 1:
            joined = self._microbatches[batch.number]
            joined.end = max(joined.end, end)
        return True

    def _plan(self, microbatch: _Microbatch, now: float) -> float:
        """Schedules and times a step. Returns how many like it can follow each other, or 0 if there is no work."""
        steady = math.inf
        busiest: _Lane | None = None
        requests = most = total = 0
        context = 0.0
        for lane in microbatch.lanes:
            rank, batch = lane.rank, lane.batch
            if not rank.load:
                lane.chunks, lane.decodes = NO_CHUNKS, False
                continue
            chunks, decodes = rank.receive(batch, now) if self._receives else rank.schedule(batch)
            lane.chunks, lane.decodes = chunks, decodes
            tokens = 0
            if decodes:
                tokens = batch.size * self._width
                # Each layer waits for the rank with the most requests, and for the one with the most to read.
                if batch.size > requests:
                    requests = batch.size
                if batch.context > context:
                    context = batch.context
            if chunks:
                for chunk in chunks:
                    tokens += chunk[1]
                if tokens > most:
                    most, busiest = tokens, lane
            elif not decodes:
                continue
            elif busiest is None and (own := rank.steady_steps(batch)) < steady:
                steady = own
            total += tokens
        if not total:
            return 0
        share = 1.0 if self._has_one_rank else total / (max(most, requests * self._width) * len(self.ranks))
        decoding = slope = reach = 0.0
        if requests:
            context = context / requests - self._rate
            decoding, slope, reach = self._time_decode(requests, context, share if busiest is None else 1.0)
        if busiest is None:
            microbatch.seconds, microbatch.slope = decoding, slope * self._rate
            microbatch.shape = (0, 0, 0.0, requests, context, share)
            return steady if (steady - 1) * self._rate <= reach else reach // self._rate + 1
        batch, chunks = busiest.batch, busiest.chunks
        requests, context = (batch.size, batch.context / batch.size - self._rate) if busiest.decodes else (0, 0.0)
        seconds = max(self._time_prefill(chunks, requests, context, share), decoding)
        self._stalled += (seconds - decoding) / len(self._microbatches)
        tokens = most - requests * self._width
        before = 0.0
        for chunk in chunks:
            before += chunk[1] * chunk[2]
        microbatch.seconds, microbatch.slope = seconds, 0.0
        microbatch.shape = (len(chunks), tokens, before / tokens, requests, context, share)
        return 1

    # Compiled, a call to a known class is direct, and one through the protocol boxes every number.
    def _time_decode(self, requests: int, context: float, share: float) -> tuple[float, float, float]:
        if isinstance(timing := self._timing, StepTable):
            return timing.decode(requests, context, share)
        return self._timing.decode(requests, context, share)

    def _time_prefill(self, chunks: list[Chunk], requests: int, context: float, share: float) -> float:
        if isinstance(timing := self._timing, StepTable):
            return timing.prefill(chunks, requests, context, share)
        return self._timing.prefill(chunks, requests, context, share)

    def _fill_pipeline(self, now: float) -> None:
        """Each microbatch enters when it has left the last stage and the first is free, and none overtakes another."""
        stages, active = len(self._microbatches), self._active
        slowest = active[0]
        for each in active:
            if each.seconds > slowest.seconds:
                slowest = each
            entry = max(now, each.end, self._first_stage_free)
            self._first_stage_free = entry + each.seconds / stages
            each.end = self._last_stage_free = max(entry + each.seconds, self._last_stage_free + each.seconds / stages)
        self._first = max(self._first_stage_free, active[0].end)
        self._period, self._slope = slowest.seconds, slowest.slope

    def _end_of(self, steps: int) -> float:
        return self._first + (steps - 1) * (self._period + self._slope * steps / 2)
