"""SGLang's scheduler, first come first served: prefill goes first, for as long as the cache promises room."""

from __future__ import annotations

import math
from itertools import islice
from typing import Final

from tensor_cast.simulation.req import Req
from tensor_cast.simulation.running_batch import RunningBatch
from tensor_cast.simulation.schedulers.base import NO_CHUNKS, Chunk, Decision, Scheduler, SchedulerConfig

# SGLang expects running requests to use this share of the output that they may still make. It falls with each step.
FIRST_RATIO: Final = 0.7
LEAST_RATIO: Final = FIRST_RATIO * 0.14
RATIO_DECAY: Final = (FIRST_RATIO - LEAST_RATIO) / 600
STEPS_AFTER_RETRACTION: Final = 20
MOST_EXPECTED_TOKENS: Final = 4096
DECODE_SERVER_RESERVE: Final = 512
# Now and then it looks up the prefixes of the first requests that wait, which keeps them from eviction.
PASSES_BETWEEN_REFRESHES: Final = 32
REFRESHED_PREFIXES: Final = 128


class SGLangScheduler(Scheduler):
    balances_ranks = False
    is_radix_tree = True

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._full = False  # a request was turned away, and none is tried again until one leaves
        self._ratio = FIRST_RATIO
        self._chunk_tokens = max(config.chunk_tokens, config.page_size)
        self._passes = 0

    def schedule(self, batch: RunningBatch) -> Decision:
        self.unsettled = False
        if self.chunked or (self.waiting and not (self._full and self.cache.decoding)):
            beside = batch.size if self.config.mixed else 0
            if chunks := self._prefill(beside):
                decodes = beside > 0 and batch.can_advance()
                if decodes:
                    batch.advance(1)
                return chunks, decodes
        return NO_CHUNKS, batch.size > 0 and self._decode(batch)

    def decoded(self, batch: RunningBatch, more_steps: int) -> None:
        self._ratio -= RATIO_DECAY * more_steps
        super().decoded(batch, more_steps)

    def _decode(self, batch: RunningBatch) -> bool:
        if batch.can_advance() or self.admitted == 1:
            self._ratio -= RATIO_DECAY
        else:
            self._retract(batch)
        batch.advance(1)
        return batch.size > 0

    def _retract(self, batch: RunningBatch) -> None:
        """Those with the least output go to the back of the queue, and keep only what they prefilled."""
        order = sorted(batch.members, key=lambda req: (-batch.generated(req), req.prompt, req.ticket))
        while order and self.admitted > 1 and not batch.can_advance():
            last = order.pop()
            prefilled = int(last.held)
            self._preempt(batch.remove(last), prefilled)
            self.waiting.append(last)
        self._full = False
        made = sum(batch.generated(req) + STEPS_AFTER_RETRACTION for req in order)
        self._ratio = min(made / (sum(self.config.max_output or req.output for req in order) + 1), 1.0)

    def _prefill(self, beside: int) -> list[Chunk]:
        cache, waiting, config, page = self.cache, self.waiting, self.config, self.cache.page
        budget = self._chunk_tokens - beside
        chunks: list[Chunk] = []
        pages = beside  # each request in the step is charged a spare page
        expected = self._expected_output()
        if waiting and (self.chunked or self.admitted < config.max_running):
            if not self._passes % PASSES_BETWEEN_REFRESHES:
                for queued in reversed(list(islice(waiting, REFRESHED_PREFIXES))):
                    cache.match(queued)
            self._passes += 1
        req = self.chunked
        if req is not None:
            left = req.prompt + req.generated - req.computed
            tokens = min(left, budget, left if self.admitted == 1 else int(min(cache.free() - expected - pages, left)))
            if tokens <= 0:
                self.unsettled = True
                return chunks
            chunks.append(self._chunk(req, tokens))
            budget -= int(cache.paged(tokens))
            pages += page
            expected += 0 if self.chunked else self._expected_of(req)
        # A prompt that the cache cut short leaves budget over, for others that need no chunking.
        unfinished, self._full = self.chunked, False
        while waiting and budget > 0 and self.chunked is unfinished:
            req = waiting[0]
            hit, claimed = cache.match(req)
            if self.admitted and not self._has_room(req, hit, claimed + pages, expected, chunks):
                self._full = cache.decoding > 0
                break
            tokens = req.prompt + req.generated - max(hit, req.cached)
            if cache.paged(tokens) > budget and (unfinished or not (tokens := min(tokens, budget // page * page))):
                break
            chunks.append(self._chunk(self._admit(hit), tokens))
            budget -= int(cache.paged(tokens))
            pages += page
            expected += 0 if self.chunked else self._expected_of(req)
            self.chunked = self.chunked or unfinished
            if not cache.fits((expected + pages) // 1 + 1):
                self._full = cache.decoding > 0
                break
        # A step's blocks enter the tree after it, so requests of one step each compute the prefix that they share.
        for req, _, _ in chunks:
            if req.blocks:
                cache.share(req)
        return chunks

    def _expected_of(self, req: Req) -> int:
        """The output that is kept room for, in the step that ends its prompt."""
        return 1 if self._prefill_only else min(self.config.max_output or req.output, MOST_EXPECTED_TOKENS)

    def _has_room(self, req: Req, hit: int, taken: float, expected: float, chunks: list[Chunk]) -> bool:
        cache = self.cache
        if self.admitted >= self.config.max_running:
            return False
        prompt, output = req.prompt + req.generated - hit, self._output_left(req)
        taken += cache.page + cache.per_request + 1
        if not self.config.exact_lengths:
            return cache.fits(taken + prompt + min(output, MOST_EXPECTED_TOKENS) + expected // 1)
        taken += cache.paged(prompt)
        if unfinished := self.chunked:
            taken += cache.paged(unfinished.prompt + unfinished.generated - unfinished.computed)
        starting = [chunk[0] for chunk in chunks]
        starting.append(req)
        all_at_once = self._all_output_left() + cache.decoding
        for each in starting:
            all_at_once += self._output_left(each) + 1
        return cache.fits(taken + all_at_once) or self._peak_fits(starting, hit, cache.free() - taken)

    def _peak_fits(self, starting: list[Req], hit: int, room: float) -> bool:
        """Whether the most that the cache grows from now on fits, when the known lengths say who leaves when."""
        new = [
            (float(self._output_left(req)), req.prompt + req.generated - (req.shared if req.held else hit))
            for req in starting
        ]
        new.sort(reverse=True)
        running = self.batches[0].members
        if len(self.batches) > 1:
            running = [req for batch in self.batches for req in batch.members]
            running.sort(key=lambda req: self._batch_of(req).step - req.last)
        longest, freed, place = new[0][0], 0.0, len(running) - 1
        if running:
            longest = max(longest, self._end_of(running[0])[0])
        # Both lists are walked from their ends, in the order in which the requests leave.
        for decoding in range(len(new) + len(running), 0, -1):
            left, tokens = self._end_of(running[place]) if place >= 0 else (math.inf, 0.0)
            if new and new[-1][0] <= left:
                left, tokens = new[-1][0], float(new.pop()[1])
            else:
                place -= 1
            if (left + 1) * decoding - freed > room:
                return False
            freed += tokens
            if (longest + 1) * (decoding - 1) - freed <= room:
                break
        return True

    def _batch_of(self, req: Req) -> RunningBatch:
        return self.batches[req.microbatch]

    def _end_of(self, req: Req) -> tuple[float, float]:
        """The output that a decoding request has left, and the tokens that are its own by now."""
        batch = self._batch_of(req)
        return (req.last - batch.step) * batch.rate, req.held + (batch.step - req.joined) * batch.rate + 1 - req.shared

    def _expected_output(self) -> float:
        ratio = 1.0 if self.config.exact_lengths else max(self._ratio, LEAST_RATIO)
        return ratio * self._all_output_left(MOST_EXPECTED_TOKENS)

    def _reserved(self, req: Req) -> float:
        return DECODE_SERVER_RESERVE * (self.admitted + 1)

    def _release(self, req: Req) -> None:
        self._full = False
        super()._release(req)
        if not self.load:
            self._ratio = FIRST_RATIO
