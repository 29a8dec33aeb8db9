"""TensorRT-LLM's default policy, GUARANTEED_NO_EVICT: vLLM's order, but a request starts only if it can also end."""

from __future__ import annotations

from tensor_cast.simulation.req import Req
from tensor_cast.simulation.schedulers.base import Chunk
from tensor_cast.simulation.schedulers.vllm import VllmScheduler


class TrtLlmScheduler(VllmScheduler):
    _unfilled: int = 0  # of the admitted requests' last pages, once they have made all their output

    def _reserved(self, req: Req) -> float:
        """Whole pages, so that the answer stays the same from step to step."""
        return self._output_left(req) + self._all_output_left() + self._unfilled - self.cache.slack()

    def _admit(self, hit: int) -> Req:
        req = super()._admit(hit)
        self._unfilled += self._last_page_room(req)
        return req

    def _release(self, req: Req) -> None:
        self._unfilled -= self._last_page_room(req)
        super()._release(req)

    def _preempt(self, req: Req, kept: int) -> None:
        self._unfilled -= self._last_page_room(req)
        super()._preempt(req, kept)

    def _last_page_room(self, req: Req) -> int:
        output = 1 if self._prefill_only else self.config.max_output or req.output
        return (1 - req.prompt - output) % self.cache.page

    def _promised(self, req: Req, chunks: list[Chunk]) -> float:
        promised = self._reserved(req)
        for chunk in chunks:
            promised += self._output_left(chunk[0])
        return promised

    def _piece(self, left: int, budget: int) -> int:
        """Only a prompt's last chunk may end inside a page."""
        page = min(self.cache.page, self.config.chunk_tokens)
        return left if left <= budget else budget // page * page
