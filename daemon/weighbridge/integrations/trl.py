"""Verifies every weight sync of TRL's trainers that generate with vLLM.

trainer.add_callback(WeighbridgeCallback(trainer))
"""

import functools
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from weighbridge.agent import settings as variables
from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify import Manifest
from weighbridge.checker.verify.reference.config import config_of
from weighbridge.integrations import reference
from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.hooking import require
from weighbridge.integrations.ranks import from_first_rank
from weighbridge.integrations.settings import Settings
from weighbridge.integrations.verifier import Outcome, Verifier
from weighbridge.trainer.models import ModelRecorder
from weighbridge.v1.checker_pb2 import Engine

__all__ = ["WeighbridgeCallback"]

POLL_SECONDS = 0.005


class WeighbridgeCallback(TrainerCallback):
    """Make it on every process. A callback is told nothing of syncs, so it takes the trainer and hooks them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._settings = trainer, Settings.from_environment()
        if not getattr(trainer, "use_vllm", True):
            raise SetupError("this trainer generates with its own model, so there is no sync to verify: set use_vllm")
        self._generation = generation = require(trainer, "vllm_generation")
        self._is_colocated = require(generation, "mode") == "colocate"
        if self._is_colocated and not variables.text("WEIGHBRIDGE_ADDRESS"):
            raise SetupError("set WEIGHBRIDGE_ADDRESS before the trainer is made, so that its vLLM attaches")
        require(trainer, "_metrics")
        self._stream = require(generation, "_iter_named_params")
        self._config = config_of(generation.model.config)
        self._uses_stream: bool | None = None
        self._verifier: Any = None
        from_first_rank(self._connect, None)
        self._processes: list[Any] = [(socket.gethostname(), os.getpid())]
        if self._is_colocated and dist.is_initialized():
            own, self._processes = self._processes[0], [None] * dist.get_world_size()
            dist.all_gather_object(self._processes, own)
        generation.sync_weights = functools.partial(self._sync, require(generation, "sync_weights"))

    def _connect(self) -> None:
        model = "" if self._is_colocated else getattr(self._generation.vllm_client, "model", "")
        self._verifier = Verifier(self._settings, model)

    def _sync(self, send: Callable[[], None]) -> None:
        version, watch = str(self._trainer.state.global_step), reference.Stopwatch()
        manifest = self._send(send, watch)
        self._set_version(version)
        outcome = self._check(manifest, version)
        outcome.manifest_seconds = watch.seconds
        metrics = self._trainer._metrics["train" if self._trainer.model.training else "eval"]
        for name, value in outcome.metrics.items():
            metrics[name].append(value)
        outcome.enforce(self._settings, quiet=self._verifier is None)

    def _send(self, send: Callable[[], None], watch: reference.Stopwatch) -> Manifest | BadInput:
        generation, model = self._generation, self._generation.model
        if self._uses_stream is None:  # Only now has the model been sharded.
            self._uses_stream = reference.must_use_stream(reference.obstacle_in(model, self._config), self._settings)
        if not self._uses_stream:
            with watch:
                manifest = reference.shards_manifest(model, config=self._config)
            send()
            return manifest
        recorder = ModelRecorder(config=self._config)
        if reference.is_first_rank():
            generation._iter_named_params = lambda: reference.recorded(self._stream(), recorder, watch)
        try:
            send()
        finally:
            generation._iter_named_params = self._stream
        with watch:
            # TRL sends no buffers, such as a router's bias, and the engine keeps the checkpoint's.
            for path, module in model.named_modules():
                kept = {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}
                recorder.add_all({f"{path}.{key}": value for key, value in kept.items() if value is not None})
            manifest, unmerged = reference.finished(recorder), reference.unmerged_manifest(model, None)
            if unmerged and isinstance(manifest, Manifest):
                reference.note_bare_base(manifest, unmerged)
        return manifest

    def _set_version(self, version: str) -> None:
        """TRL sets none. Nor has vLLM 0.24 one to set, and its engines verify all the same."""
        if self._is_colocated:
            getattr(self._generation.llm, "update_weight_version", str)(version)
        elif self._verifier:
            server = self._generation.vllm_client
            server.session.post(f"{server.base_url}/update_weight_version", json={"new_version": version})

    def _check(self, manifest: Manifest | BadInput, version: str) -> Outcome:
        if not self._is_colocated:
            return from_first_rank(lambda: self._verifier.check(manifest, version, 1), None)
        count = len(self._processes) // self._generation.tensor_parallel_size
        # The engines run on the trainer's own threads, so these must serve them while another waits for the daemon.
        with ThreadPoolExecutor(1) as pool:
            asking: Any = self._verifier and pool.submit(self._verifier.check, manifest, version, count, self._is_ours)
            while not from_first_rank(lambda: bool(wait([asking], POLL_SECONDS).done), None):
                try:
                    self._generation.llm.collective_rpc("weighbridge_poll")
                except NotImplementedError:
                    continue  # The plugin is off, which the verifier reports when no engine attaches.
        outcome: Outcome = from_first_rank(lambda: asking.result(), None)
        return outcome

    def _is_ours(self, engine: Engine) -> bool:
        return any((rank.host, rank.pid) in self._processes for rank in engine.ranks)
