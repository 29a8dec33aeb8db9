"""Makes vLLM's health route fail while one of its ranks is in quarantine. It runs in the API server's process."""

import functools
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from weighbridge.agent.recovery.flags import is_quarantined
from weighbridge.agent.vllm import targets


def gate_route() -> None:
    targets.require(targets.missing([f"{targets.FRONT_END}.check_health", targets.UNHEALTHY]))
    front_end = resolve_name(targets.FRONT_END)
    check_health = front_end.check_health

    @functools.wraps(check_health)
    async def gated(engine: Any) -> None:
        await check_health(engine)
        if not hasattr(engine, "_weighbridge_flags"):
            engine._weighbridge_flags = await _flag_folders(engine.engine_core)
        if any(map(is_quarantined, engine._weighbridge_flags)):
            raise resolve_name(targets.UNHEALTHY)("Quarantined by Weighbridge")

    front_end.check_health = gated


async def _flag_folders(client: Any) -> set[Path]:
    """Asked once, so that the route does not wait for a step."""
    call = ("collective_rpc", "weighbridge_flag_folder", None, (), None)
    to_all = getattr(client, "call_utility_all_async", None)
    cores = await to_all(*call) if to_all else [await client.call_utility_async(*call)]
    return {Path(folder) for workers in cores for folder in workers}
