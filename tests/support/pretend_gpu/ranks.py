"""One rank of an SGLang server, without the server. Import this after `pretend.install`."""

import contextlib
import os
from types import SimpleNamespace

import torch
from sglang.srt.configs import model_execution
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.dp_attention import initialize_dp_attention_flags
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import SpawnRanks, get_model, get_parallel, publish
from sglang.srt.server_args import ServerArgs


class UpdateRefused(RuntimeError):
    """SGLang answered an update with an error."""


def start_plugins():
    """Turns Weighbridge on, with no daemon, and has SGLang load its plugins and apply their hooks, as a server does."""
    os.environ["WEIGHBRIDGE"] = "1"
    os.environ.pop("WEIGHBRIDGE_ADDRESS", None)
    load_plugins()
    # SGLang only logs a plugin or a hook that fails.
    if not HookRegistry._hooks:
        raise RuntimeError("no plugin registered a hook: is Weighbridge installed, with its entry point?")
    if missing := sorted(set(HookRegistry._hooks) - HookRegistry._patched):
        raise RuntimeError(f"SGLang could not hook {', '.join(missing)}")


@contextlib.contextmanager
def at_rank(folder, rank=0, tp=1, ep=1, **flags):
    """Stands at one rank of a server of `folder`, and yields its ModelConfig. `flags` are fields of ServerArgs."""
    args = ServerArgs(model_path=str(folder), tp_size=tp, ep_size=ep, skip_tokenizer_init=True, **flags)
    args.resolve_once()
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    parallel = get_parallel()
    groups = {
        f"{axis}_group": _group(getattr(parallel, f"{axis}_rank"), getattr(parallel, f"{axis}_size"))
        for axis in ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp", "moe_dp")
    }
    with parallel.override(**groups):
        if parallel.attn_dp_enabled:
            initialize_dp_attention_flags(args)
        initialize_moe_config()
        initialize_fp8_gemm_config()
        initialize_fp4_gemm_config()
        config = ModelConfig.from_server_args(args)
        with _model_scope(config):
            yield config


def load(config, **options):
    """Builds, loads and post-processes this rank's model, with the loader that SGLang picks."""
    return loader.get_model_loader(LoadConfig(**options), config).load_model(
        model_config=config, device_config=DeviceConfig("cpu")
    )


@torch.no_grad()
def reload(model, tensors, *, post_process=True):
    """Updates `model` from whole checkpoint tensors, through SGLang's own WeightUpdater."""
    updater = WeightUpdater(
        tp_rank=get_parallel().tp_rank,
        device="cpu",
        gpu_id=0,
        model_config=None,
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=None,
        recapture_cuda_graph=None,
        get_model_runner=None,
    )
    updater.begin_weight_update()
    loaded, message = updater.update_weights_from_tensor(list(dict(tensors).items()))
    if not loaded:
        raise UpdateRefused(message)
    if post_process and (error := updater.end_weight_update(run_post_load=False)):
        raise UpdateRefused(error)


class _Group(SimpleNamespace):
    """A process group that knows its place, and cannot communicate."""

    def all_reduce(self, tensor):
        raise NotImplementedError("a pretended rank has no peers")


def _group(rank, size):
    return _Group(
        rank=rank,
        rank_in_group=rank,
        world_size=size,
        ranks=list(range(size)),
        first_rank=0,
        last_rank=size - 1,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        cpu_group=None,
        device_group=None,
    )


def _model_scope(config):
    """The choices that a ModelRunner binds while it loads or updates its model."""
    backends = model_execution.build_moe_backends(model_execution.ModelRole.TARGET)
    with get_model().override(moe_backends=backends):
        shared = loader.resolve_model_shared_experts(config, LoadConfig())
    choices = model_execution.ModelExecutionConfig(
        moe_backends=backends, shared_experts=shared, quantization=config.quantization
    )
    return get_model().override(**model_execution.entry_leaf_values(choices))
