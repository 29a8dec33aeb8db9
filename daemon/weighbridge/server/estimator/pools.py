"""The estimator's two pools of workers, and the way from an RPC to `jobs`."""

import os
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from grpc import StatusCode

from weighbridge.server.estimator import limits
from weighbridge.server.paths import AllowedPaths
from weighbridge.server.workers.pool import Pool
from weighbridge.server.workers.settings import PoolSettings

_JOBS = f"{__package__}.jobs"
_TRACING_NICENESS = 3  # behind the daemon, yet not starved into its time limit on a busy host
_GC_ALLOCATIONS = 50_000  # a simulation makes many objects, and next to no cycles
_QUICK_LEAST_SECONDS = 30.0
_QUICK_LEAST_BYTES = 1 << 30
_QUICK_IDLE_SECONDS = 3600.0
_SLOW_IDLE_SECONDS = 60.0


class NotReady(Exception):
    """The call needs a trace or a download, and this pool's workers make neither."""


class RpcPool:
    """Takes an RPC's name and its serialised request, and gives serialised responses."""

    def __init__(self, settings: PoolSettings, paths: AllowedPaths, *, may_trace: bool) -> None:
        self._pool = Pool(settings)
        self._rights = paths, may_trace

    async def call(self, rpc: str, request: bytes) -> bytes:
        response = await self._pool.run(f"{_JOBS}:call", *self._rights, rpc, request)
        if response is None:
            raise NotReady
        return response

    def stream(self, rpc: str, request: bytes) -> AsyncIterator[bytes]:
        return self._pool.stream(f"{_JOBS}:stream", *self._rights, rpc, request)

    async def close(self) -> None:
        await self._pool.close()


def quick_and_slow(
    state_dir: Path, paths: AllowedPaths, workers: int, seconds: float, memory_bytes: int
) -> tuple[RpcPool, RpcPool]:
    slow = PoolSettings(
        name="tracing",
        workers=workers,
        waiting=limits.MAX_WAITING_JOBS,
        silent_seconds=seconds,
        memory_bytes=memory_bytes,
        idle_seconds=_SLOW_IDLE_SECONDS,
        time_option="--trace-timeout",
        memory_option="--trace-memory-gib",
        # Not one that clients retry: a model that crashed one worker would crash the next.
        crash_code=StatusCode.INTERNAL,
        environment={
            "WEIGHBRIDGE_CACHE_DIR": os.environ.get("WEIGHBRIDGE_CACHE_DIR", str(state_dir)),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        },
        niceness=_TRACING_NICENESS,
        gc_threshold=_GC_ALLOCATIONS,
    )
    quick = replace(
        slow,
        name="warm-estimate",
        waiting=limits.MAX_WAITING_ESTIMATES,
        # However tightly traces are held, a quick worker must be able to start on a busy host.
        silent_seconds=max(seconds, _QUICK_LEAST_SECONDS),
        memory_bytes=max(memory_bytes, _QUICK_LEAST_BYTES),
        idle_seconds=_QUICK_IDLE_SECONDS,
        niceness=0,
    )
    return RpcPool(quick, paths, may_trace=False), RpcPool(slow, paths, may_trace=True)
