"""The daemon's end of one rank's stream: its queue of messages, its clock, and the commands that await an answer."""

import asyncio
import itertools
import time
from collections import deque

from grpc import StatusCode

from weighbridge.server.errors import Refusal
from weighbridge.server.limits import MAX_UNANSWERED_COMMANDS
from weighbridge.v1.agent_pb2 import AttachResponse, Cancel, Command, CommandResult, Renew
from weighbridge.v1.checker_pb2 import CommandError

LEASE_SECONDS = 2.5
_RENEW_SECONDS = 0.5
_CLOCK_READINGS = 4
_LEASED_ACTIONS = frozenset({"snapshot", "drop_snapshot", "reset_tensors", "restore", "repair"})


class Link:
    def __init__(self, clock_ns: int) -> None:
        self.ended: Refusal | None = None
        self._offsets_ns: deque[int] = deque(maxlen=_CLOCK_READINGS)
        self._outbox: deque[AttachResponse] = deque()
        self._has_news = asyncio.Event()
        self._has_ended = asyncio.Event()
        self._pending: dict[int, Pending] = {}
        self._ids = itertools.count(1)
        self.heard(clock_ns)

    def heard(self, clock_ns: int) -> None:
        self.heard_at = time.monotonic()
        self._offsets_ns.append(clock_ns - time.monotonic_ns())

    def on_agent_clock(self, moment: float) -> int:
        """A reading that was held up understates the offset, so the largest recent one is nearest and still safe."""
        return int(moment * 1e9) + max(self._offsets_ns)

    def send(self, message: AttachResponse) -> None:
        if self.ended is not None:
            return
        self._outbox.append(message)
        self._has_news.set()
        if len(self._outbox) > MAX_UNANSWERED_COMMANDS:
            self.end(Refusal(StatusCode.RESOURCE_EXHAUSTED, "the rank has stopped reading its stream"))

    async def next_message(self) -> AttachResponse:
        while not self._outbox:
            self._has_news.clear()
            await self._has_news.wait()
        return self._outbox.popleft()

    async def wait_until_ended(self) -> None:
        await self._has_ended.wait()

    def submit(self, command: Command, deadline: float) -> "Pending":
        message = AttachResponse(command=command)
        message.command.id = next(self._ids)
        message.command.deadline_ns = self.on_agent_clock(deadline)
        pending = Pending(self, message.command.id)
        if self.ended is not None:
            pending.result.set_result(None)
            return pending
        self._pending[pending.id] = pending
        if command.WhichOneof("action") in _LEASED_ACTIONS:
            message.command.lease_ns = pending.lease()
        self.send(message)
        return pending

    def resolve(self, command_id: int, result: CommandResult | None) -> None:
        if pending := self._pending.pop(command_id, None):
            pending.stop_renewing()
            pending.result.set_result(result)

    def recall(self, command_id: int) -> None:
        """A command that is still in the outbox is simply never sent."""
        for index, message in enumerate(self._outbox):
            if message.command.id == command_id:
                del self._outbox[index]
                error = CommandError(code="CANCELLED", message="the command was withdrawn")
                self.resolve(command_id, CommandResult(id=command_id, error=error))
                return
        self.send(AttachResponse(cancel=Cancel(id=command_id)))

    def end(self, reason: Refusal) -> None:
        if self.ended is None:
            self.ended = reason
            self._outbox.clear()
            self._has_ended.set()
            for command_id in list(self._pending):
                self.resolve(command_id, None)


class Pending:
    """A command on its way. `result` resolves to None if the stream ends first; never cancel it."""

    def __init__(self, link: Link, command_id: int) -> None:
        self.id = command_id
        self.result: asyncio.Future[CommandResult | None] = asyncio.get_running_loop().create_future()
        self._link = link
        self._renewal: asyncio.TimerHandle | None = None
        self._withdrawn = False

    def lease(self) -> int:
        """Returns the end of a lease that begins now, and arranges for the next."""
        self._renewal = asyncio.get_running_loop().call_later(_RENEW_SECONDS, self._renew)
        return self._link.on_agent_clock(time.monotonic() + LEASE_SECONDS)

    def stop_renewing(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            self._renewal = None

    def withdraw(self) -> None:
        """Keeps the command from starting. If it has started, `result` still tells how it ended."""
        if not self.result.done() and not self._withdrawn:
            self._withdrawn = True
            self.stop_renewing()
            self._link.recall(self.id)

    def abandon(self) -> None:
        """Withdraws the command, and stops waiting for its result."""
        self.withdraw()
        self._link.resolve(self.id, None)

    def _renew(self) -> None:
        self._link.send(AttachResponse(renew=Renew(id=self.id, lease_ns=self.lease())))
