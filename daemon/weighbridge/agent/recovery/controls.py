"""The commands that the link's thread answers itself. They must work while the engine's thread hangs."""

import logging
import os

from weighbridge.agent.base import Identity
from weighbridge.agent.recovery.flags import SERVER_VARIABLE, Flag, folder_of
from weighbridge.agent.recovery.requests import RequestLog
from weighbridge.client.text import plain
from weighbridge.v1 import agent_pb2, checker_pb2

ACTIONS = ("quarantine", "requests")

_log = logging.getLogger("weighbridge.agent")


class Controls:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        started_by = os.environ.get(SERVER_VARIABLE) if identity.kind == "sglang" else None
        self.flag = Flag(
            folder_of(started_by or f"{identity.engine} {identity.group_id}"), identity.engine, identity.rank
        )
        self.requests = RequestLog()

    def answer(self, command: agent_pb2.Command) -> agent_pb2.CommandResult:
        result = agent_pb2.CommandResult(id=command.id)
        if command.HasField("requests"):
            result.requests.CopyFrom(self.requests.since(command.requests))
            return result
        asked, identity = command.quarantine, self._identity
        if asked.id and not (identity.allow_quarantine or (asked.for_repair and identity.allow_reset) or self.flag.id):
            error = checker_pb2.CommandError(code="PERMISSION_DENIED", message="it has not consented to quarantine")
            return agent_pb2.CommandResult(id=command.id, error=error)
        before = self.flag.id
        try:
            self.flag.put_up(asked.id) if asked.id else self.flag.take_down()
        except OSError as failure:
            error = checker_pb2.CommandError(code="INTERNAL", message=plain(f"cannot write its flag: {failure}"))
            return agent_pb2.CommandResult(id=command.id, error=error)
        if asked.id and not before:
            _log.warning("Weighbridge has put this engine in quarantine: %s", plain(asked.reason) or "no reason given")
        elif before and not asked.id:
            _log.warning("Weighbridge has released this engine from quarantine")
        result.quarantine.released_locally = bool(asked.id) and not self.flag.is_up
        return result
