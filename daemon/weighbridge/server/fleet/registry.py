"""Decides which ranks belong to which engine, and remembers them across the daemon's restarts."""

import time
import uuid
from collections.abc import Callable

from grpc import StatusCode

from weighbridge.client.text import bounded
from weighbridge.server import limits
from weighbridge.server.errors import Refusal, invalid, shorten
from weighbridge.server.fleet.engine import Engine, Slot
from weighbridge.server.fleet.link import Link
from weighbridge.server.fleet.selector import Selector
from weighbridge.server.logs import log_event, log_failed_write
from weighbridge.server.store import Store, StoredRank
from weighbridge.v1.agent_pb2 import AttachResponse, Hello, RankStatus, WatchEvent, Welcome
from weighbridge.v1.checker_pb2 import RANK_STATE_ASLEEP, WATCH_TRIGGER_START, WATCH_TRIGGER_UPDATE

_RIVAL_SECONDS = 10.0
"""A refused process dials again within this time, for as long as it lives."""
_RECLAIM_SECONDS = 3.0
"""After the daemon starts, a stored engine has this long to come back before another may take its name."""
_FROZEN_SECONDS = 5.0
_MAX_RIVALS = 16
_NAMES_IN_A_HINT = 8


class Registry:
    def __init__(self, store: Store, *, forget_after: float) -> None:
        self.engines: dict[str, Engine] = {}
        self.streams = 0
        self.listeners: list[Callable[[Engine, Slot | None], None]] = []
        """Called with each rank that attaches, and with None for an engine that is forgotten."""
        self._store = store
        self._forget_after = forget_after
        self._reserved: set[str] = set()
        self._reserved_until = 0.0
        self._awake_at, self._deaf_until = time.monotonic(), 0.0
        self._closed: Refusal | None = None

    async def load(self) -> None:
        for stored in await self._store.ranks():
            engine = self.engines.setdefault(stored.hello.engine, Engine(stored.hello))
            engine.slots[stored.hello.rank] = Slot(stored.hello, stored.hello.status, stored.restarts)
        self._reserved = set(self.engines)
        self._reserved_until = time.monotonic() + _RECLAIM_SECONDS

    def get(self, name: str) -> Engine:
        if engine := self.engines.get(limits.check_name("the engine's name", name)):
            return engine
        names = sorted(self.engines)
        more = ", ..." if len(names) > _NAMES_IN_A_HINT else ""
        hint = f"attached: {', '.join(names[:_NAMES_IN_A_HINT])}{more}" if names else "none is attached"
        raise Refusal(StatusCode.NOT_FOUND, f"no engine is named {name} ({hint})")

    def select(self, selector: str) -> list[Engine]:
        parsed = Selector(selector)
        return [engine for _, engine in sorted(self.engines.items()) if parsed.matches(engine.labels)]

    def select_some(self, selector: str) -> list[Engine]:
        if engines := self.select(selector):
            return engines
        raise Refusal(StatusCode.NOT_FOUND, f"no engine's labels match {selector}")

    def attach(self, hello: Hello, link: Link) -> tuple[Engine, Slot]:
        if self._closed:
            raise Refusal(self._closed.code, self._closed.message)
        _validate(hello)
        limits.check_count("attached ranks", self.streams + 1, limits.MAX_STREAMS)
        if (engine := self.engines.get(hello.engine)) is None:
            limits.check_count("engines", len(self.engines) + 1, limits.MAX_ENGINES)
            engine = self.engines[hello.engine] = Engine(hello)
        newcomer = _group(hello) != _group(engine.identity)
        if newcomer:
            self._hand_over(engine, hello)
        previous = engine.slots.get(hello.rank)
        slot = Slot(hello, hello.status, self._vacate(engine, hello), link)
        if previous is None or previous.hello.process_id != hello.process_id:
            engine.awake_at = engine.updated_at = time.time()
        engine.slots[hello.rank] = slot
        engine.identity = hello
        engine.rivals.pop(hello.process_id, None)
        self._reserved.discard(engine.name)
        self.streams += 1
        self._save(slot, alone=newcomer)
        link.send(AttachResponse(welcome=Welcome()))
        engine.send_watch_settings(newcomer=slot)
        self._membership_changed(engine, slot, "rank attached")
        for listener in self.listeners:
            listener(engine, slot)
        return engine, slot

    def detach(self, engine: Engine, slot: Slot) -> None:
        self.streams -= 1
        slot.baseline = None
        self._membership_changed(engine, slot, "rank detached")

    def on_status(self, engine: Engine, slot: Slot, status: RankStatus) -> None:
        _shorten(status)
        if status == slot.status:
            return
        before = slot.status
        poison_changed = status.poisoned_snapshot != before.poisoned_snapshot
        if status.update_count != before.update_count:
            engine.updated_at = time.time()
        if before.state == RANK_STATE_ASLEEP:
            engine.awake_at = time.time()
        # A copy, since a part of a message keeps the whole alive, and that can be a survey of megabytes.
        slot.status = RankStatus.FromString(status.SerializeToString())
        if poison_changed:
            if status.poisoned_snapshot:
                slot.baseline = None  # A reset that someone asked for is nothing for a watch to verify.
            self._save(slot)
        for watcher in engine.watchers:
            watcher.on_status(slot, before)
        engine.notify()

    def on_watch_event(self, engine: Engine, slot: Slot, event: WatchEvent) -> None:
        if engine.watchers and event.trigger in (WATCH_TRIGGER_START, WATCH_TRIGGER_UPDATE):
            slot.baseline, engine.baseline_id = event.status, uuid.uuid4().hex
            engine.notify()
        for watcher in engine.watchers:
            watcher.on_event(slot, event)

    def keep_house(self) -> None:
        """Called each second. Forgets the engines that have long had no ranks."""
        now = time.monotonic()
        if self._was_deaf(now):
            return
        for engine in list(self.engines.values()):
            wanted = engine.connected or engine.queue_depth or not all(one.is_guard for one in engine.watchers)
            if not wanted and now - engine.membership_changed_at > self._forget_after:
                del self.engines[engine.name]
                engine.forgotten = True
                engine.notify()
                for listener in self.listeners:
                    listener(engine, None)
                self._store.forget_engine(engine.name).add_done_callback(log_failed_write)
                log_event("engine forgotten", engine=engine.name, poisoned=engine.poisoned)

    def close(self, reason: Refusal) -> None:
        self._closed = reason
        for engine in self.engines.values():
            for slot in engine.slots.values():
                if slot.link:
                    slot.link.end(reason)

    def _was_deaf(self, now: float) -> bool:
        """After the daemon itself has been frozen, every rank seems silent until its heartbeats have been read."""
        if now - self._awake_at > _FROZEN_SECONDS:
            self._deaf_until = now + _RECLAIM_SECONDS
        self._awake_at = now
        return now < self._deaf_until

    def _holds_its_place(self, slot: Slot) -> bool:
        return slot.alive or (slot.connected and self._was_deaf(time.monotonic()))

    def _hand_over(self, engine: Engine, hello: Hello) -> None:
        """Gives the name to another group of ranks, if none of the present ones is alive."""
        remedy = "give each engine a name of its own (WEIGHBRIDGE_ENGINE)"
        if holder := next((slot for slot in engine.slots.values() if self._holds_its_place(slot)), None):
            message = f"another engine is attached as {engine.name} ({holder.process}); {remedy}"
            raise Refusal(StatusCode.ALREADY_EXISTS, message)
        if engine.name in self._reserved and time.monotonic() < self._reserved_until:
            message = f"the daemon has just started, and holds the name {engine.name} a moment for its last owner"
            raise Refusal(StatusCode.ALREADY_EXISTS, message)
        for slot in engine.slots.values():
            _displace(slot, hello)
        engine.slots = {}
        engine.rivals = {}

    def _vacate(self, engine: Engine, hello: Hello) -> int:
        """Frees the rank's place, and returns its `Slot.restarts`."""
        if (previous := engine.slots.get(hello.rank)) is None:
            return 0
        restarted = previous.hello.process_id != hello.process_id
        if restarted and self._holds_its_place(previous):
            claim = f"rank {hello.rank} is claimed by {previous.process} and by pid {hello.pid} on {hello.host}"
            # The ranks that did get in may be some of each engine's, and nothing tells which.
            if engine.world_size > 1 and (hello.process_id in engine.rivals or len(engine.rivals) < _MAX_RIVALS):
                engine.rivals[hello.process_id] = (time.monotonic() + _RIVAL_SECONDS, claim)
                engine.notify()
            raise Refusal(StatusCode.ALREADY_EXISTS, f"another engine is attached as {engine.name}: {claim}")
        _displace(previous, hello)
        return _start_of(engine, hello) if restarted else previous.restarts

    def _save(self, slot: Slot, *, alone: bool = False) -> None:
        """Nothing waits for this: an engine stays checkable on a full disk, and later writes come after it."""
        hello = Hello()
        hello.CopyFrom(slot.hello)
        hello.status.CopyFrom(slot.status)
        self._store.save_rank(StoredRank(hello, slot.restarts), alone=alone).add_done_callback(log_failed_write)

    @staticmethod
    def _membership_changed(engine: Engine, slot: Slot, event: str) -> None:
        engine.membership_changed_at = time.monotonic()
        engine.notify()
        log_event(event, engine=engine.name, rank=slot.hello.rank, host=slot.hello.host, pid=slot.hello.pid)


def _group(hello: Hello) -> tuple[str, int]:
    return hello.group_id, hello.world_size


def _start_of(engine: Engine, hello: Hello) -> int:
    """A rank that restarts counts like those that have seen as many updates, or else like no other."""
    counts = hello.status.update_count, hello.status.rearrangement_count
    others = [slot for rank, slot in engine.slots.items() if rank != hello.rank and slot.connected]
    alike = (slot for slot in others if (slot.status.update_count, slot.status.rearrangement_count) == counts)
    return next((slot.restarts for slot in alike), 1 + max(slot.restarts for slot in engine.slots.values()))


def _displace(slot: Slot, hello: Hello) -> None:
    if slot.link:
        slot.link.end(Refusal(StatusCode.ALREADY_EXISTS, f"pid {hello.pid} on {hello.host} took this stream's place"))


def _validate(hello: Hello) -> None:
    limits.check_name("the engine's name", hello.engine)
    limits.check_name("the process id", hello.process_id)
    for field in ("group_id", "kind", "model", "host", "device"):
        limits.check_name(f"`{field}`", getattr(hello, field), max_length=limits.MAX_PATH_LENGTH, required=False)
    limits.check_count("ranks in one engine", hello.world_size, limits.MAX_WORLD_SIZE)
    if not 0 <= hello.rank < hello.world_size:
        raise invalid(f"an engine of {hello.world_size} ranks has no rank {hello.rank}")
    _shorten(hello.status)
    limits.check_count("labels", len(hello.labels), limits.MAX_LABELS)
    for key, value in hello.labels.items():
        limits.check_name("a label's name", key)
        limits.check_name(f"the label {shorten(key, 50)}", value, required=False)


def _shorten(status: RankStatus) -> None:
    """A status is copied into reports and the store. Agents of the first release send whatever they are given."""
    if len(status.weight_version) > limits.MAX_NAME_LENGTH:
        status.weight_version = bounded(status.weight_version, limits.MAX_NAME_LENGTH)
    if len(status.checkpoint) > limits.MAX_PATH_LENGTH:
        status.checkpoint = ""
