"""The part of verl's integration that runs in its workers. Each keeps what it has seen until the controller asks."""

import functools
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import torch

from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify import Manifest
from weighbridge.checker.verify.reference.config import config_of
from weighbridge.integrations import reference
from weighbridge.integrations.frozen import frozen_parts
from weighbridge.integrations.hooking import require
from weighbridge.integrations.settings import Settings
from weighbridge.trainer.assembly import Recording
from weighbridge.trainer.models import ModelRecorder
from weighbridge.trainer.peft import Adapter


class Sent(NamedTuple):
    """From the trainer's first rank. Manifests travel as documents."""

    manifest: bytes | BadInput
    frozen: bytes
    is_adapter: bool
    """Only an adapter was sent, so the engines still hold the base of the sync before."""
    seconds: float


class Quantised(NamedTuple):
    recording: Recording
    seconds: float


_kept: dict[type, Any] = {}
_quantising: ContextVar[tuple[ModelRecorder, reference.Stopwatch] | None] = ContextVar("quantising", default=None)


def take_sent(_worker: Any) -> Sent | None:
    return _kept.pop(Sent, None)


def take_quantised(_worker: Any) -> Quantised | None:
    return _kept.pop(Quantised, None)


class _Trainer:
    """Makes the manifests of one ActorRolloutRefWorker."""

    def __init__(self, worker: Any) -> None:
        self._engine, self._rollout = worker.actor.engine, worker.config.rollout
        self._settings, self._export = Settings.from_environment(), require(self._engine, "get_per_tensor_param")
        self._config = config_of(self._engine.model_config.hf_config)
        self._dtype = getattr(torch, self._rollout.get("dtype", "bfloat16"), None)
        self._uses_stream: bool | None = None
        self._frozen: dict[bool, bytes] = {}
        self._has_sent_base = False

    def _obstacle(self) -> str:
        model = self._engine.module
        if getattr(self._engine, "_qat_enabled", False):
            return "quantisation-aware training exports weights of its own making"
        if isinstance(model, torch.nn.Module) and Adapter(model):
            return "verl exports an adapter in its own way"
        stacked = isinstance(model, torch.nn.Module) and any(".experts." in n for n, _ in model.named_parameters())
        if stacked and self._rollout.get("quantization"):
            return "the trainer stacks experts, which are quantised one by one"
        return reference.obstacle_in(model, self._config)

    async def sync(self, send: Callable[[], Any]) -> Any:
        self._watch, self._recorder = reference.Stopwatch(), ModelRecorder(dtype=self._dtype, config=self._config)
        self._shards: Manifest | BadInput | None = None
        self._unmerged: Manifest | None = None
        self._adapter: Any = None
        self._sent_base = False
        self._engine.get_per_tensor_param = self._exported
        try:
            result = await send()
        finally:
            self._engine.get_per_tensor_param = self._export
        with self._watch:
            if not self._sent_base and not self._adapter:  # A delta engine reads the shards by itself.
                self._shards = reference.shards_manifest(self._engine.module, dtype=self._dtype, config=self._config)
            self._has_sent_base |= self._sent_base
            made = self._finish() if reference.is_first_rank() else None
        if made is not None:
            _kept[Sent] = Sent(*made, bool(self._adapter) and not self._sent_base, self._watch.seconds)
        return result

    def _exported(self, *args: Any, **options: Any) -> Any:
        """Only now is an offloaded model back in memory."""
        stream, adapter = self._export(*args, **options)
        is_adapter = adapter is not None and options.get("base_sync_done", False)
        self._adapter, self._sent_base = adapter or self._adapter, self._sent_base or not is_adapter
        with self._watch:
            if self._uses_stream is None:
                self._uses_stream = reference.must_use_stream(self._obstacle(), self._settings)
            if not self._uses_stream:
                self._shards = reference.shards_manifest(self._engine.module, dtype=self._dtype, config=self._config)
                return stream, adapter
            if adapter is None:
                self._unmerged = reference.unmerged_manifest(self._engine.module, self._dtype)
        return reference.recorded(stream, self._recorder, self._watch) if reference.is_first_rank() else stream, adapter

    def _finish(self) -> tuple[bytes | BadInput, bytes]:
        manifest = self._shards or reference.finished(self._recorder)
        if isinstance(manifest, BadInput):
            return manifest, b""
        if self._unmerged:
            reference.note_bare_base(manifest, self._unmerged)
        if self._adapter:
            reference.set_scalings(manifest, self._adapter)
        whole = bool(self._adapter) and not self._has_sent_base
        try:
            if whole not in self._frozen:
                path = self._engine.model_config.local_path
                self._frozen[whole] = frozen_parts(path, self._config, whole=whole).to_document()
        except BadInput as error:
            return error, b""
        return manifest.to_document(), self._frozen[whole]


def hook_trainer(module: ModuleType) -> None:
    worker = require(module, "ActorRolloutRefWorker")
    send = require(worker, "update_weights", "global_steps")

    @functools.wraps(send)  # It carries verl's dispatch rule.
    async def update_weights(self: Any, *args: Any, **options: Any) -> Any:
        if "_weighbridge" not in vars(self):
            self._weighbridge = _Trainer(self)
        return await self._weighbridge.sync(lambda: send(self, *args, **options))

    worker.update_weights = update_weights


def hook_sglang_adapter(module: ModuleType) -> None:
    adapter = require(module, "ServerAdapter")
    send = require(adapter, "update_weights", "weights", "global_steps")
    require(adapter, "_is_server_tp_leader")

    @functools.wraps(send)
    async def update_weights(self: Any, weights: Any, global_steps: int | None = None, **options: Any) -> None:
        recorder, watch = ModelRecorder(), reference.Stopwatch()
        token = _quantising.set((recorder, watch) if self.rollout_rank == 0 else None)
        try:
            await send(self, weights, global_steps=global_steps, **options)
        finally:
            _quantising.reset(token)
        if watch.seconds:
            _kept[Quantised] = Quantised(recorder.recording(), watch.seconds)
        if global_steps is not None and self._engine is not None and self._is_server_tp_leader():
            version = {"new_version": str(global_steps), "abort_all_requests": False}
            await self._engine._make_async_request("update_weight_version", version)

    adapter.update_weights = update_weights


def hook_quantiser(module: ModuleType) -> None:
    helper = require(module, "FP8QuantizerHelper")
    quantise = require(helper, "quant_weights_by_name", "weights")
    each_of = require("verl.workers.rollout.utils", "ensure_async_iterator")

    @functools.wraps(quantise)
    async def quant_weights_by_name(self: Any, weights: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        listener = _quantising.get()
        outputs: list[tuple[str, torch.Tensor]] = []

        async def inputs() -> AsyncIterator[Any]:
            async for item in each_of(weights):
                yield item
                # The quantiser has come back for more, so it is done with this one, whose memory is still valid.
                if listener:
                    with listener[1], listener[0].deferring():
                        listener[0].add_quantised([item], outputs)
                outputs.clear()

        async for output in quantise(self, inputs(), *args, **options):
            outputs.append(output)
            yield output

    helper.quant_weights_by_name = quant_weights_by_name
