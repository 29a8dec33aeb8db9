"""Puts the daemon together, runs it, and drains it."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from weighbridge.server import limits, listeners
from weighbridge.server.access import Access
from weighbridge.server.agent_service import AgentService
from weighbridge.server.checker_service import WeightCheckerService
from weighbridge.server.commands import rollback
from weighbridge.server.commands.base import Parts
from weighbridge.server.config import Config
from weighbridge.server.errors import Refusal, SetupError
from weighbridge.server.estimator import EstimatorService
from weighbridge.server.fleet.registry import Registry
from weighbridge.server.fleet_service import FleetService
from weighbridge.server.gate import STOPPING, Gate
from weighbridge.server.guarding.supervisor import Supervisor
from weighbridge.server.incidents.incidents import Incidents
from weighbridge.server.incidents.runs import Runs
from weighbridge.server.incidents.webhook import Webhook
from weighbridge.server.judging.judge import Judge
from weighbridge.server.logs import log_event
from weighbridge.server.metrics import Metrics
from weighbridge.server.paths import AllowedPaths
from weighbridge.server.store import Store
from weighbridge.v1 import agent_pb2_grpc, checker_pb2_grpc, fleet_pb2_grpc, tensorcast_pb2_grpc

SERVICES = (
    "weighbridge.v1.WeightCheckerService",
    "weighbridge.v1.FleetService",
    "weighbridge.v1.TensorCastService",
    "weighbridge.v1.AgentService",
)

_OPTIONS = (
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MAX_MESSAGE_BYTES),
    # Two daemons that shared a port would each get some of an engine's ranks.
    ("grpc.so_reuseport", 0),
    # Ends the streams of a host that vanished without closing them.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
    # A whole fleet dials at once after a restart, and by default gRPC cancels calls once 1,000 wait to be taken up.
    ("grpc.server.max_pending_requests", limits.MAX_STREAMS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * limits.MAX_STREAMS),
)
_HOUSEKEEPING_SECONDS = 1.0
_DRAIN_POLL_SECONDS = 0.02
_ROLLBACK_SECONDS = 3.0
_GOODBYE_SECONDS = 1.0
# gRPC's poller and the store's writer need the interpreter's lock for moments, and by default wait 5 ms for each.
_SWITCH_SECONDS = 0.001
# At the default of 700, a command to a whole fleet sets off full collections, each of which walks every stream.
_GC_ALLOCATIONS = 20_000


def run(config: Config, announce: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT. `announce` gets a line for each address, once calls are accepted."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(_GC_ALLOCATIONS)
    _raise_file_limit()
    asyncio.run(_serve(config, announce))


async def _serve(config: Config, announce: Callable[[str], None]) -> None:
    gate = Gate(_load_access(config))
    credentials = listeners.load_credentials(config)
    stop, hurry = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    if config.access_file:
        loop.add_signal_handler(signal.SIGHUP, _reload_access, gate, config)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, stop.set)

    async with AsyncExitStack() as stack:
        parts, supervisor = await _open_parts(config, stack)
        server = grpc.aio.server(interceptors=[gate], options=_OPTIONS)
        healthy = await _add_services(server, parts, supervisor, config, stack)
        lines = [f"listening on {listeners.listen(server, address, credentials)}" for address in config.listen]
        if config.metrics:
            metrics = Metrics(parts, supervisor, gate, config.metrics)
            stack.push_async_callback(metrics.close)
            lines.append(f"metrics on http://{metrics.address}/metrics")
        await server.start()
        stack.push_async_callback(server.stop, _GOODBYE_SECONDS)
        log_event("started", pid=os.getpid(), state_dir=str(config.state_dir), addresses=lines)
        if config.insecure:
            log_event("--insecure: anyone who can reach the daemon may read or forge its traffic", logging.WARNING)
        announce("\n".join(lines))

        while not stop.is_set():
            parts.registry.keep_house()
            parts.incidents.keep_house()
            supervisor.keep_house()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _HOUSEKEEPING_SECONDS)
        await healthy.enter_graceful_shutdown()
        supervisor.stop()
        await _drain(parts, gate, config.drain_timeout, hurry)
    log_event("stopped")


async def _open_parts(config: Config, stack: AsyncExitStack) -> tuple[Parts, Supervisor]:
    store = Store(
        config.state_dir,
        keep_records=config.keep_records,
        keep_manifests=config.keep_manifests,
        keep_runs=config.keep_runs,
        keep_incidents=config.keep_incidents,
    )
    stack.push_async_callback(store.close)
    judge = Judge(
        AllowedPaths(config.allowed_paths, config.allow_hub),
        seconds=config.judge_timeout,
        memory_bytes=int(config.judge_memory_gib * (1 << 30)),
    )
    stack.push_async_callback(judge.close)
    registry, runs = Registry(store, forget_after=config.forget_after), Runs(store)
    incidents = Incidents(store, registry, runs, Webhook(config.webhook, store) if config.webhook else None)
    parts = Parts(registry, store, judge, runs, incidents, config.default_timeout)
    supervisor = Supervisor(parts)
    for close in (incidents.close, parts.cancel_background, supervisor.close):
        stack.push_async_callback(close)
    try:
        for part in (registry, runs, incidents, supervisor):
            await part.load()
        await rollback.resume(parts)
    except Refusal as refusal:
        raise SetupError(refusal.message) from None
    return parts, supervisor


async def _add_services(
    server: grpc.aio.Server, parts: Parts, supervisor: Supervisor, config: Config, stack: AsyncExitStack
) -> Any:
    estimator = EstimatorService(
        config.state_dir,
        AllowedPaths(config.allowed_paths, config.allow_hub),
        workers=config.trace_workers,
        trace_seconds=config.trace_timeout,
        trace_memory_bytes=int(config.trace_memory_gib * (1 << 30)),
    )
    stack.push_async_callback(estimator.close)
    healthy = health.aio.HealthServicer()
    for service in ("", *SERVICES):
        await healthy.set(service, health_pb2.HealthCheckResponse.SERVING)
    mounts: list[tuple[Callable[..., None], object]] = [
        (checker_pb2_grpc.add_WeightCheckerServiceServicer_to_server, WeightCheckerService(parts, supervisor)),
        (fleet_pb2_grpc.add_FleetServiceServicer_to_server, FleetService(parts, supervisor)),
        (agent_pb2_grpc.add_AgentServiceServicer_to_server, AgentService(parts.registry)),
        (tensorcast_pb2_grpc.add_TensorCastServiceServicer_to_server, estimator),
        (health_pb2_grpc.add_HealthServicer_to_server, healthy),
    ]
    for mount, servicer in mounts:
        mount(servicer, server)
    reflection.enable_server_reflection((*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    return healthy


async def _drain(parts: Parts, gate: Gate, seconds: float, hurry: asyncio.Event) -> None:
    """Lets calls and then rollbacks end while the ranks are still attached. A second signal cuts it short."""

    async def wait_while(busy: Callable[[], object], limit: float) -> None:
        deadline = time.monotonic() + limit
        while busy() and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    gate.draining = True
    stopping = Refusal(StatusCode.UNAVAILABLE, STOPPING)
    log_event("draining", calls=gate.in_flight)
    for engine in parts.registry.engines.values():
        for watcher in engine.watchers:
            watcher.end(stopping)
    await wait_while(lambda: gate.in_flight, seconds)
    gate.cut_short()
    await wait_while(lambda: gate.in_flight or parts.background, _ROLLBACK_SECONDS)
    parts.registry.close(stopping)


def _load_access(config: Config) -> Access | None:
    access = Access.load(config.access_file) if config.access_file else None
    if access and access.has_certificates and not config.tls_client_ca:
        raise SetupError(f"the access file {config.access_file} names certificates, which needs --tls-client-ca")
    return access


def _reload_access(gate: Gate, config: Config) -> None:
    try:
        access = _load_access(config)
    except SetupError as error:
        log_event("kept the earlier callers", logging.ERROR, error=str(error))
    else:
        assert access is not None
        gate.change_access(access)
        log_event("read the access file again")


def _raise_file_limit() -> None:
    """Each rank is a connection, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
