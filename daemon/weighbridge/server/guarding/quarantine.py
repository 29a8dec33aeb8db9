"""Which engines are out of service. The store says what should be, and the ranks are told until it is so."""

import asyncio
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum

import msgspec
from grpc import StatusCode

from weighbridge.server.commands import base
from weighbridge.server.commands.base import Answer, Call, Parts
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine, Slot
from weighbridge.server.incidents.incident import Incident
from weighbridge.server.logs import log_crash, log_event, log_failed_write
from weighbridge.server.store import Entry
from weighbridge.server.wording import in_one_line, name_ranks
from weighbridge.v1.agent_pb2 import Command, QuarantineCommand

_CONFIRM_SECONDS = 2.0
"""Between looks at whether an operator has released the engine on its own host."""
_WAIT_SECONDS = 5.0


class Holder(IntEnum):
    """A later one takes a quarantine over from an earlier one. All but an operator's end with the incident."""

    REPAIR = 1
    GUARD = 2
    OPERATOR = 3


class Quarantine(msgspec.Struct):
    id: str
    """Empty once it has ended. The row stays, so that a rank which missed the end is not taken at its word."""
    holder: Holder = Holder.OPERATOR
    reason: str = ""

    @property
    def command(self) -> Command:
        for_repair = self.holder is Holder.REPAIR
        return Command(quarantine=QuarantineCommand(id=self.id, reason=self.reason, for_repair=for_repair))


def unwilling(engine: Engine) -> list[int]:
    return [rank for rank, slot in engine.slots.items() if not slot.hello.allow_quarantine]


def require_consent(engine: Engine) -> None:
    if ranks := unwilling(engine):
        raise Refusal(
            StatusCode.PERMISSION_DENIED,
            f"engine {engine.name} has not consented to quarantine ({name_ranks(ranks)}); "
            "start it with WEIGHBRIDGE_ALLOW_QUARANTINE=1, or attach(allow_quarantine=True)",
        )


class Quarantines:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._known: dict[str, Quarantine] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._held_for: dict[str, Incident] = {}
        """The release is the last thing that is done for an incident, and comes after it has closed."""
        parts.registry.listeners.append(self._on_rank)

    def __contains__(self, engine: str) -> bool:
        return self.holder(engine) is not None

    def holder(self, engine: str) -> Holder | None:
        known = self._known.get(engine)
        return known.holder if known and known.id else None

    async def load(self) -> None:
        for name, stored in (await self._parts.store.fleet.quarantines()).items():
            if engine := self._parts.registry.engines.get(name):
                self._known[name] = msgspec.json.decode(stored, type=Quarantine)
                self._keep(engine)

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def begin(self, engine: Engine, holder: Holder, caller: str, reason: str) -> "asyncio.Future[None]":
        """It counts at once. The future ends when every rank has confirmed it, and raises if one has not."""
        was = self.holder(engine.name)
        if is_new := was is None or was < holder:
            own_id = self._known[engine.name].id if was else uuid.uuid4().hex
            self._known[engine.name] = Quarantine(own_id, holder, reason)
        return self._parts.spawn(self._announce(engine, caller, is_new), quiet=True)

    async def end(self, engine: Engine, caller: str, reason: str, *, overrules: bool = False) -> list[int]:
        """Returns the ranks that have not confirmed it. `overrules`: no guard may act on the open incident again."""
        was_held = engine.name in self
        incidents = self._parts.incidents
        if overrules and (incident := incidents.open.get(engine.name)):
            incident.state.released = True
            incidents.save(incident)  # First: a daemon that dies now must not begin it again.
        self._known[engine.name] = Quarantine("")
        if was_held:
            await self._record(engine, "released", caller, reason)
        # Not withdrawn at the deadline: a frozen rank is to find it when it wakes.
        pending = base.submit(engine.connected, self._known[engine.name].command, time.monotonic() + _WAIT_SECONDS)
        if pending:
            await asyncio.wait([one.result for one in pending.values()], timeout=_WAIT_SECONDS)
        results = {rank: one.result.result() for rank, one in pending.items() if one.result.done()}
        confirmed = {rank for rank, result in results.items() if result and result.HasField("quarantine")}
        engine.notify()
        return sorted(set(range(engine.world_size)) - confirmed) if was_held else []

    async def end_if_mended(self, engine: Engine) -> None:
        if self.holder(engine.name) in (Holder.GUARD, Holder.REPAIR) and engine.name not in self._parts.incidents.open:
            await self.end(engine, "daemon", "its incident has closed")

    async def _announce(self, engine: Engine, caller: str, is_new: bool) -> None:
        if is_new and engine.name in self:
            await self._record(engine, "quarantined", caller, self._known[engine.name].reason)
        self._keep(engine)
        answers = await self._tell(engine)
        if problems := engine.absent() | {rank: answer.problem for rank, answer in answers.items() if answer.code}:
            message = f"engine {engine.name} is to be quarantined, and has not confirmed it ({in_one_line(problems)})"
            raise Refusal(StatusCode.UNAVAILABLE, f"{message}. It will be told until it has, or is released")

    async def _record(self, engine: Engine, kind: str, caller: str, reason: str) -> None:
        """A full disk must keep no wrong engine in service, and no right one out of it."""
        parts, summary = self._parts, f"{kind}: {reason}" if reason else kind
        log_event(kind, logging.WARNING, engine=engine.name, caller=caller, reason=reason)
        incident = parts.incidents.open.get(engine.name) or self._held_for.pop(engine.name, None)
        self._save(engine)
        with suppress(Refusal):
            await parts.store.add(Entry("quarantine", engine.name, caller, summary))
        if incident:
            incident.add_event(kind, caller, reason)
            await parts.incidents.saved(incident)

    def _save(self, engine: Engine) -> None:
        stored = msgspec.json.encode(self._known[engine.name])
        self._parts.store.fleet.save_quarantine(engine.name, stored).add_done_callback(log_failed_write)

    async def _tell(self, engine: Engine) -> Mapping[int, Answer]:
        if (known := self._known.get(engine.name)) is None:
            return {}
        answers = await base.ask(Call("daemon", time.monotonic() + _WAIT_SECONDS), engine.connected, known.command)
        released = any(answer.result and answer.result.quarantine.released_locally for answer in answers.values())
        if released and self._known.get(engine.name) is known:
            await self.end(engine, "an operator on its host", "`release --local`", overrules=True)
        return answers

    def _keep(self, engine: Engine) -> None:
        if engine.name in self and (incident := self._parts.incidents.open.get(engine.name)):
            self._held_for[engine.name] = incident
        if engine.name in self and engine.name not in self._tasks:
            task = self._tasks[engine.name] = asyncio.create_task(self._confirm_while_held(engine))
            task.add_done_callback(log_crash)

    async def _confirm_while_held(self, engine: Engine) -> None:
        try:
            while engine.name in self and not engine.forgotten:
                await engine.until(
                    lambda: engine.name not in self._parts.incidents.open and self._is_ours(engine),
                    time.monotonic() + _CONFIRM_SECONDS,
                )
                await self.end_if_mended(engine)
                if engine.name in self:
                    await self._tell(engine)
        finally:
            del self._tasks[engine.name]
            self._held_for.pop(engine.name, None)

    def _is_ours(self, engine: Engine) -> bool:
        return self.holder(engine.name) is not Holder.OPERATOR

    def _on_rank(self, engine: Engine, slot: Slot | None) -> None:
        if slot is None:
            self._known.pop(engine.name, None)
            return
        if engine.name not in self._known and slot.hello.quarantine_id:
            # The store was lost, or the engine was forgotten. It may be half repaired, so a person must release it.
            self._known[engine.name] = Quarantine(slot.hello.quarantine_id, reason="it attached in quarantine")
            self._save(engine)
        if (known := self._known.get(engine.name)) and slot.link and known.id != slot.hello.quarantine_id:
            slot.link.submit(known.command, time.monotonic() + _WAIT_SECONDS)
        self._keep(engine)
