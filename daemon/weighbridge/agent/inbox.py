"""Commands that wait for the engine's next safe point."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from weighbridge.v1 import agent_pb2, checker_pb2

MAX_QUEUED = 64

Reply = Callable[[agent_pb2.CommandResult], None]


@dataclass
class Queued:
    command: agent_pb2.Command
    reply: Reply
    """Answers on the stream that brought the command, and on no later one: ids are unique only within a stream."""
    withdrawn: bool = False
    """It was cancelled after it had started, or its stream has ended."""

    @property
    def is_late(self) -> bool:
        return self.command.deadline_ns <= time.monotonic_ns()

    @property
    def lacks_lease(self) -> bool:
        return 0 < self.command.lease_ns <= time.monotonic_ns()

    def give_up(self, code: str, message: str) -> None:
        error = checker_pb2.CommandError(code=code, message=message)
        self.reply(agent_pb2.CommandResult(id=self.command.id, error=error))


class Inbox:
    """Filled by the link's thread and drained, in order, by the engine's."""

    def __init__(self) -> None:
        self._queue: dict[int, Queued] = {}
        self._started: Queued | None = None
        """The latest that was taken. A check may still be running, in slices."""
        self._changed = threading.Condition()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def __len__(self) -> int:
        return len(self._queue)

    def put(self, queued: Queued) -> None:
        with self._changed:
            self.expire()
            if len(self._queue) >= MAX_QUEUED:
                queued.give_up("RESOURCE_EXHAUSTED", f"{MAX_QUEUED} commands are waiting for the engine's thread")
                return
            self._queue[queued.command.id] = queued
            self._changed.notify_all()

    def renew(self, command_id: int, lease_ns: int) -> None:
        with self._changed:
            if queued := self._queue.get(command_id) or self._if_started(command_id):
                queued.command.lease_ns = lease_ns
                self._changed.notify_all()

    def cancel(self, command_id: int) -> None:
        with self._changed:
            if queued := self._queue.pop(command_id, None):
                queued.give_up("CANCELLED", "cancelled before it started")
                self._changed.notify_all()
            elif queued := self._if_started(command_id):
                queued.withdrawn = True

    def clear(self) -> None:
        with self._changed:
            self._queue.clear()
            if self._started:
                self._started.withdrawn, self._started = True, None

    def expire(self) -> None:
        with self._changed:
            for queued in [queued for queued in self._queue.values() if queued.is_late]:
                del self._queue[queued.command.id]
                queued.give_up("DEADLINE_EXCEEDED", "the engine reached no safe point before the deadline")

    def wait(self, seconds: float) -> None:
        """Returns once a command may start, or after `seconds`."""
        with self._changed:
            self._changed.wait_for(self._next, seconds)

    def take(self) -> Queued | None:
        """The oldest command, if it may start now."""
        with self._changed:
            if queued := self._next():
                self._started = self._queue.pop(queued.command.id)
            return queued

    def _if_started(self, command_id: int) -> Queued | None:
        return self._started if self._started and self._started.command.id == command_id else None

    def _next(self) -> Queued | None:
        self.expire()
        oldest = next(iter(self._queue.values()), None)
        # A lapsed lease holds back the later commands too, to keep their order.
        return None if oldest and oldest.lacks_lease else oldest
