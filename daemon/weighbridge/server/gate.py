"""Stands before every RPC: it checks rights, counts calls, turns refusals into status codes, and drains."""

import asyncio
import inspect
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from weighbridge.server.access import Access, Caller, Right
from weighbridge.server.errors import Refusal, invalid
from weighbridge.server.limits import MAX_CONCURRENT_CALLS, check_count
from weighbridge.server.logs import log_event

_HEALTH = "grpc.health.v1.Health"
_CHECKER = "weighbridge.v1.WeightCheckerService"
_FLEET = "weighbridge.v1.FleetService"

# By method, or else by service. None: the method looks at its request to decide. What is not here is refused.
RIGHTS: dict[str, Right | None] = {
    f"{_CHECKER}/ListEngines": Right.READ,
    f"{_CHECKER}/DescribeEngine": Right.READ,
    f"{_CHECKER}/ListHistory": Right.READ,
    f"{_CHECKER}/Compare": Right.READ,
    f"{_CHECKER}/Verify": Right.READ,
    f"{_CHECKER}/VerifyReplicas": Right.READ,
    f"{_CHECKER}/Watch": Right.READ,
    f"{_CHECKER}/Snapshot": Right.WRITE,
    f"{_CHECKER}/DropSnapshot": Right.WRITE,
    f"{_CHECKER}/PublishManifest": Right.WRITE,
    f"{_CHECKER}/ResetTensors": Right.RESET,
    f"{_CHECKER}/Restore": Right.RESET,
    f"{_CHECKER}/Run": None,
    f"{_FLEET}/ListGuards": Right.READ,
    f"{_FLEET}/GetStatus": Right.READ,
    f"{_FLEET}/ListIncidents": Right.READ,
    f"{_FLEET}/AddGuard": Right.WRITE,
    f"{_FLEET}/RemoveGuard": Right.WRITE,
    f"{_FLEET}/DismissIncident": Right.WRITE,
    f"{_FLEET}/Quarantine": Right.QUARANTINE,
    f"{_FLEET}/Release": Right.QUARANTINE,
    f"{_FLEET}/Repair": Right.RESET,
    "weighbridge.v1.AgentService": Right.ATTACH,
    "weighbridge.v1.TensorCastService": Right.READ,
    "grpc.reflection.v1alpha.ServerReflection": Right.READ,
}

STOPPING = "the daemon is stopping"
_REPEAT_SECONDS = 60.0


@dataclass(eq=False, slots=True)
class _OpenCall:
    """Who was let in, and for what, so that the question can be asked again when the callers change."""

    method: str
    caller: Caller
    authorization: str | None
    certificate_names: list[str]
    rights_used: set[Right] = field(default_factory=set)
    interruption: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    ended_by: Refusal | None = None

    def require(self, right: Right, action: str) -> None:
        self.caller.require(right, action)
        self.rights_used.add(right)

    def end(self, reason: Refusal) -> None:
        if self.ended_by is None:
            self.ended_by = reason
            self.interruption.reschedule(0)


_call: ContextVar[_OpenCall] = ContextVar("call")


def current_caller() -> Caller:
    return _call.get().caller


def require_right_of(method: str) -> None:
    right = RIGHTS[f"{_CHECKER}/{method}"]
    assert right is not None
    _call.get().require(right, method)


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access | None) -> None:
        self._access = access
        self.draining = False
        self.calls: Counter[tuple[str, str]] = Counter()
        self._in_flight: set[_OpenCall] = set()
        self._endless: set[_OpenCall] = set()
        """The streams that have no end of their own, which a drain does not wait for."""
        self._logged: set[str] = set()
        self._logged_until = 0.0
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def cut_short(self) -> None:
        """Cancels the calls in flight, and tells their callers why."""
        for call in self._in_flight:
            call.end(Refusal(StatusCode.UNAVAILABLE, f"{STOPPING}, and the call did not end in time"))

    def change_access(self, access: Access) -> None:
        """Also ends each open call that would now be refused: a watch or an agent's stream can last for weeks."""
        self._access = access
        for call in self._in_flight | self._endless:
            try:
                caller = access.identify(call.authorization, call.certificate_names)
                for right in call.rights_used:
                    caller.require(right, call.method)
            except Refusal as refusal:
                call.end(refusal)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        if (handler := self._handlers.get(path)) is None:
            handler = await continuation(handler_call_details)
            if handler is None or path.startswith(f"/{_HEALTH}/"):
                return handler
            handler = self._handlers[path] = self._wrap(path, handler)
        return handler

    def _wrap(self, path: str, handler: Any) -> grpc.RpcMethodHandler:
        """Every method is served as a stream, so that a caller is admitted before a byte of its request is read."""
        service, _, method = path[1:].partition("/")
        behaviour = handler.unary_unary or handler.unary_stream or handler.stream_stream

        async def serve(requests: Any, context: grpc.aio.ServicerContext) -> None:
            # A refusal cannot be sent on a call that its caller, or gRPC's limit on size, has just ended.
            with suppress(grpc.aio.InternalError):
                await answer(requests, context)

        async def answer(requests: Any, context: grpc.aio.ServicerContext) -> None:
            async with self._admitted(service, method, context, endless=handler.request_streaming):
                request = requests if handler.request_streaming else await _read(context, handler.request_deserializer)
                outcome = behaviour(request, context)
                if inspect.isasyncgen(outcome):
                    async with aclosing(outcome):
                        async for response in outcome:
                            await context.write(response)
                elif (response := await outcome) is not None:
                    await context.write(response)

        deserializer = handler.request_deserializer if handler.request_streaming else None
        return grpc.stream_stream_rpc_method_handler(serve, deserializer, handler.response_serializer)

    @asynccontextmanager
    async def _admitted(
        self, service: str, method: str, context: grpc.aio.ServicerContext, *, endless: bool
    ) -> AsyncIterator[None]:
        call, code = None, StatusCode.OK
        try:
            call = self._identify(method, context)
            if right := RIGHTS[key if (key := f"{service}/{method}") in RIGHTS else service]:
                call.require(right, method)
            _call.set(call)
            # Agents may attach during a drain, since the commands that are draining need them.
            if not endless:
                self._require_room()
            async with _held(call, self._endless if endless else self._in_flight):
                yield
        except Refusal as refusal:
            code = refusal.code
            name = call.caller.name if call else context.peer()
            if not (endless and self._was_just_logged(refusal)):
                log_event("refused", method=method, caller=name, code=code.name, error=refusal.message)
            await context.abort(code, refusal.message)
        except grpc.aio.AbortError:
            code = context.code() or StatusCode.UNKNOWN
            raise
        except asyncio.CancelledError:
            code = StatusCode.CANCELLED
            raise
        except grpc.aio.BaseError:
            code = StatusCode.CANCELLED  # A write found the caller gone.
        except Exception as error:
            code = StatusCode.INTERNAL
            log_event("a call failed", logging.ERROR, exc_info=True, method=method)
            await context.abort(code, f"the daemon failed with {type(error).__name__}; its log says why")
        finally:
            self.calls[method, code.name] += 1

    def _require_room(self) -> None:
        if self.draining:
            raise Refusal(StatusCode.UNAVAILABLE, STOPPING)
        check_count("calls at once", self.in_flight + 1, MAX_CONCURRENT_CALLS)

    def _was_just_logged(self, refusal: Refusal) -> bool:
        """A refused agent dials again every second or two, for as long as it lives."""
        if time.monotonic() >= self._logged_until:
            self._logged, self._logged_until = set(), time.monotonic() + _REPEAT_SECONDS
        repeated = refusal.message in self._logged
        self._logged.add(refusal.message)
        return repeated

    def _identify(self, method: str, context: grpc.aio.ServicerContext) -> _OpenCall:
        names = _certificate_names(context)
        if self._access is None:
            return _OpenCall(method, Caller(next(iter(names), context.peer())), None, names)
        metadata: Any = context.invocation_metadata() or ()
        authorization = next((value for key, value in metadata if key == "authorization"), None)
        return _OpenCall(method, self._access.identify(authorization, names), authorization, names)


@asynccontextmanager
async def _held(call: _OpenCall, among: set[_OpenCall]) -> AsyncIterator[None]:
    among.add(call)
    try:
        async with call.interruption:
            yield
    except TimeoutError:
        if call.ended_by is None:
            raise
        raise call.ended_by from None
    finally:
        among.discard(call)


def _certificate_names(context: grpc.aio.ServicerContext) -> list[str]:
    properties = context.auth_context()
    names = [*properties.get("x509_common_name", ()), *properties.get("x509_subject_alternative_name", ())]
    return [name.decode(errors="replace") for name in names]


async def _read(context: grpc.aio.ServicerContext, deserialise: Callable[[bytes], Any]) -> Any:
    body = await context.read()
    if not isinstance(body, bytes):
        raise invalid("the call holds no request")
    try:
        return deserialise(body)
    except DecodeError as error:
        raise invalid(f"the request cannot be read: {error}") from None
