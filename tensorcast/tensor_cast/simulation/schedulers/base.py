"""What all schedulers do: hold a queue and a cache, chunk prompts, and pass requests on to decoding."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import ClassVar, Final, Literal

from tensor_cast.simulation.kv_cache import KvCache
from tensor_cast.simulation.req import Req
from tensor_cast.simulation.running_batch import RunningBatch

Chunk = tuple[Req, int, int]  # a request, the tokens to prefill, and those before them
Decision = tuple[list[Chunk], bool]  # and whether the running batch decodes in this step
NO_CHUNKS: Final[list[Chunk]] = []


@dataclass(frozen=True)
class SchedulerConfig:
    """For one attention-DP rank."""

    chunk_tokens: int
    max_running: int
    kv_tokens: float
    page_size: int = 1
    mixed: bool = False
    role: Literal["both", "prefill", "decode"] = "both"
    microbatches: int = 1
    kv_tokens_per_request: float = 0
    draft_tokens: int = 0
    tokens_per_step: float = 1
    block_tokens: int = 1  # of the blocks that prompts share
    exact_lengths: bool = False  # requests say that they will run to their last token, as benchmarks' do
    max_output: int = 0  # the most output that each request asks for; 0 if it asks for what it will make


class Scheduler(ABC):
    balances_ranks: ClassVar[bool] = True  # a new request goes to the DP rank with the fewest; else to each in turn
    is_radix_tree: ClassVar[bool] = False

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        page = config.page_size
        self.cache = KvCache(
            config.kv_tokens // page * page if config.kv_tokens < math.inf else config.kv_tokens,
            page,
            config.kv_tokens_per_request + config.draft_tokens,
            config.block_tokens,
            is_radix_tree=self.is_radix_tree,
        )
        self.batches = [RunningBatch(self.cache, config.tokens_per_step) for _ in range(config.microbatches)]
        self.waiting: deque[Req] = deque()
        self.chunked: Req | None = None  # the request whose prompt is partly prefilled
        self.admitted = 0  # requests that hold cache
        self.load = 0  # requests sent here and not yet done
        self.unsettled = False  # the next step may differ from this one, although no request comes or goes
        self._prefill_only: bool = config.role == "prefill"

    @abstractmethod
    def schedule(self, batch: RunningBatch) -> Decision:
        """Forms the next step, and takes its cache."""

    @abstractmethod
    def _decode(self, batch: RunningBatch) -> bool:
        """Advances the batch by a step, after preempting what does not fit. False if none of it is left."""

    def _reserved(self, req: Req) -> float:
        """The room that a decode server keeps free for the output of its requests, if it admits this one too."""
        return 0

    def receive(self, batch: RunningBatch, now: float) -> Decision:
        """On a decode server, in place of `schedule`: requests come with their cache and their first token."""
        cache, waiting, self.unsettled = self.cache, self.waiting, False
        while waiting and self.admitted < self.config.max_running:
            req = waiting[0]
            need = cache.paged(req.prompt + req.generated) + cache.per_request
            if self.admitted and not cache.fits(need + self._reserved(req)):
                break
            self._admit(0)
            if not req.preemptions:
                req.first_token = now
            self._lightest().join(req)
        return NO_CHUNKS, batch.size > 0 and self._decode(batch)

    def steady_steps(self, batch: RunningBatch) -> float:
        """How many decode steps, the one just scheduled included, can pass before there is anything to decide."""
        if self.unsettled:
            return 1
        room, growth = self.cache.surely_free(), self.cache.decoding * batch.rate
        steps = float(batch.members[-1].last - batch.step)
        return 1 + (steps if room >= growth * steps else max(room // growth, 0.0))

    def decoded(self, batch: RunningBatch, more_steps: int) -> None:
        """Ends the scheduled decode step and that many more."""
        if more_steps:
            batch.advance(more_steps)

    def next_done(self, batch: RunningBatch) -> Req | None:
        """Releases a request that has made its last token, if there is one."""
        if not batch.size or batch.members[-1].last > batch.step:
            return None
        req = batch.pop_finished()
        self._release(req)
        return req

    def prefilled(self, req: Req) -> RunningBatch | None:
        """Ends a prompt's last chunk. Returns the batch that the request joins, unless it is done here."""
        req.generated += 1
        if self._prefill_only or req.generated >= req.output:
            self._release(req)
            return None
        batch = self._lightest()
        batch.join(req)
        return batch

    def _lightest(self) -> RunningBatch:
        found = self.batches[0]
        for batch in self.batches:
            if batch.size < found.size:
                found = batch
        return found

    def _output_left(self, req: Req) -> int:
        """As far as the engine knows."""
        return 1 if self._prefill_only else (self.config.max_output or req.output) - req.generated

    def _all_output_left(self, most_each: float = math.inf) -> float:
        """The same, summed over the requests that decode."""
        asked, total = self.config.max_output, 0.0
        for batch in self.batches:
            if not asked and (not batch.size or (batch.members[0].last - batch.step) * batch.rate <= most_each):
                total += batch.tokens_left()
                continue
            for req in batch.members:
                if asked:
                    total += min(asked - req.generated - (batch.step - req.joined) * batch.rate, most_each)
                else:
                    total += min((req.last - batch.step) * batch.rate, most_each)
        return total

    def _admit(self, hit: int) -> Req:
        req = self.waiting.popleft()
        self.admitted += 1
        self.cache.admit(req, hit)
        if req.cached > hit:
            req.computed = req.cached
        if not req.generated and not req.preemptions:
            req.hit = req.computed
        return req

    def _chunk(self, req: Req, tokens: int) -> Chunk:
        before = req.computed
        req.computed += tokens
        self.cache.resize(req, self.cache.paged(req.computed))
        self.chunked = req if req.computed < req.prompt + req.generated else None
        return req, tokens, before

    def _release(self, req: Req) -> None:
        self.admitted -= 1
        self.load -= 1
        self.cache.release(req, req.computed)

    def _preempt(self, req: Req, kept: int) -> None:
        self.admitted -= 1
        self.unsettled = True
        req.preemptions += 1
        self.cache.release(req, kept, preempted=True)
