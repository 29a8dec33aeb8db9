"""Verifies every weight sync of verl. Importing it switches it on:

VERL_USE_EXTERNAL_MODULES=weighbridge.integrations.verl python -m verl.trainer.main_ppo ...

The first trainer rank makes the manifest, and a rollout worker checks the quantiser. The controller fetches both, and
verifies its replicas.
"""

import asyncio
import functools
import os
import socket
from collections.abc import Callable
from pathlib import PurePath
from types import ModuleType
from typing import Any

import ray

from weighbridge.agent import settings as variables
from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify import Manifest
from weighbridge.integrations import verl_workers
from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.hooking import after_import, require, require_modules
from weighbridge.integrations.ray_job import share_settings
from weighbridge.integrations.settings import Settings
from weighbridge.integrations.verifier import Verifier
from weighbridge.trainer.assembly import Recording, assemble

__all__: list[str] = []

MODULES = "VERL_USE_EXTERNAL_MODULES"

_metrics: dict[str, float] = {}
"""Of the latest sync, until the trainer next logs."""


class _Controller:
    """Verifies the replicas of one CheckpointEngineManager."""

    def __init__(self) -> None:
        self._settings = Settings.from_environment()
        self._verifier = Verifier(self._settings)
        self._previous: Manifest | None = None
        self._syncs = 0

    def verify(self, manager: Any, step: int | None) -> None:
        self._syncs += 1
        sent = ray.get(manager.actor_wg.workers[0].__ray_call__.remote(verl_workers.take_sent))
        if sent is None:
            raise SetupError(f"verl's workers made no manifest: {MODULES} has not reached them, or the hook has moved")
        quantised = ray.get(manager.replicas[0].workers[0].__ray_call__.remote(verl_workers.take_quantised))
        servers = {server._actor_id.hex() for replica in manager.replicas for server in replica.servers}
        # The servers of a replica are its nodes, or else its prefill and decode engines.
        count = sum(max(1, len(replica.servers) // getattr(replica, "nnodes", 1)) for replica in manager.replicas)
        version = f"sync-{self._syncs}" if step is None else str(step)
        outcome = self._verifier.check(
            self._manifest(sent, quantised), version, count, lambda engine: engine.labels.get("server") in servers
        )
        outcome.manifest_seconds = sent.seconds + (quantised.seconds if quantised else 0.0)
        _metrics.update(outcome.metrics)
        outcome.enforce(self._settings)

    def _manifest(self, sent: verl_workers.Sent, quantised: verl_workers.Quantised | None) -> Manifest | BadInput:
        if isinstance(sent.manifest, BadInput):
            return sent.manifest
        base = self._previous if sent.is_adapter and self._previous else Manifest.from_document(sent.frozen)
        try:
            recording = quantised.recording if quantised else Recording()
            self._previous = assemble(
                [recording], base=base, masters=Manifest.from_document(sent.manifest), config=None
            )
        except BadInput as error:
            return error
        return self._previous


def _hook_manager(module: ModuleType) -> None:
    manager = require(module, "CheckpointEngineManager")
    send = require(manager, "update_weights", "global_steps")

    @require("verl.utils.ray_utils", "auto_await")
    @functools.wraps(send)
    async def update_weights(self: Any, global_steps: int | None = None, **options: Any) -> Any:
        if "_weighbridge" not in vars(self):
            self._weighbridge = _Controller()
        result = await send(self, global_steps, **options)
        if self.replicas:
            await asyncio.to_thread(self._weighbridge.verify, self, global_steps)
        return result

    manager.update_weights = update_weights


def _hook_tracking(module: ModuleType) -> None:
    tracking = require(module, "Tracking")
    log = require(tracking, "log", "data")

    @functools.wraps(log)
    def log_with_verdict(self: Any, data: dict[str, Any], *args: Any, **options: Any) -> Any:
        data = {**data, **_metrics}
        _metrics.clear()
        return log(self, data, *args, **options)

    tracking.log = log_with_verdict


def _hook_server(name: str, module: ModuleType) -> None:
    """Labels each engine with its actor. SGLang's default name ends in a port, and verl gives all the same one."""
    server = require(module, name)
    launch = require(server, "launch_server")

    @functools.wraps(launch)
    async def launch_server(self: Any, *args: Any, **options: Any) -> Any:
        labels = variables.labels() | {"server": ray.get_runtime_context().get_actor_id()}
        os.environ["WEIGHBRIDGE_LABELS"] = ",".join(f"{key}={value}" for key, value in labels.items())
        own = f"{PurePath(self.model_config.local_path).name}@{socket.gethostname()}:{os.getpid()}"
        os.environ["WEIGHBRIDGE_ENGINE"] = own if self.nnodes == 1 else ""
        return await launch(self, *args, **options)

    server.launch_server = launch_server


def _install() -> None:
    share_settings({MODULES: ",".join(dict.fromkeys([*variables.items(MODULES), __name__]))})
    rollout = "verl.workers.rollout"
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "verl.checkpoint_engine.base": _hook_manager,
        "verl.utils.tracking": _hook_tracking,
        "verl.workers.engine_workers": verl_workers.hook_trainer,
        "verl.utils.fp8_utils": verl_workers.hook_quantiser,
        f"{rollout}.sglang_rollout.sglang_rollout": verl_workers.hook_sglang_adapter,
        f"{rollout}.sglang_rollout.async_sglang_server": functools.partial(_hook_server, "SGLangHttpServer"),
        f"{rollout}.vllm_rollout.vllm_async_server": functools.partial(_hook_server, "vLLMHttpServer"),
    }
    require_modules("verl", hooks)
    for name, hook in hooks.items():
        after_import(name, hook)


_install()
