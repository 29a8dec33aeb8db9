"""What the agent reads from an SGLang scheduler."""

import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import PurePath
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

from weighbridge.agent import settings
from weighbridge.agent.adapter_slots import Slot
from weighbridge.agent.base import Engine, Identity, just_loaded
from weighbridge.agent.describe import describe_model, device_of, dtype_name
from weighbridge.agent.revision import pinned
from weighbridge.agent.sglang.adapter_slots import slots_of
from weighbridge.agent.sglang.parallel import expert_maps, placement
from weighbridge.agent.sglang.prefix_cache import PrefixCacheGuard
from weighbridge.agent.sglang.release import Release, find
from weighbridge.checker.hints import Hints
from weighbridge.checker.model import engines
from weighbridge.checker.model.adapters import ADAPTER_PREFIX, folder_of
from weighbridge.checker.report import Finding
from weighbridge.v1 import agent_pb2, checker_pb2


class SGLangEngine(Engine):
    consent_hint = "start it with WEIGHBRIDGE_ALLOW_RESET=1"

    def __init__(self, scheduler: Any, release: Release, cache_guard: PrefixCacheGuard) -> None:
        self.release = release
        self._scheduler = scheduler
        self._cache_guard = cache_guard
        self._loaded: dict[str, agent_pb2.LoadedAdapter] = {}
        self._target = scheduler.tp_worker.model_runner

    @property
    def lora_manager(self) -> Any:
        return getattr(self._target, "lora_manager", None)

    def runners(self) -> dict[str, Any]:
        """By role: "target", and any of "draft", "draft_step_N" and "mtp"."""
        runners: dict[str, Any] = {}
        for role, runner in self.release.runners():
            runners[f"{role}_{len(runners)}" if role in runners else role] = runner
        return runners

    def models(self) -> dict[str, Any]:
        models = {role: runner.model for role, runner in self.runners().items()}
        if manager := self.lora_manager:
            # An adapter's id is new at each load, so it goes by its name.
            for key, adapter in manager.loras.items():
                models[ADAPTER_PREFIX + manager.lora_refs[key].lora_name] = adapter
        return models

    def slots(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        return slots_of(self.lora_manager)

    def hints(self) -> Hints:
        runners = [engines.runner(runner)[1] for runner in self.runners().values()]
        scratch = [owner for runner in runners for owner in runner.scratch]
        # The load balancer's tables change when it moves experts; the experts themselves are checked through them.
        scratch.append(get_global_expert_location_metadata())
        return Hints(
            placement=placement(),
            graphs_captured=any(runner.graphs_captured for runner in runners),
            scratch=[owner for owner in scratch if owner is not None],
            expert_maps=expert_maps(),
            overrides=runners[0].overrides,
            context_length=runners[0].context_length,
            adapters=runners[0].adapters,
        )

    def identity(self, instance_id: str) -> Identity:
        parallel, args = placement(), self._scheduler.server_args
        copies = 1 if self.release.attn_dp else self.release.dp_size
        per_copy = parallel.tp_size * parallel.pp_size
        # The instance id is made anew on each node, so the nodes of one server share only their rendezvous.
        multi_node = args.nnodes > 1
        place = args.dist_init_addr if multi_node else f"{socket.gethostname()}:{args.port}"
        served = PurePath(args.served_model_name or args.model_path).name
        return Identity(
            engine=settings.text("WEIGHBRIDGE_ENGINE") or f"{served}@{place}",
            group_id=place if multi_node else instance_id,
            rank=self.copy * per_copy + parallel.pp_rank * parallel.tp_size + parallel.tp_rank,
            world_size=copies * per_copy,
            kind="sglang",
            model=args.model_path,
            device=str(device_of(self._target.model)),
            allow_reset=settings.flag("WEIGHBRIDGE_ALLOW_RESET"),
            labels=settings.labels(),
            allow_quarantine=settings.flag("WEIGHBRIDGE_ALLOW_QUARANTINE"),
        )

    @property
    def copy(self) -> int:
        """Plain data parallelism runs whole copies of the model, each with a process group of its own."""
        return 0 if self.release.attn_dp else self.release.dp_rank

    @property
    def checkpoint(self) -> str:
        config = self._target.model_config
        return pinned(str(config.model_path), config.revision)

    @property
    def weight_version(self) -> str:
        """At the start. Not every release tells its scheduler of later ones."""
        return str(self.release.option("serving.weight_version"))

    @property
    def sleep_discards(self) -> bool:
        backed_up = self.release.option("exec.features.enable_weights_cpu_backup")
        return bool(self._scheduler.memory_saver_adapter.enabled and not backed_up)

    def has_requests(self) -> bool:
        return not self.release.is_idle()

    def is_paused(self) -> bool:
        return self.release.is_paused()

    def wait_for_device(self) -> None:
        self.release.wait_for_forward()
        # With overlapped loading, an adapter has its slot before the copy into it has ended.
        for event in self.release.adapter_copies(self.lora_manager):
            event.synchronize()

    def write_obstacle(self) -> str:
        return self.release.weight_cache_obstacle()

    def loader(self) -> Any:
        return None if self.release.refuses("update_weights_from_disk", "target", in_update=False) else self._load

    def _load(self, tensors: Iterable[tuple[str, torch.Tensor]], modules: Sequence[torch.nn.Module]) -> None:
        """SGLang's begin, load and end, for these modules alone: it would post-process the others a second time."""
        on_device = find("sglang.srt.model_loader.loader.device_loading_context")

        def on_each(step: str) -> None:
            for module in modules:
                if hasattr(method := engines.post_processor(module), step):
                    with on_device(module, torch.device(self._target.device)):
                        getattr(method, step)(module)

        with getattr(getattr(self._target, "weight_updater", None), "weight_scope", nullcontext)():
            on_each("restore_weights_before_loading")
            self._target.model.load_weights(tensors)
            on_each(engines.POST_PROCESS_METHOD)

    def adapters(self) -> list[agent_pb2.LoadedAdapter]:
        references = self.lora_manager.lora_refs if self.lora_manager else {}
        self._loaded = {
            key: self._loaded.get(key) or just_loaded(own.lora_name, folder_of(own.lora_path))
            for key, own in references.items()
        }
        return [adapter for adapter in self._loaded.values() if adapter.checkpoint]

    def warnings(self) -> list[Finding]:
        # Only the rank that receives requests knows whether they have moved to a new namespace.
        return self._cache_guard.warnings() if self.release.is_io_rank else []

    def weights_overwritten(self) -> None:
        self._cache_guard.weights_overwritten()

    def describe(self) -> checker_pb2.RankDescription:
        runner, parallel, option = self._target, placement(), self.release.option
        config = runner.model_config
        pool = runner.token_to_kv_pool
        kv_bytes = pool.get_kv_size_bytes() if hasattr(pool, "get_kv_size_bytes") else 0
        description = describe_model(runner.model, config.hf_config)
        description.MergeFrom(
            checker_pb2.RankDescription(
                tp=parallel.attn_tp_size,
                dp=self.release.attn_dp_size,
                ep=parallel.ep_size,
                pp=parallel.pp_size,
                pp_rank=parallel.pp_rank,
                dtype=dtype_name(config.dtype),
                quantization=config.quantization or "",
                kv_dtype=dtype_name(runner.kv_cache_dtype),
                kv_capacity_tokens=runner.max_total_num_tokens,
                kv_bytes=int(sum(kv_bytes) if isinstance(kv_bytes, tuple) else kv_bytes),
                memory_fraction=runner.mem_fraction_static,
                max_total_tokens=option("schedule.max_total_tokens") or 0,
                chunked_prefill_tokens=max(option("schedule.chunked_prefill_size") or 0, 0),
                max_running_requests=runner.max_running_requests,
            )
        )
        return description
