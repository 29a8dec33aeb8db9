"""Verifies an engine against what arrived at its loader. Its ranks supply the manifest."""

from collections.abc import Awaitable, Callable

from weighbridge.server.commands import base, checks
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.incidents.coverage import Result
from weighbridge.server.judging.judge import RECEIVED, Reference
from weighbridge.v1.agent_pb2 import Command
from weighbridge.v1.checker_pb2 import WhatArrived
from weighbridge.v1.report_pb2 import Report


async def check(parts: Parts, call: Call, engine: Engine, against: Callable[[Reference], Awaitable[Result]]) -> Result:
    """`against` verifies the engine against a reference."""
    for _ in range(checks.MAX_TRIES):
        async with base.turn(engine, call):
            round_ = await checks.ask_at_one_moment(call, engine, lambda: Command(received=WhatArrived()))
        if round_.doubt or round_.problems:
            return Result(checks.conclude(Report(), engine, RECEIVED, round_))
        async with base.limited(call.deadline, "read what arrived"):
            reference = await parts.judge.received({rank: result.received for rank, result in round_.results.items()})
        result = await against(reference)
        then = {rank: status.update_count for rank, status in round_.statuses.items()}
        if all(slot.status.update_count == then.get(rank) for rank, slot in engine.connected.items()):
            return result
    return Result(checks.unchecked(engine, RECEIVED, "the engine's weights were updated during each try"))
