"""What the agent reads from a vLLM worker."""

import os
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group

from weighbridge.agent import settings
from weighbridge.agent.adapter_slots import Slot
from weighbridge.agent.base import Engine, Identity
from weighbridge.agent.describe import describe_model, device_of, dtype_name
from weighbridge.agent.revision import pinned
from weighbridge.agent.vllm.adapters import Adapters
from weighbridge.agent.vllm.core import CoreState
from weighbridge.checker.hints import Hints, Placement
from weighbridge.checker.model import engines
from weighbridge.checker.model.adapters import ADAPTER_PREFIX
from weighbridge.checker.model.engines.vllm import scratch_of
from weighbridge.checker.report import TARGET, Cause, Finding, Severity
from weighbridge.v1 import agent_pb2, checker_pb2

DRAFT = "draft"


def placement() -> Placement:
    """Each layer of experts states its own place."""
    tp, pp = get_tp_group(), get_pp_group()
    rank, size = tp.rank_in_group, tp.world_size
    return Placement(rank, size, rank, size, rank, size, pp_rank=pp.rank_in_group, pp_size=pp.world_size)


class VLLMEngine(Engine):
    consent_hint = "start it with WEIGHBRIDGE_ALLOW_RESET=1"

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner, self._config = worker, worker.model_runner, worker.vllm_config
        self.core = CoreState()
        self.cache_epoch = 0
        """The core resets the prefix cache when this changes."""
        self.cache_filled = self.cache_outlived_update = False
        self.lora = Adapters(self.lora_manager)

    @property
    def lora_manager(self) -> Any:
        """It loads adapters. Its `_adapter_manager` holds them."""
        return getattr(self._runner, "lora_manager", None)

    def base_models(self) -> dict[str, Any]:
        if hasattr(self._worker, "get_draft_model"):
            draft = self._worker.get_draft_model()
        else:
            proposer = getattr(self._runner, "drafter", None) or getattr(self._runner, "speculator", None)
            draft = getattr(proposer, "model", None)
            draft = draft.unwrap() if draft is not None and hasattr(draft, "unwrap") else draft
        return {TARGET: self._worker.get_model()} | ({DRAFT: draft} if isinstance(draft, torch.nn.Module) else {})

    def models(self) -> dict[str, Any]:
        return self.base_models() | {ADAPTER_PREFIX + name: adapter for name, adapter in self.lora.by_name().items()}

    def slots(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        return self.lora.slots(self._worker.get_model())

    def adapters(self) -> list[agent_pb2.LoadedAdapter]:
        return self.lora.sources()

    def hints(self) -> Hints:
        hints, draft = engines.runner(self._runner)[1], self.base_models().get(DRAFT)
        scratch = [*hints.scratch, *(scratch_of(draft) if draft else ())]
        adapters = self.lora.read if self.lora_manager else None
        return replace(hints, placement=placement(), scratch=scratch, adapters=adapters)

    def identity(self) -> Identity:
        model, parallel = self._config.model_config, self._config.parallel_config
        served = PurePath(model.served_model_name or model.model).name
        # A worker does not know the server's port. The first rank to get here names the engine for all.
        mine = f"{uuid.uuid4().hex} {served}@{socket.gethostname()}:{os.getpid()}"
        if dist.get_world_size() > 1:
            store = dist.PrefixStore("weighbridge", dist.distributed_c10d._get_default_store())
            mine = store.compare_set("engine", "", mine).decode()
        group, _, default = mine.partition(" ")
        name = settings.text("WEIGHBRIDGE_ENGINE") or default
        # The data-parallel copies of a dense model know nothing of each other.
        if parallel.data_parallel_index and get_dp_group().world_size == 1:
            name += f"-dp{parallel.data_parallel_index}"
        return Identity(
            engine=name,
            group_id=group,
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            kind="vllm",
            model=model.model,
            device=str(device_of(self._worker.get_model())),
            allow_reset=settings.flag("WEIGHBRIDGE_ALLOW_RESET"),
            labels=settings.labels(),
            allow_quarantine=settings.flag("WEIGHBRIDGE_ALLOW_QUARANTINE"),
        )

    @property
    def copy(self) -> int:
        """Under an external launcher, one process group holds several whole copies of the model."""
        return int(dist.get_rank() // self._config.parallel_config.world_size_across_dp)

    @property
    def checkpoint(self) -> str:
        config = self._config.model_config
        return "" if self._config.load_config.load_format == "dummy" else pinned(str(config.model), config.revision)

    def has_requests(self) -> bool:
        return self.core.has_requests

    def is_paused(self) -> bool:
        return self.core.paused

    def wait_for_device(self) -> None:
        if self._worker.device is not None and self._worker.device.type != "cpu":
            torch.accelerator.synchronize()

    def write_obstacle(self) -> str:
        shared = "ipc" in str(self._config.load_config.load_format)
        return "other servers share these weights, through vLLM's weight cache" if shared else ""

    def loader(self) -> Any:
        return self._load

    def _load(self, tensors: Iterable[tuple[str, torch.Tensor]], modules: Sequence[torch.nn.Module]) -> None:
        """vLLM's reload leaves the layers that get no tensor as they are. Its worker's would also drop the adapters."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        model = self._worker.get_model()
        with set_current_vllm_config(self._config):
            initialize_layerwise_reload(model)
            try:
                model.load_weights(tensors)
            finally:
                finalize_layerwise_reload(model, self._config.model_config)

    def warnings(self) -> list[Finding]:
        if not self.cache_outlived_update or dist.get_rank():
            return []
        detail = "it was not reset after the latest update, so requests reuse what the old weights computed"
        return [Finding("prefix cache", Cause.STALE, Severity.WARNING, f"{detail}: call /reset_prefix_cache")]

    def weights_overwritten(self) -> None:
        self.cache_epoch += 1

    def describe(self) -> checker_pb2.RankDescription:
        config, place = self._config, placement()
        model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
        pool, copies = self._runner.kv_cache_config, get_dp_group().world_size
        kv_dtype = dtype_name(model.dtype) if cache.cache_dtype == "auto" else cache.cache_dtype
        caches = [tensor for tensor in self._runner.kv_caches if isinstance(tensor, torch.Tensor)]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in caches}
        description = describe_model(self._worker.get_model(), model.hf_config)
        description.MergeFrom(
            checker_pb2.RankDescription(
                tp=place.tp_size,
                dp=copies,
                ep=place.tp_size * copies if parallel.enable_expert_parallel else 1,
                pp=place.pp_size,
                pp_rank=place.pp_rank,
                dtype=dtype_name(model.dtype),
                quantization=model.quantization or "",
                kv_dtype=kv_dtype,
                kv_capacity_tokens=pool.num_blocks * cache.block_size // max(len(pool.kv_cache_groups), 1),
                kv_bytes=sum(storages.values()),
                memory_fraction=cache.gpu_memory_utilization,
                chunked_prefill_tokens=config.scheduler_config.max_num_batched_tokens,
                max_running_requests=config.scheduler_config.max_num_seqs,
            )
        )
        return description
