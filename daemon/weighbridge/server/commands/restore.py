"""Restore."""

import asyncio
import logging
import time
from collections.abc import Mapping

from grpc import StatusCode

from weighbridge.client.errors import UNSTORED_RESTORE
from weighbridge.server.commands import base
from weighbridge.server.commands.base import Answer, Call, Parts
from weighbridge.server.commands.reset import require_consent, shared_snapshot
from weighbridge.server.errors import Refusal
from weighbridge.server.fleet.engine import Engine, Slot
from weighbridge.server.fleet.link import Pending
from weighbridge.server.logs import log_event
from weighbridge.server.store import Entry
from weighbridge.server.wording import in_one_line
from weighbridge.server.workers.progress import ignore_progress
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.agent_pb2 import Command

_LATE_SECONDS = 3600.0


async def restore(parts: Parts, call: Call, engine: Engine, request: pb.RestoreRequest) -> pb.RestoreResponse:
    name = base.snapshot_name(request.snapshot)
    async with base.turn(engine, call):
        slots, left_out = await _choose_ranks(parts, engine, name)
        pending = base.submit(slots, Command(restore=pb.RestoreRequest(snapshot=name)), call.deadline)
        try:
            await base.wait_for(pending, call.deadline, call.progress)
        except asyncio.CancelledError:
            parts.spawn(_audit_when_over(parts, call, engine, name, slots, pending, left_out))
            raise
        finally:
            for command in pending.values():
                command.withdraw()

        answers = _answers(slots, pending)
        failed = {rank: answer for rank, answer in answers.items() if answer.code}
        if failed or left_out:
            audit = parts.spawn(_audit_when_over(parts, call, engine, name, slots, pending, left_out))
            if all(command.result.done() for command in pending.values()):
                await asyncio.shield(audit)
            if len(failed) == len(answers):
                raise base.refusal_from(engine, failed)
            raise Refusal(StatusCode.ABORTED, f"engine {engine.name}: {_fates(answers, left_out)}")

        written = [result.written for result in base.require_success(engine, answers).values()]
        tensors, size = sum(each.tensors for each in written), sum(each.bytes for each in written)
        try:
            await _audit(parts, call, engine, f"restored snapshot {name}: {tensors:,} tensors, {size:,} bytes")
        except Refusal as refusal:
            raise Refusal(refusal.code, f"{UNSTORED_RESTORE}{refusal}") from None
    return pb.RestoreResponse(engine=engine.name, tensors=tensors, bytes=size)


async def _choose_ranks(parts: Parts, engine: Engine, name: str) -> tuple[dict[int, Slot], dict[int, str]]:
    """A healthy engine is restored whole or not at all. Of a poisoned one, every rank that can be mended is."""
    slots, left_out = engine.connected, {}
    if engine.poisoned and not engine.problem:
        stored = (await parts.snapshots(engine)).get(name)
        left_out = engine.absent() | base.snapshot_problems(name, stored, slots)
        slots = {rank: slot for rank, slot in slots.items() if rank not in left_out}
    if not (engine.poisoned and slots) or engine.problem:
        slots, left_out = base.all_ranks(engine), {}
        base.require_ready(engine, slots)
    require_consent(engine, slots)
    if not (await shared_snapshot(parts, engine, slots, name)).keep_values:
        message = f"snapshot {name} of engine {engine.name} kept no values; reload the weights instead"
        raise Refusal(StatusCode.FAILED_PRECONDITION, message)
    return slots, left_out


def _answers(slots: Mapping[int, Slot], pending: Mapping[int, Pending]) -> dict[int, Answer]:
    return {
        rank: Answer(slots[rank], command.result.result() if command.result.done() else None)
        for rank, command in pending.items()
    }


def _fates(answers: Mapping[int, Answer], left_out: Mapping[int, str]) -> str:
    fates = {rank: answer.problem if answer.code else "restored" for rank, answer in answers.items()}
    return in_one_line(fates | {rank: f"not restored ({why})" for rank, why in left_out.items()})


async def _audit_when_over(
    parts: Parts,
    call: Call,
    engine: Engine,
    name: str,
    slots: Mapping[int, Slot],
    pending: Mapping[int, Pending],
    left_out: Mapping[int, str],
) -> None:
    await base.wait_for(pending, time.monotonic() + _LATE_SECONDS, ignore_progress)
    answers = _answers(slots, pending)
    if any(answer.result is None or answer.code in ("", "INTERNAL") for answer in answers.values()):
        await _audit(parts, call, engine, f"restore of snapshot {name}: {_fates(answers, left_out)}")


async def _audit(parts: Parts, call: Call, engine: Engine, summary: str) -> None:
    log_event("restore", logging.WARNING, engine=engine.name, caller=call.caller, summary=summary)
    await parts.store.add(Entry("restore", engine.name, call.caller, summary))
