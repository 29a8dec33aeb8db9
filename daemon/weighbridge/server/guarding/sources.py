"""For a repair: what says which weights are right, and where right values can be had."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from grpc import StatusCode

from weighbridge.server.commands import base, verify
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.commands.reset import shared_snapshot
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.incidents.coverage import Result
from weighbridge.server.judging.judge import Reference
from weighbridge.v1.agent_pb2 import Command, RepairCommand
from weighbridge.v1.checker_pb2 import WhatArrived
from weighbridge.v1.fleet_pb2 import RepairRequest

_CHECKPOINT_ROUNDS = 2
"""What an engine derived from a wrong tensor shows as wrong only once that tensor is right."""


@dataclass(frozen=True, slots=True)
class Wrong:
    """The tensors to rewrite."""

    names: list[str]
    cut: bool
    """There are more than these."""


@dataclass(frozen=True, slots=True)
class Source:
    label: str
    snapshot: str = ""
    checkpoint: str = ""


class Sources:
    def __init__(self, parts: Parts, call: Call, engine: Engine, request: RepairRequest) -> None:
        self._parts, self._call, self._engine, self._request = parts, call, engine, request
        self.truth: Reference | None = None
        self._is_assumed = False
        """Nothing says that the truth is of the engine's version, but that a person has named it."""

    async def find_truth(self, run: str, named_before: str) -> None:
        """In a watch's order. `named_before` is a checkpoint that the engine has failed against, if one may serve."""
        engine, statuses = self._engine, [slot.status for slot in self._engine.slots.values()]
        if engine.weight_version and not any(status.unversioned_update for status in statuses):
            self.truth = await verify.published(self._parts, run, engine.weight_version)
        if self.truth is None and (loaded := self._loaded()):
            with suppress(Refusal):
                checkpoint = await self._read(loaded)
                self.truth = None if checkpoint.changed_since_loaded(statuses) else checkpoint
        if self.truth is None:
            async with base.turn(engine, self._call):
                answers = await base.ask(self._call, base.all_ranks(engine), Command(received=WhatArrived()))
            if not any(answer.code for answer in answers.values()):
                results = base.require_success(engine, answers)
                self.truth = await self._parts.judge.received({rank: one.received for rank, one in results.items()})
        if self.truth is None and (named := self._request.checkpoint or named_before):
            self.truth, self._is_assumed = await self._read(named), True

    async def verify(self, options: verify.Options) -> Result | None:
        return await verify.check(self._parts, self._call, self._engine, self.truth, options) if self.truth else None

    async def candidates(self) -> AsyncIterator[Source]:
        """Kept values come first: they hold all that the engine made of the checkpoint, and are at hand."""
        request, engine = self._request, self._engine
        if request.snapshot:
            if not (await shared_snapshot(self._parts, engine, engine.connected, request.snapshot)).keep_values:
                raise Refusal(StatusCode.FAILED_PRECONDITION, f"snapshot {request.snapshot} kept no values")
            yield Source(f"snapshot {request.snapshot}", snapshot=request.snapshot)
            return
        for info in () if request.checkpoint else engine.to_proto().snapshots:
            if info.keep_values:
                yield Source(f"snapshot {info.name}", snapshot=info.name)
        assumed = self.truth.checkpoint if self.truth and self._is_assumed else ""
        if checkpoint := request.checkpoint or self._loaded() or assumed:
            for _ in range(_CHECKPOINT_ROUNDS):
                yield Source(f"checkpoint {checkpoint}", checkpoint=checkpoint)

    async def command(self, source: Source, wrong: Wrong) -> RepairCommand:
        """Raises if the source cannot be shown to be of the engine's version. The ranks judge a snapshot's."""
        if source.snapshot:
            return RepairCommand(snapshot=source.snapshot)
        if self.truth is None:
            raise _other_version(f"nothing shows that {source.label} holds the engine's version")
        judge, checkpoint = self._parts.judge, await self._read(source.checkpoint)
        if self._is_assumed and (wrong.cut or 2 * len(wrong.names) > (await judge.measure(checkpoint.manifest))[0]):
            raise _other_version(f"most tensors differ from {source.label}, so it is of another version")
        outdated = await judge.outdated(checkpoint, self.truth)
        if outdated and wrong.cut:
            raise _other_version(f"{source.label} is of another version than {self.truth.label}")
        plan = await judge.plan(checkpoint, ())
        return RepairCommand(plan=plan, tensors=wrong.names, everything=wrong.cut, outdated=outdated)

    def _loaded(self) -> str:
        loaded = {slot.status.checkpoint for slot in self._engine.slots.values()}
        return loaded.pop() if len(loaded) == 1 else ""

    async def _read(self, checkpoint: str) -> Reference:
        async with base.limited(self._call.deadline, "read the checkpoint"):
            return await self._parts.judge.read_checkpoint(checkpoint, self._call.progress)


def _other_version(message: str) -> Refusal:
    return Refusal(StatusCode.FAILED_PRECONDITION, message)
