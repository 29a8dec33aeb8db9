"""Picks the server for each request."""

from __future__ import annotations

from typing import Final

from tensor_cast.simulation.req import Req

# The cache-aware policy of SGLang's router, with its defaults.
LEAST_MATCH: Final = 0.3
IMBALANCE_REQUESTS: Final = 64
IMBALANCE_RATIO: Final = 1.5


class Router:
    """Least loaded: the server with the fewest requests in flight."""

    def __init__(self, servers: int, block_tokens: int) -> None:
        self.loads = [0] * servers

    def pick(self, req: Req) -> int:
        loads, found = self.loads, 0
        for server in range(1, len(loads)):
            if loads[server] < loads[found]:
                found = server
        return found


class RoundRobin(Router):
    _turn: int = -1

    def pick(self, req: Req) -> int:
        self._turn = (self._turn + 1) % len(self.loads)
        return self._turn


class CacheAware(Router):
    """Where the longest prefix was sent before, if it is long enough and the servers' loads are not far apart."""

    def __init__(self, servers: int, block_tokens: int) -> None:
        super().__init__(servers, block_tokens)
        self._block_tokens = block_tokens
        self._sent_to: dict[int, int] = {}  # each block's last server

    def pick(self, req: Req) -> int:
        least, most = min(self.loads), max(self.loads)
        server, matched = self.loads.index(least), 0
        while matched < len(req.blocks) and req.blocks[matched] in self._sent_to:
            matched += 1
        balanced = most - least <= IMBALANCE_REQUESTS or most <= least * IMBALANCE_RATIO
        if balanced and matched * self._block_tokens > LEAST_MATCH * req.prompt:
            server = self._sent_to[req.blocks[matched - 1]]
        self._sent_to.update(dict.fromkeys(req.blocks, server))
        return server


ROUTERS: dict[str, type[Router]] = {"round_robin": RoundRobin, "least_loaded": Router, "cache_aware": CacheAware}
