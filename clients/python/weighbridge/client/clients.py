"""The blocking and the asyncio client. They share every call's description, and differ only in how they wait."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from weighbridge.client import checker_calls, estimator_calls, fleet_calls, rpcs
from weighbridge.client.binding import Call, Streaming, Unary
from weighbridge.client.channel import dial
from weighbridge.client.endpoint import Endpoint, Tls
from weighbridge.client.errors import FailedPrecondition
from weighbridge.client.streams import AsyncStream, Stream


class _BaseClient:
    list_engines = Unary(checker_calls.list_engines)
    describe_engine = Unary(checker_calls.describe_engine)
    snapshot = Unary(checker_calls.snapshot)
    drop_snapshot = Unary(checker_calls.drop_snapshot)
    reset_tensors = Unary(checker_calls.reset_tensors)
    restore = Unary(checker_calls.restore)
    compare = Unary(checker_calls.compare)
    verify = Unary(checker_calls.verify)
    verify_replicas = Unary(checker_calls.verify_replicas)
    publish_manifest = Unary(checker_calls.publish_manifest)
    list_history = Unary(checker_calls.list_history)
    get_record = Unary(checker_calls.get_record)
    run = Streaming(checker_calls.run)
    watch = Streaming(checker_calls.watch)

    add_guard = Unary(fleet_calls.add_guard)
    list_guards = Unary(fleet_calls.list_guards)
    remove_guard = Unary(fleet_calls.remove_guard)
    status = Unary(fleet_calls.status)
    list_incidents = Unary(fleet_calls.list_incidents)
    get_incident = Unary(fleet_calls.get_incident)
    dismiss_incident = Unary(fleet_calls.dismiss_incident)
    quarantine = Unary(fleet_calls.quarantine)
    release = Unary(fleet_calls.release)
    repair = Unary(fleet_calls.repair)

    estimate = Unary(estimator_calls.estimate)
    estimate_diffusion = Unary(estimator_calls.estimate_diffusion)
    list_devices = Unary(estimator_calls.list_devices)
    estimate_cases = Streaming(estimator_calls.estimate_cases)
    plan = Streaming(estimator_calls.plan)
    rollout = Streaming(estimator_calls.rollout)
    calibrate = Streaming(estimator_calls.calibrate)

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = None,
        retries: int = rpcs.DEFAULT_RETRIES,
    ) -> None:
        """`address`, `token` and `tls` default to the WEIGHBRIDGE_* variables. Nothing is dialled before a call.

        `timeout` is each call's deadline in seconds, retries included. None picks one that suits the call, and
        `math.inf` sets none. It does not apply to `watch`.
        """
        self._endpoint = Endpoint.resolve(address, token, tls)
        self.timeout = rpcs.check_timeout(timeout)
        self._retries = retries
        self._closed = False
        self._channel: Any = self._open()

    @property
    def address(self) -> str:
        return self._endpoint.address

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    def _open(self) -> Any:
        raise NotImplementedError

    def _prepare(
        self, request: Message, timeout: float | None, *, streaming: bool
    ) -> tuple[Callable[[], Any], rpcs.Attempts]:
        """A function that makes one try, and the state of the tries."""
        if self._closed:
            raise FailedPrecondition("the client is closed")
        self._channel = self._channel or dial(grpc.aio, self._endpoint)
        rpc = rpcs.bind(self._channel, rpcs.method_of(request, streaming=streaming))
        attempts = rpcs.Attempts.start(request, self.address, timeout, self.timeout, self._retries)
        return lambda: rpc(request, timeout=attempts.remaining(), metadata=self._endpoint.metadata), attempts


class Client(_BaseClient):
    """A blocking client of the daemon. Threads may share one."""

    def _open(self) -> Any:
        return dial(grpc, self._endpoint)

    def call(self, request: Message, *, timeout: float | None = None) -> Any:
        """Sends the request message of any unary RPC, and returns its response message."""
        send, attempts = self._prepare(request, timeout, streaming=False)
        while True:
            try:
                return send()
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_or_raise(failure))

    def stream(self, request: Message, *, timeout: float | None = None) -> Stream[Any]:
        """Sends the request message of any streaming RPC."""
        return Stream(*self._prepare(request, timeout, streaming=True))

    def close(self) -> None:
        """Cancels the calls in flight."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _method(self, describe: Callable[..., Call[Any]]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            call = describe(*args, **kwargs)
            return call.read(self.call(call.request, timeout=call.timeout))

        return method


class AsyncClient(_BaseClient):
    """An asyncio client of the daemon. It belongs to the event loop of its first call."""

    def _open(self) -> Any:
        # A channel made now would belong to whichever loop is current, and there may be none yet.
        return None

    async def call(self, request: Message, *, timeout: float | None = None) -> Any:
        """Sends the request message of any unary RPC, and returns its response message."""
        send, attempts = self._prepare(request, timeout, streaming=False)
        while True:
            try:
                return await send()
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_or_raise(failure))

    def stream(self, request: Message, *, timeout: float | None = None) -> AsyncStream[Any]:
        """Sends the request message of any streaming RPC."""
        return AsyncStream(*self._prepare(request, timeout, streaming=True))

    async def close(self) -> None:
        """Cancels the calls in flight."""
        self._closed = True
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _method(self, describe: Callable[..., Call[Any]]) -> Callable[..., Any]:
        async def method(*args: Any, **kwargs: Any) -> Any:
            call = describe(*args, **kwargs)
            return call.read(await self.call(call.request, timeout=call.timeout))

        return method
