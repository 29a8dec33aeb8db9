"""Asks an engine's ranks which requests they worked on during an incident."""

import asyncio
import time

from msgspec import Struct

from weighbridge.server.fleet.engine import Engine
from weighbridge.server.limits import MAX_REQUEST_IDS
from weighbridge.server.wording import name_ranks
from weighbridge.v1.agent_pb2 import Command, RequestsCommand

_WAIT_SECONDS = 3.0


class Served(Struct):
    """Each answer is about the whole incident so far, so asking again counts nothing twice."""

    since: float
    """Zero: since the engine started."""
    processes: dict[int, str]
    """By rank, the one that was there when the ranks were last asked."""
    counts: dict[str, int] = {}
    """By process."""
    all_listed: bool = True
    restarted: bool = False
    recording: bool = False

    async def collect(self, engine: Engine, ids: dict[str, None]) -> str:
        """Adds to `ids`. Returns why the count may leave some requests out."""
        now, slots, pending = time.monotonic(), engine.connected, {}
        for rank, slot in slots.items():
            assert slot.link is not None
            since = slot.link.on_agent_clock(now - (time.time() - self.since)) if self.since else None
            command = Command(requests=RequestsCommand(since_ns=since, limit=MAX_REQUEST_IDS))
            pending[rank] = slot.link.submit(command, now + _WAIT_SECONDS)
        try:
            if pending:
                await asyncio.wait([one.result for one in pending.values()], timeout=_WAIT_SECONDS)
        finally:
            for one in pending.values():
                one.abandon()
        silent = set(range(engine.world_size))
        for rank, one in pending.items():
            if (result := one.result.result()) is None or not result.HasField("requests"):
                continue
            silent.discard(rank)
            answer, process = result.requests, slots[rank].hello.process_id
            self.restarted |= self.processes.get(rank, process) != process
            self.processes[rank] = process
            self.recording |= answer.recording
            self.counts[process] = max(self.counts.get(process, 0), answer.count)
            new = [request for request in answer.ids if request not in ids]
            room = MAX_REQUEST_IDS - len(ids)
            self.all_listed &= len(new) <= room and len(answer.ids) == answer.count
            ids.update(dict.fromkeys(new[:room]))
        if silent:
            return f"{name_ranks(silent)} did not say which requests were served"
        if self.restarted:
            return "the engine restarted, and took its latest requests with it"
        return "" if self.recording else "the engine has told Weighbridge of no request"

    def count(self, ids: dict[str, None]) -> int:
        return len(ids) if self.all_listed else max(len(ids), sum(self.counts.values()))
