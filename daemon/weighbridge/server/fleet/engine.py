"""One engine: the ranks that share a name, and the queue that puts its commands in order."""

import asyncio
import hashlib
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from weighbridge.server.errors import Busy, Refusal
from weighbridge.server.fleet.link import Link
from weighbridge.server.fleet.standing import Standing, Weights
from weighbridge.server.limits import MAX_QUEUE_DEPTH, check_count
from weighbridge.server.store import StoredSnapshot
from weighbridge.server.wording import in_one_line
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.agent_pb2 import AttachResponse, Hello, RankStatus, WatchEvent, WatchSettings

SILENCE_SECONDS = 10.0
"""Agents send a heartbeat every few seconds. A stream that is silent for this long has no claim on its name."""
_LONGEST_WAIT_SECONDS = 3600.0


@dataclass(eq=False, slots=True)
class Slot:
    """A rank during one stream, and as it was last seen after that."""

    hello: Hello
    status: RankStatus
    restarts: int
    """Ranks with the same number here count their updates from the same start."""
    link: Link | None = None
    baseline: RankStatus | None = None
    """While it scrubs: its status when it took the baseline that it scrubs against."""

    @property
    def connected(self) -> bool:
        return self.link is not None and self.link.ended is None

    @property
    def alive(self) -> bool:
        return self.link is not None and self.connected and time.monotonic() - self.link.heard_at < SILENCE_SECONDS

    @property
    def settled(self) -> bool:
        """Whether it scrubs against a baseline of the weights that it holds now."""
        then, now = self.baseline, self.status
        return then is not None and (then.update_count, then.weight_version) == (now.update_count, now.weight_version)

    @property
    def process(self) -> str:
        return f"pid {self.hello.pid} on {self.hello.host}"


def held_snapshot(status: RankStatus, name: str) -> pb.SnapshotInfo | None:
    return next((info for info in status.snapshots if info.name == name), None)


def sum_snapshots(infos: list[pb.SnapshotInfo]) -> pb.SnapshotInfo:
    return pb.SnapshotInfo(
        name=infos[0].name,
        id=infos[0].id,
        keep_values=min(info.keep_values for info in infos),
        tensors=sum(info.tensors for info in infos),
        bytes=sum(info.bytes for info in infos),
    )


def weights_of(ranks: Sequence[tuple[Slot, RankStatus]]) -> Weights:
    processes = hashlib.blake2b(" ".join(slot.hello.process_id for slot, _ in ranks).encode(), digest_size=8)
    versions = {status.weight_version for _, status in ranks}
    return Weights(
        processes.hexdigest(),
        versions.pop() if len(versions) == 1 else "",
        sum(status.update_count for _, status in ranks),
        sum(status.write_count for _, status in ranks),
        sum(status.rearrangement_count + status.wake_count for _, status in ranks),
    )


class Watcher(Protocol):
    budget_ms: float
    is_guard: bool

    def on_status(self, slot: Slot, before: RankStatus) -> None: ...

    def on_event(self, slot: Slot, event: WatchEvent) -> None: ...

    def on_manifest(self, run: str, version: str) -> None: ...

    def end(self, reason: Refusal) -> None: ...


@dataclass(slots=True)
class Tally:
    """An engine's checks since the daemon started, for the metrics."""

    checks: Counter[tuple[str, int]] = field(default_factory=Counter)
    bytes_checked: int = 0
    incidents: int = 0
    unverified_updates: int = 0
    repairs: Counter[int] = field(default_factory=Counter)
    known_since: float = field(default_factory=time.time)


class Engine:
    """Stands for a name. When a restarted engine takes the name back, its queue and its watchers stay."""

    def __init__(self, hello: Hello) -> None:
        self.name = hello.engine
        self.identity = hello
        self.slots: dict[int, Slot] = {}
        self.snapshots: dict[str, StoredSnapshot] | None = None
        """Those that were acknowledged. None until they have been read from the store."""
        self.rivals: dict[str, tuple[float, str]] = {}
        """Refused processes that claim to be its ranks: until when each counts, and what it claims."""
        self.watchers: list[Watcher] = []
        self.unsettled_reset: asyncio.Task[None] | None = None
        self.tally = Tally()
        self.standing = Standing()
        self.awake_at = self.updated_at = time.time()
        """When a rank last started or woke, and when one last ended an update, as far as this daemon has seen."""
        self.baseline_id = uuid.uuid4().hex
        """New whenever a rank takes a baseline to scrub against."""
        self.forgotten = False
        self.membership_changed_at = time.monotonic()
        self.queue_depth = 0
        self._lock = asyncio.Lock()
        self._waiters: set[asyncio.Future[None]] = set()
        self._watch_settings = WatchSettings()

    @property
    def world_size(self) -> int:
        return self.identity.world_size

    @property
    def connected(self) -> dict[int, Slot]:
        return {rank: slot for rank, slot in self.slots.items() if slot.connected}

    @property
    def complete(self) -> bool:
        return len(self.slots) == self.world_size and all(slot.connected for slot in self.slots.values())

    @property
    def poisoned(self) -> bool:
        return any(slot.status.poisoned_snapshot for slot in self.slots.values())

    @property
    def labels(self) -> Mapping[str, str]:
        return self.slots[min(self.slots)].hello.labels

    @property
    def weight_version(self) -> str:
        versions = {slot.status.weight_version for slot in self.connected.values()}
        return versions.pop() if len(versions) == 1 else ""

    @property
    def weights(self) -> Weights:
        return weights_of([(slot, slot.status) for _, slot in sorted(self.slots.items())])

    @property
    def problem(self) -> str:
        now = time.monotonic()
        self.rivals = {process: rival for process, rival in self.rivals.items() if rival[0] > now}
        if not self.rivals:
            return ""
        claim = next(iter(self.rivals.values()))[1]
        return f"two engines share this name and group id, so their ranks may be mixed ({claim}); rename one of them"

    def absent(self) -> dict[int, str]:
        """Says, for each rank without a stream, what is known of it."""
        slots = {rank: self.slots.get(rank) for rank in range(self.world_size)}
        return {
            rank: "disconnected" if slot else "never connected"
            for rank, slot in slots.items()
            if not (slot and slot.connected)
        }

    def apart(self, statuses: Mapping[int, RankStatus]) -> str:
        """Names the ranks, unless all of these statuses are of one moment between two updates."""
        # A rank counts updates from its own start, so only ranks that started together can be compared by it.
        restarts = {rank: self.slots[rank].restarts if rank in self.slots else 0 for rank in statuses}
        counts = {(restarts[rank], status.update_count) for rank, status in statuses.items()}
        versions = {status.weight_version for status in statuses.values()}
        if len(versions) <= 1 and len(counts) == len(set(restarts.values())):
            layouts = {(restarts[rank], status.copy, status.rearrangement_count) for rank, status in statuses.items()}
            if len(layouts) == len({layout[:2] for layout in layouts}):
                return ""
            moves = {rank: f"{status.rearrangement_count} so far" for rank, status in statuses.items()}
            return f"the ranks are not at the same move of experts or adapters ({in_one_line(moves)})"
        moments = {
            rank: f"weight version {status.weight_version or '(none)'}, update {status.update_count}"
            for rank, status in statuses.items()
        }
        return f"the ranks are not at the same update ({in_one_line(moments)})"

    @property
    def at_rest(self) -> bool:
        """Whether no update is under way, as far as the connected ranks have said."""
        statuses = {rank: slot.status for rank, slot in self.connected.items()}
        return all(s.state != pb.RANK_STATE_UPDATING for s in statuses.values()) and not self.apart(statuses)

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def changed(self, deadline: float) -> None:
        """Returns at the next news of this engine, or at the deadline."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await asyncio.wait([waiter], timeout=min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))
        finally:
            self._waiters.discard(waiter)

    async def until(self, condition: Callable[[], object], deadline: float) -> bool:
        while not condition():
            if time.monotonic() >= deadline:
                return False
            await self.changed(deadline)
        return True

    @asynccontextmanager
    async def turn(self, deadline: float) -> AsyncIterator[None]:
        """Admits one command at a time, in the order of arrival."""
        check_count(f"commands queued for engine {self.name}", self.queue_depth + 1, MAX_QUEUE_DEPTH)
        self.queue_depth += 1
        try:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._lock.acquire()
            except TimeoutError:
                raise Busy(f"earlier commands kept engine {self.name} busy until the deadline") from None
            try:
                yield
            finally:
                self._lock.release()
        finally:
            self.queue_depth -= 1

    def send_watch_settings(self, newcomer: Slot | None = None) -> None:
        """Ranks scrub while anyone watches, within the smallest budget that was asked for."""
        budget = min((watcher.budget_ms for watcher in self.watchers if watcher.budget_ms), default=0.0)
        settings = WatchSettings(enabled=bool(self.watchers), budget_ms=budget)
        changed, self._watch_settings = settings != self._watch_settings, settings
        for slot in self.connected.values():
            if slot.link and (changed or (slot is newcomer and settings.enabled)):
                slot.link.send(AttachResponse(watch=settings))
            if not settings.enabled:
                slot.baseline = None

    def to_proto(self) -> pb.Engine:
        slots = self.slots.values()
        return pb.Engine(
            name=self.name,
            kind=self.identity.kind,
            model=self.identity.model,
            world_size=self.world_size,
            ranks=[self._rank_to_proto(rank) for rank in range(self.world_size)],
            labels=self.labels,
            allow_reset=len(slots) == self.world_size and all(slot.hello.allow_reset for slot in slots),
            allow_quarantine=len(slots) == self.world_size and all(slot.hello.allow_quarantine for slot in slots),
            poisoned=self.poisoned,
            weight_version=self.weight_version,
            snapshots=self._shared_snapshots(),
            problem=self.problem,
        )

    def _rank_to_proto(self, rank: int) -> pb.Rank:
        if (slot := self.slots.get(rank)) is None:
            return pb.Rank(rank=rank, state=pb.RANK_STATE_DISCONNECTED)
        return pb.Rank(
            rank=rank,
            state=slot.status.state if slot.connected else pb.RANK_STATE_DISCONNECTED,
            host=slot.hello.host,
            pid=slot.hello.pid,
            device=slot.hello.device,
            poisoned=bool(slot.status.poisoned_snapshot),
            weight_version=slot.status.weight_version,
        )

    def _shared_snapshots(self) -> list[pb.SnapshotInfo]:
        halves: dict[tuple[str, str], list[pb.SnapshotInfo]] = {}
        for slot in self.connected.values():
            for info in slot.status.snapshots:
                halves.setdefault((info.name, info.id), []).append(info)
        return [sum_snapshots(infos) for _, infos in sorted(halves.items()) if len(infos) == self.world_size]
