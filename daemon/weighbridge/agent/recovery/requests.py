"""Remembers when each request was last in a batch, for an incident to say which ones wrong weights worked on."""

import heapq
import time
from collections.abc import Callable, Iterable

from weighbridge.client.text import bounded
from weighbridge.v1 import agent_pb2

GENERATION = 50_000
"""A rank has the ids of at least this many requests, and at most twice as many. Older ones are only counted."""
_MAX_FORGOTTEN = 10_000
_MAX_ID_LENGTH = 256


class RequestLog:
    """The engine's thread writes it and the link's reads it, each in steps that the interpreter does not interrupt."""

    def __init__(self) -> None:
        self.public: Callable[[str], str] = str
        """From the engine's own id to the one that its caller knows."""
        self._generations: tuple[dict[str, int], dict[str, int], tuple[tuple[int, int], ...]] = {}, {}, ()
        """The newer, the older, and for each that is forgotten: when its last request ran, and how many it had."""
        self._recording = False

    def note(self, ids: Iterable[str]) -> None:
        """Call it for each batch."""
        self._recording = True
        newer, older, forgotten = self._generations
        newer.update(dict.fromkeys(ids, time.monotonic_ns()))
        if len(newer) >= GENERATION:
            gone = (max(older.values(), default=0), len(older.keys() - newer.keys()))
            self._generations = {}, newer, (*forgotten[1 - _MAX_FORGOTTEN :], gone)

    def since(self, command: agent_pb2.RequestsCommand) -> agent_pb2.RequestsResult:
        newer, older, forgotten = self._generations
        start = command.since_ns if command.HasField("since_ns") else 0
        times = older | newer
        served = [(at, request) for request, at in times.items() if at >= start]
        ids = [bounded(self.public(request), _MAX_ID_LENGTH) for _, request in heapq.nsmallest(command.limit, served)]
        count = len(served) + sum(number for at, number in forgotten if at >= start)
        return agent_pb2.RequestsResult(recording=self._recording, ids=ids, count=count)
