"""What the two clients know about an RPC: its route, its deadline, when to try again, and what went wrong."""

import math
import random
import re
import time
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message

from weighbridge.client.errors import (
    DeadlineExceeded,
    InvalidArgument,
    Unavailable,
    Unreachable,
    WeighbridgeError,
    error_for,
)
from weighbridge.v1 import checker_pb2, fleet_pb2

DEFAULT_TIMEOUT = 120.0
LONG_TIMEOUT = 1800.0
"""For calls that may read a whole checkpoint, copy all weights, or trace a model."""
MAX_TIMEOUT = 1e9
"""gRPC overflows on larger numbers and fails the call at once, so they count as no deadline."""
DEFAULT_RETRIES = 3
FIRST_PAUSE = 0.2
MAX_PAUSE = 5.0

# How gRPC's own transport words a failure, as opposed to the daemon answering UNAVAILABLE.
_NEVER_CONNECTED = re.compile(r"failed to connect to all addresses|DNS resolution failed|errors resolving")
_OWN_DEADLINE = re.compile(r"^(Stream removed \()?Deadline Exceeded", re.IGNORECASE)
_CONNECTION_LOST = re.compile(
    r"Socket closed|Connection reset|Broken pipe|ping timeout|keepalive watchdog|GOAWAY|Stream removed|"
    r"Cancelling all calls|End of TCP stream|recvmsg|sendmsg",
    re.IGNORECASE,
)


def method_of(request: Message, *, streaming: bool) -> Any:
    """Each RPC has a request type of its own, declared in the same file as its service."""
    for service in request.DESCRIPTOR.file.services_by_name.values():
        for method in service.methods:
            if method.input_type is request.DESCRIPTOR and not method.client_streaming:
                if method.server_streaming != streaming:
                    raise TypeError(f"send a {type(request).__name__} with {'call' if streaming else 'stream'}()")
                return method
    raise TypeError(f"{type(request).__name__} is not the request of an RPC")


def bind(channel: Any, method: Any) -> Any:
    """The callable for a method, on a sync or an asyncio channel."""
    shape = channel.unary_stream if method.server_streaming else channel.unary_unary
    return shape(
        f"/{method.containing_service.full_name}/{method.name}",
        request_serializer=lambda request: request.SerializeToString(),
        response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
    )


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise InvalidArgument(f"the timeout must be a positive number of seconds, not {timeout}")
    return timeout


def _command_of(request: Message) -> Message:
    if isinstance(request, checker_pb2.RunRequest) and (field := request.WhichOneof("command")):
        command: Message = getattr(request, field)
        return command
    return request


def _default_timeout(command: Message, clients_timeout: float | None) -> float:
    if isinstance(command, checker_pb2.WatchRequest):
        return math.inf
    if clients_timeout:
        return clients_timeout
    if getattr(command, "checkpoint", None) or getattr(command, "keep_values", None):
        return LONG_TIMEOUT
    is_quick = command.DESCRIPTOR.file in (checker_pb2.DESCRIPTOR, fleet_pb2.DESCRIPTOR)
    return DEFAULT_TIMEOUT if is_quick and not isinstance(command, fleet_pb2.RepairRequest) else LONG_TIMEOUT


def _safe_to_repeat(command: Message) -> bool:
    """Whether a second try is harmless even if the first one ran, and only its answer was lost."""
    if isinstance(command, checker_pb2.ResetTensorsRequest):
        return bool(command.request_id)
    once = checker_pb2.DropSnapshotRequest | fleet_pb2.RemoveGuardRequest | fleet_pb2.DismissIncidentRequest
    return not isinstance(command, once)


@dataclass
class Attempts:
    """The tries of one call. They share one deadline."""

    address: str
    timeout: float
    deadline: float
    repeatable: bool
    retries_left: int
    pause: float

    @classmethod
    def start(
        cls, request: Message, address: str, timeout: float | None, clients_timeout: float | None, retries: int
    ) -> "Attempts":
        command = _command_of(request)
        timeout = check_timeout(timeout) or _default_timeout(command, clients_timeout)
        return cls(address, timeout, time.monotonic() + timeout, _safe_to_repeat(command), retries, FIRST_PAUSE)

    def remaining(self) -> float | None:
        return None if self.timeout > MAX_TIMEOUT else max(self.deadline - time.monotonic(), 0.0)

    def pause_or_raise(self, failure: Any) -> float:
        """Seconds to wait before trying again after a gRPC error. Raises its typed form if there is no next try."""
        error = self._typed(failure.code(), failure.details() or "")
        harmless = self.repeatable or bool(_NEVER_CONNECTED.search(failure.details() or ""))
        pause = self.pause * random.uniform(0.8, 1.2)
        in_time = time.monotonic() + 2 * pause < self.deadline
        if not (isinstance(error, Unavailable) and harmless and self.retries_left > 0 and in_time):
            raise error from None
        self.retries_left -= 1
        self.pause = min(2 * self.pause, MAX_PAUSE)
        return pause

    def stop_retrying(self) -> None:
        """A stream that has delivered an event would deliver it again."""
        self.retries_left = 0

    def _typed(self, code: grpc.StatusCode, details: str) -> WeighbridgeError:
        if code is grpc.StatusCode.UNAVAILABLE and _NEVER_CONNECTED.search(details):
            return Unreachable(f"cannot reach the daemon at {self.address}: {_why_not_connected(details)}")
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN) and _CONNECTION_LOST.search(details):
            return Unreachable(f"lost the connection to the daemon at {self.address}")
        if code is grpc.StatusCode.DEADLINE_EXCEEDED and _OWN_DEADLINE.search(details):
            return DeadlineExceeded(f"the daemon at {self.address} did not answer within {self.timeout:g} s")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return WeighbridgeError(
                f"the server at {self.address} does not know this call: it is older than this client, or no "
                f"Weighbridge daemon ({details})",
                code.name,
            )
        return error_for(code.name, details or code.name)


_CONNECT_CAUSES = {
    r"Connection refused|No such file": "nothing is listening there",
    r"DNS resolution failed|errors resolving": "the host's name does not resolve",
    r"CERTIFICATE_VERIFY_FAILED": "its TLS certificate is not signed by a trusted CA, or has expired",
    r"Hostname Verification|not in peer certificate": "its TLS certificate is for another host name",
    r"WRONG_VERSION_NUMBER": "it does not speak TLS",
    r"Socket closed|Connection reset|Broken pipe": "it closed the connection; it may want TLS or a client certificate",
}


def _why_not_connected(details: str) -> str:
    causes = (cause for pattern, cause in _CONNECT_CAUSES.items() if re.search(pattern, details))
    return next(causes, details.rpartition("last error: ")[2])
