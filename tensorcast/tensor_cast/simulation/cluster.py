"""The event loop: clients, a router, servers, and the transfer between separate pools."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tensor_cast.simulation.events import Event, Events
from tensor_cast.simulation.req import Req
from tensor_cast.simulation.router import ROUTERS, Router
from tensor_cast.simulation.run import RequestRecords, Run, StepRecords, pack_request
from tensor_cast.simulation.schedulers import Scheduler, SchedulerConfig
from tensor_cast.simulation.server import Server
from tensor_cast.simulation.timing import Timing


@dataclass(frozen=True)
class Pool:
    """Servers that are alike."""

    scheduler: Callable[[SchedulerConfig], Scheduler]
    config: SchedulerConfig
    timing: Timing
    servers: int = 1
    ranks: int = 1
    overlaps: bool = False


@dataclass(frozen=True)
class Load:
    """Arrays with one entry for each request. One is sent when it is due and fewer than `clients` are in flight."""

    arrivals: np.ndarray
    prompts: np.ndarray
    outputs: np.ndarray
    clients: float = math.inf
    cached: np.ndarray | int = 0  # prompt tokens that need no prefill
    pace: np.ndarray | float = 1  # decode steps for each output token
    blocks: tuple[tuple[int, ...], ...] = ()
    block_tokens: int = 1
    exact_lengths: bool = False
    max_output: int = 0
    intake_seconds: np.ndarray | float = 0.0  # for which it keeps its server's frontend busy
    frontend_seconds: np.ndarray | float = 0.0  # that it then takes to reach the scheduler


def simulate(
    load: Load,
    pool: Pool,
    *,
    router: str = "least_loaded",
    decode_pool: Pool | None = None,
    transfer_seconds: Callable[[int], float] = lambda tokens: 0.0,
) -> Run:
    """With a `decode_pool`, `pool` only prefills."""
    return _Cluster(load, pool, router, decode_pool, transfer_seconds).run()


class _Cluster:
    def __init__(
        self, load: Load, pool: Pool, router: str, decode_pool: Pool | None, transfer_seconds: Callable[[int], float]
    ) -> None:
        self._load, self._transfer_seconds = load, transfer_seconds
        self._steps, self._records = bytearray(), bytearray()
        self._servers: list[Server] = []
        self._add_servers(pool)
        self._router = ROUTERS[router](pool.servers, load.block_tokens)
        self._decode_router: Router | None = None
        if decode_pool:
            self._add_servers(decode_pool)
            # A decode server keeps no prefixes to be aware of.
            self._decode_router = ROUTERS[router.replace("cache_aware", "least_loaded")](decode_pool.servers, 1)
        self._first_decode_server = pool.servers if decode_pool else 0
        self._events = Events()
        self._in_flight = 0
        # Of the requests that fit.
        self._prompts: list[int] = []
        self._outputs: list[int] = []
        self._cached: list[int] = []
        self._paces: list[float] = []
        self._intakes: list[float] = []
        self._frontends: list[float] = []

    def run(self) -> Run:
        load, servers = self._load, self._servers
        first, last = servers[0].ranks[0].cache, servers[-1].ranks[0].cache
        fits = (load.prompts + first.per_request <= first.capacity) & (
            load.prompts + load.outputs - 1 + last.per_request <= last.capacity
        )

        def column(values: np.ndarray | float, kind: type) -> list:
            return np.broadcast_to(values, fits.shape)[fits].astype(kind).tolist()

        self._prompts, self._outputs = column(load.prompts, int), column(load.outputs, int)
        self._cached, self._paces = column(load.cached, int), column(load.pace, float)
        self._intakes, self._frontends = column(load.intake_seconds, float), column(load.frontend_seconds, float)
        self._loop(np.flatnonzero(fits).tolist(), column(load.arrivals, float))
        records = np.frombuffer(self._records).reshape(-1, len(RequestRecords._fields))
        return Run(
            RequestRecords(*records[records[:, 0].argsort()].T),
            StepRecords(*np.frombuffer(self._steps).reshape(-1, len(StepRecords._fields)).T),
            load.arrivals,
            np.flatnonzero(~fits),
            np.array([server.ranks[0].cache.capacity * len(server.ranks) for server in servers]),
        )

    def _loop(self, places: list[int], due: list[float]) -> None:
        events, clients = self._events.heap, self._load.clients
        sent, count, now = 0, len(places), 0.0
        while events or sent < count:
            if sent < count and self._in_flight < clients and (not events or due[sent] <= events[0].time):
                self._send(places[sent], sent, max(due[sent], now))
                sent += 1
                continue
            event = self._events.pop()
            now, req = event.time, event.req
            server = self._servers[event.number if req is None else req.decode_server]
            if req is not None:
                if not server.arrive(req, now):
                    continue
            elif now != server.end:  # an arrival cut that stretch short
                continue
            else:
                for done in server.finish():
                    self._leave(done, server, done.left)
                    if clients < math.inf:  # a pipeline's microbatches end a little apart
                        now = max(now, done.left)
                server.start(server.end)
            if server.end < math.inf:
                self._events.push(Event(server.end, server.number, None))

    def _add_servers(self, pool: Pool) -> None:
        load = self._load
        config = replace(
            pool.config, block_tokens=load.block_tokens, exact_lengths=load.exact_lengths, max_output=load.max_output
        )
        for _ in range(pool.servers):
            ranks = [pool.scheduler(config) for _ in range(pool.ranks)]
            self._servers.append(Server(len(self._servers), ranks, pool.timing, self._steps, pool.overlaps))

    def _send(self, place: int, row: int, now: float) -> None:
        blocks = self._load.blocks[place] if self._load.blocks else ()
        req = Req(place, self._prompts[row], self._outputs[row], self._cached[row], blocks, self._paces[row], now)
        req.prefill_server = req.decode_server = number = self._router.pick(req)
        self._router.loads[number] += 1
        self._in_flight += 1
        server = self._servers[number]
        server.frontend_free = max(now, server.frontend_free) + self._intakes[row]
        req.ready = req.arrives = server.frontend_free + self._frontends[row]
        req.rank = req.bound_for = server.assign()
        self._events.push(Event(req.ready, place, req))

    def _leave(self, req: Req, server: Server, now: float) -> None:
        router = self._decode_router
        if router and server.number >= self._first_decode_server:
            router.loads[server.number - self._first_decode_server] -= 1
        else:
            self._router.loads[server.number] -= 1
            if router and req.output > 1:
                self._hand_over(req, server, router.pick(req), now)
                return
        self._in_flight -= 1
        self._records += pack_request(
            req.index, req.sent, req.ready, req.started, req.prefilled, req.first_token, now, req.prompt, req.output,
            req.hit, req.transfer, req.stall, req.preemptions, req.prefill_server, req.decode_server, req.rank,
        )  # fmt: skip

    def _hand_over(self, req: Req, sender: Server, picked: int, now: float) -> None:
        """A rank sends one cache at a time, and receives one at a time."""
        assert self._decode_router
        self._decode_router.loads[picked] += 1
        req.decode_server = self._first_decode_server + picked
        receiver = self._servers[req.decode_server]
        rank = receiver.assign()
        req.blocks, req.stall, req.transfer = (), 0.0, self._transfer_seconds(req.prompt)
        end = max(now, sender.links_free[req.rank], receiver.links_free[rank]) + req.transfer
        sender.links_free[req.rank] = receiver.links_free[rank] = end
        req.arrives, req.bound_for = end, rank
        self._events.push(Event(end, req.index, req))
