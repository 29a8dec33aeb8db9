"""vLLM's V1 scheduler: running requests take their tokens first, and prompts fill the rest of the step's budget."""

from __future__ import annotations

from tensor_cast.simulation.req import Req
from tensor_cast.simulation.running_batch import RunningBatch
from tensor_cast.simulation.schedulers.base import NO_CHUNKS, Chunk, Decision, Scheduler


class VllmScheduler(Scheduler):
    def schedule(self, batch: RunningBatch) -> Decision:
        config = self.config
        self.unsettled = False
        if not (self.waiting or self.chunked):
            return NO_CHUNKS, batch.size > 0 and self._decode(batch)
        if not config.mixed:
            chunks = self._prefill(config.chunk_tokens)
            return chunks, not chunks and batch.size > 0 and self._decode(batch)
        decodes = batch.size > 0 and self._decode(batch)
        return self._prefill(config.chunk_tokens - batch.size * (1 + config.draft_tokens)), decodes

    def _decode(self, batch: RunningBatch) -> bool:
        # The request that was admitted last goes first.
        while not batch.can_advance() and batch.size and self.admitted > 1:
            req = self.chunked or batch.remove(batch.newest())
            self._requeue(req)
        batch.advance(1)
        return batch.size > 0

    def _prefill(self, budget: int) -> list[Chunk]:
        cache, waiting = self.cache, self.waiting
        chunks: list[Chunk] = []
        if (req := self.chunked) and (tokens := self._piece(req.prompt + req.generated - req.computed, budget)) > 0:
            if self.admitted > 1 and not cache.fits(cache.paged(req.computed + tokens) - req.held):
                self._requeue(req)
            else:
                chunks.append(self._chunk(req, tokens))
                budget -= tokens
        # A step that preempted admits nothing.
        while (
            waiting and budget > 0 and not (self.unsettled or self.chunked) and self.admitted < self.config.max_running
        ):
            req = waiting[0]
            hit, claimed = cache.match(req)
            length = req.prompt + req.generated
            need = cache.paged(length) - hit + claimed + cache.per_request + self._promised(req, chunks)
            tokens = self._piece(length - max(hit, req.cached), budget)
            if not tokens or (self.admitted and not cache.fits(need)):
                break
            chunks.append(self._chunk(self._admit(hit), tokens))
            budget -= tokens
        return chunks

    def _chunk(self, req: Req, tokens: int) -> Chunk:
        chunk = super()._chunk(req, tokens)
        # Blocks can be found as soon as they are scheduled, so requests of one step share them.
        if req.blocks:
            self.cache.share(req)
        return chunk

    def _piece(self, left: int, budget: int) -> int:
        return left if left < budget else budget

    def _promised(self, req: Req, chunks: list[Chunk]) -> float:
        """Room for output that must be free to admit `req`. vLLM asks for none, and preempts if it runs out."""
        return 0

    def _requeue(self, req: Req) -> None:
        self.chunked = None
        self._preempt(req, req.computed)
        self.waiting.appendleft(req)
