"""One request on its way through the simulator."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensor_cast.simulation.kv_cache import Node


class Req:
    def __init__(
        self, index: int, prompt: int, output: int, cached: int, blocks: tuple[int, ...], pace: float, sent: float
    ) -> None:
        self.index, self.prompt, self.output = index, prompt, output
        self.cached = cached  # prompt tokens that need no prefill, whatever the prefix cache holds
        self.blocks = blocks  # the ids of its prompt's first blocks; requests with the same ids share them
        self.pace = pace  # decode steps for each token: under 1 with speculation

        self.generated = 0  # output tokens when it last joined a batch
        self.computed = 0  # tokens that have been prefilled
        self.microbatch = self.joined = 0  # its batch's number, and that batch's step at that time
        self.last = self.ticket = 0  # the step in which it will end there, and its place in the order of joining
        self.held = 0.0  # tokens that it has in the KV cache; while it decodes, as of `joined`
        self.shared = 0  # those of them that lie in `nodes`
        self.nodes: list[Node] = []

        self.arrives, self.bound_for = sent, 0  # when it reaches its next server, and that server's rank for it
        self.left = 0.0  # its last server

        self.sent = self.ready = sent
        self.started = self.prefilled = self.first_token = math.nan
        self.transfer = self.stall = 0.0
        self.hit = self.rank = self.preemptions = self.prefill_server = self.decode_server = 0
