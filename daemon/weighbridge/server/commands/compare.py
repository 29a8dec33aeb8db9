"""Compare."""

from weighbridge.server.commands import base, checks
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.errors import Busy
from weighbridge.server.fleet.engine import Engine, held_snapshot
from weighbridge.server.incidents.coverage import Kind, Result
from weighbridge.server.limits import check_name, check_patterns
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.agent_pb2 import Command


async def compare(parts: Parts, call: Call, engine: Engine, request: pb.CompareRequest) -> pb.CompareResponse:
    check_patterns("skip", request.skip)
    check_patterns("expect_changed", request.expect_changed)
    check_name("`after_reset`", request.after_reset, required=False)
    result = await check(parts, call, engine, request)
    return pb.CompareResponse(report=await checks.record(parts, call, "compare", engine, result))


async def check(parts: Parts, call: Call, engine: Engine, request: pb.CompareRequest) -> Result:
    command = Command(compare=request)
    name = command.compare.snapshot = base.snapshot_name(request.snapshot)
    try:
        async with base.turn(engine, call):
            return await _compare(parts, call, engine, command)
    except Busy as timeout:
        return Result(checks.unchecked(engine, f"snapshot {name}", str(timeout)))


async def _compare(parts: Parts, call: Call, engine: Engine, command: Command) -> Result:
    name = command.compare.snapshot
    stored = (await parts.snapshots(engine)).get(name)
    held = any(held_snapshot(slot.status, name) for slot in engine.slots.values())
    if engine.complete and not stored and not held:
        raise base.no_such_snapshot(engine, name)

    round_ = await checks.ask_at_one_moment(call, engine, lambda: command)
    checks.raise_common_refusal(engine, round_)
    results = round_.results
    slots = {rank: answer.slot for rank, answer in round_.answers.items() if answer.code in ("", "NOT_FOUND")}
    problems = base.snapshot_problems(name, stored, slots, results)
    judged = {rank: result for rank, result in results.items() if rank not in problems}
    report = await parts.judge.merge({rank: result.report for rank, result in judged.items()})
    used = {info.id for result in judged.values() if (info := held_snapshot(result.status, name))}
    if stored and used - {stored.id}:
        report.notes.append(f"snapshot {name} is a later one than the history shows: its call did not succeed")
    request = command.compare
    made = round_.check(
        Kind.SNAPSHOT,
        identity=min(used, default=""),
        skip=frozenset(request.skip),
        expect_changed=frozenset(request.expect_changed),
        lenient=request.allow_quant_error,
    )
    return Result(checks.conclude(report, engine, f"snapshot {name}", round_, problems), made)
