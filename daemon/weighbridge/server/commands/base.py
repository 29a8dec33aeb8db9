"""What every command needs: the daemon's parts, the caller's deadline, and a way to ask an engine's ranks."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpc import StatusCode

from weighbridge.server.errors import Busy, Refusal, shorten
from weighbridge.server.fleet.engine import Engine, Slot, held_snapshot
from weighbridge.server.fleet.link import Pending
from weighbridge.server.fleet.registry import Registry
from weighbridge.server.incidents.incidents import Incidents
from weighbridge.server.incidents.runs import Runs
from weighbridge.server.judging.judge import Judge
from weighbridge.server.judging.sharing import Memo
from weighbridge.server.limits import check_name
from weighbridge.server.logs import log_crash
from weighbridge.server.store import Store, StoredSnapshot
from weighbridge.server.wording import in_one_line
from weighbridge.server.workers.progress import Progress, ignore_progress
from weighbridge.v1.agent_pb2 import Command, CommandResult
from weighbridge.v1.checker_pb2 import RANK_STATE_ASLEEP, RANK_STATE_UPDATING

DEFAULT_NAME = "default"
RECONNECT_SECONDS = 10.0
"""How long after a rank was lost, or the daemon started, commands still wait for the rank to dial."""
SETTLE_SECONDS = 5.0
"""How long a command waits for an update in progress to end on every rank."""
_ROLLBACK_WAIT_SECONDS = 3.0
_MAX_PROBLEM_BYTES = 500

OBSTACLES = {RANK_STATE_ASLEEP: "asleep", RANK_STATE_UPDATING: "in the middle of a weight update"}
NEVER_STARTED = frozenset({"CANCELLED", "DEADLINE_EXCEEDED"})
"""Error codes in a result that mean that the engine's thread never saw the command."""
REFUSALS = frozenset(
    {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED"}
)

T = TypeVar("T")


def _log_unless_refused(task: "asyncio.Task[Any]") -> None:
    if not task.cancelled() and not isinstance(task.exception(), Refusal):
        log_crash(task)


@dataclass(slots=True)
class Parts:
    registry: Registry
    store: Store
    judge: Judge
    runs: Runs
    incidents: Incidents
    default_timeout: float
    background: set["asyncio.Task[Any]"] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, T], *, quiet: bool = False) -> "asyncio.Task[T]":
        """For work that must go on when its caller has gone. The daemon waits for it before it stops.

        `quiet`: a refusal is one of its outcomes, and no crash.
        """
        task = asyncio.create_task(work)
        self.background.add(task)
        task.add_done_callback(self.background.discard)
        task.add_done_callback(_log_unless_refused if quiet else log_crash)
        return task

    async def cancel_background(self) -> None:
        for task in self.background:
            task.cancel()
        await asyncio.gather(*self.background, return_exceptions=True)

    async def snapshots(self, engine: Engine) -> dict[str, StoredSnapshot]:
        if engine.snapshots is None:
            engine.snapshots = await self.store.snapshots(engine.name)
        return engine.snapshots


@dataclass(frozen=True, slots=True)
class Call:
    caller: str
    deadline: float
    """On the monotonic clock. It leaves time to judge, store and answer before the caller's own deadline."""
    cutoff: float = math.inf
    """When judging must be over too, for the answer to arrive in time."""
    progress: Progress = ignore_progress
    shared: Memo = field(default_factory=lambda: Memo(1))
    """What the engines of one Run have in common."""

    def share(self, fraction: float, at_most: float) -> float:
        """The moment when this much of the remaining time has passed."""
        now = time.monotonic()
        return now + min(fraction * (self.deadline - now), at_most)


@dataclass(frozen=True, slots=True)
class Answer:
    slot: Slot
    result: CommandResult | None

    @property
    def code(self) -> str:
        """Empty on success."""
        if self.result is None:
            return "UNAVAILABLE"
        return (self.result.error.code or "INTERNAL") if self.result.HasField("error") else ""

    @property
    def problem(self) -> str:
        if self.result is None:
            return "did not answer before the deadline" if self.slot.connected else "disconnected before it answered"
        return shorten(self.result.error.message or self.code, _MAX_PROBLEM_BYTES)


@asynccontextmanager
async def limited(deadline: float, work: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()):
            yield
    except TimeoutError:
        raise Busy(f"the daemon could not {work} before the deadline") from None


def snapshot_name(name: str) -> str:
    return check_name("the snapshot's name", name or DEFAULT_NAME)


@asynccontextmanager
async def turn(engine: Engine, call: Call) -> AsyncIterator[None]:
    """Waits for earlier commands, and then a while for a rollback in progress and for ranks that may be dialling."""
    if engine.queue_depth:
        call.progress("waiting for earlier commands", 0, 0, "ranks")
    async with engine.turn(call.deadline):
        if engine.unsettled_reset and not engine.unsettled_reset.done():
            until = call.share(0.25, _ROLLBACK_WAIT_SECONDS)
            await asyncio.wait([engine.unsettled_reset], timeout=until - time.monotonic())
        if not engine.complete:
            call.progress("waiting for ranks to connect", len(engine.connected), engine.world_size, "ranks")
            await engine.until(lambda: engine.complete, reconnect_deadline(engine, call))
        yield


def reconnect_deadline(engine: Engine, call: Call) -> float:
    return min(call.share(0.5, RECONNECT_SECONDS), engine.membership_changed_at + RECONNECT_SECONDS)


def all_ranks(engine: Engine) -> dict[int, Slot]:
    if problem := engine.problem:
        raise Refusal(StatusCode.FAILED_PRECONDITION, f"engine {engine.name}: {problem}")
    if absent := engine.absent():
        raise Refusal(StatusCode.UNAVAILABLE, f"engine {engine.name}: {in_one_line(absent)}")
    return engine.connected


def require_ready(engine: Engine, slots: Mapping[int, Slot]) -> None:
    states = {rank: slot.status.state for rank, slot in slots.items()}
    if obstacles := {rank: OBSTACLES[state] for rank, state in states.items() if state in OBSTACLES}:
        raise Refusal(StatusCode.UNAVAILABLE, f"engine {engine.name}: {in_one_line(obstacles)}")


def submit(slots: Mapping[int, Slot], command: Command, deadline: float) -> dict[int, Pending]:
    return {rank: slot.link.submit(command, deadline) for rank, slot in slots.items() if slot.link}


async def wait_for(
    pending: Mapping[int, Pending],
    deadline: float,
    progress: Progress,
    give_up_on: Callable[[CommandResult | None], bool] = lambda result: False,
) -> None:
    """Returns when all ranks have answered, at the deadline, or at a result to give up on."""
    over = asyncio.get_running_loop().create_future()
    answered = 0

    def count(result: "asyncio.Future[CommandResult | None]") -> None:
        nonlocal answered
        answered += 1
        progress("waiting for ranks", answered, len(pending), "ranks")
        if not over.done() and (answered == len(pending) or give_up_on(result.result())):
            over.set_result(None)

    progress("waiting for ranks", 0, len(pending), "ranks")
    for command in pending.values():
        command.result.add_done_callback(count)
    try:
        if pending:
            await asyncio.wait([over], timeout=deadline - time.monotonic())
    finally:
        for command in pending.values():
            command.result.remove_done_callback(count)


async def ask(call: Call, slots: Mapping[int, Slot], command: Command) -> dict[int, Answer]:
    """Whatever has not started when this returns, or is cancelled, is withdrawn."""
    pending = submit(slots, command, call.deadline)
    try:
        await wait_for(pending, call.deadline, call.progress)
    finally:
        for waiting in pending.values():
            waiting.abandon()
    return {rank: Answer(slots[rank], waiting.result.result()) for rank, waiting in pending.items()}


def refusal_from(engine: Engine, failed: Mapping[int, Answer]) -> Refusal:
    """A rank's own refusal says more than another's silence, so it sets the code."""
    codes = [answer.code for answer in failed.values()]
    code = next((code for code in codes if code in REFUSALS or code in ("INTERNAL", "UNIMPLEMENTED")), "UNAVAILABLE")
    problems = {rank: answer.problem for rank, answer in failed.items()}
    return Refusal(StatusCode[code], f"engine {engine.name}: {in_one_line(problems)}")


def require_success(engine: Engine, answers: Mapping[int, Answer]) -> dict[int, CommandResult]:
    if failed := {rank: answer for rank, answer in answers.items() if answer.code}:
        raise refusal_from(engine, failed)
    return {rank: answer.result for rank, answer in sorted(answers.items()) if answer.result is not None}


def no_such_snapshot(engine: Engine, name: str) -> Refusal:
    held = sorted({info.name for slot in engine.connected.values() for info in slot.status.snapshots})
    hint = f"it has: {', '.join(held)}" if held else "take one first"
    return Refusal(StatusCode.NOT_FOUND, f"engine {engine.name} has no snapshot named {name} ({hint})")


def snapshot_problems(
    name: str, stored: StoredSnapshot | None, slots: Mapping[int, Slot], results: Mapping[int, CommandResult] = {}
) -> dict[int, str]:
    """Says why, for each rank that does not hold the same snapshot as the others."""
    statuses = {rank: results[rank].status if rank in results else slot.status for rank, slot in slots.items()}
    ids = {rank: info.id for rank, status in sorted(statuses.items()) if (info := held_snapshot(status, name))}
    held = list(ids.values())
    right = stored.id if stored and stored.id in held else max(dict.fromkeys(held), key=held.count, default=None)
    problems = {}
    for rank, slot in slots.items():
        if rank in ids:
            if ids[rank] != right:
                problems[rank] = f"holds another snapshot named {name} than the other ranks; take it again"
        elif stored and stored.processes[rank : rank + 1] != [slot.hello.process_id]:
            problems[rank] = f"restarted since snapshot {name} was taken"
        else:
            problems[rank] = f"does not hold snapshot {name}"
    return problems
