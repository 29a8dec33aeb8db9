"""What vLLM's layers and runners say about their tensors. It imports nothing of vLLM's.

SGLang's linear layers and embeddings descend from vLLM's, so the rules in `sglang/` read both.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from weighbridge.checker.hints import Hints
from weighbridge.checker.model import sharding
from weighbridge.checker.model.engines.base import Conventions, Derived, Recipe, own
from weighbridge.checker.model.engines.vllm.lora import SLOTS
from weighbridge.checker.model.sharding import Layer
from weighbridge.checker.model.weights import REWRITTEN, SHUFFLED, LiveWeight, Part, Span, StoredLayout, Unmappable

_PLAIN_LOADERS = {"DeepseekV3ForCausalLM", "LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"}
"""The table of families describes SGLang's loaders. These of vLLM's are known to do the same."""
_WORKING_MEMORY = ("kv_cache", "topk_indices_buffer", "eplb_state")


def _absorbed(keys: bool) -> Callable[[Any, torch.Tensor], Recipe]:
    """MLA's halves of each head of `kv_b_proj`: views of it, or decoded copies if it is quantised."""

    def recipe(module: Any, held: torch.Tensor) -> Recipe:
        if held.dim() != 3:
            raise Unmappable(SHUFFLED)
        split = module.qk_nope_head_dim
        half = slice(0, split) if keys else slice(split, None)
        return Recipe(held if keys else held.mT, lambda source: source.unflatten(0, (len(held), -1))[:, half])

    return recipe


class VLLM(Conventions):
    scratch_owners = (("a batch's state", ("update_metadata", "add_lora_linear")),)
    workspaces = ("_k_scale_cpu", "_v_scale_cpu")
    runtime_scales = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")
    derived = {  # noqa: RUF012
        "W_UK_T": Derived("kv_b_proj.weight", _absorbed(keys=True), reloaded=True),
        "W_UV": Derived("kv_b_proj.weight", _absorbed(keys=False), reloaded=True),
    }

    def is_engine(self, fields: Mapping[str, Any]) -> bool:
        # The compilation config lists the layers of the target and of the draft alike.
        return "static_forward_context" in fields or ("compilation_config" in fields and "scheduler_config" in fields)

    def runner(self, runner: Any) -> tuple[dict[str, Any], Hints] | None:
        if (config := own(runner, "vllm_config")) is None:
            return None
        graphs = config.compilation_config.cudagraph_mode
        captured = graphs is not None and graphs.name != "NONE" and not config.model_config.enforce_eager
        overrides = config.model_config.hf_overrides
        return {}, Hints(
            graphs_captured=captured,
            scratch=scratch_of(runner.get_model()),
            overrides=overrides if isinstance(overrides, dict) else {},
            context_length=config.model_config.max_model_len,
        )

    def follows_its_family(self, root: Any) -> bool:
        return not type(root).__module__.startswith("vllm.") or type(root).__name__ in _PLAIN_LOADERS

    def weights(self, layer: Layer) -> list[LiveWeight] | None:
        facts = getattr(layer.module, "__dict__", {})
        if "_k_scale" in layer.tensors:
            return _attention(layer)
        return _routed_experts(layer) if "moe_config" in facts and "local_num_experts" in facts else None


def _attention(layer: Layer) -> list[LiveWeight]:
    """A checkpoint's KV scales end in `_k_scale` and `_v_scale`, if the cache is FP8 and the model is quantised."""
    kv_dtype = str(own(layer.module, "kv_cache_dtype"))
    is_read = kv_dtype.startswith("fp8") and "per_token" not in kv_dtype and hasattr(layer.module, "quant_method")
    if not is_read:
        return [sharding.whole(layer)]
    scales = {leaf: layer.tensors.pop(f"_{leaf}") for leaf in ("k_scale", "v_scale") if f"_{leaf}" in layer.tensors}
    for leaf, local in scales.items():  # vLLM loads them in the model's dtype, and keeps them in float32.
        narrow = local.tensor.to(own(layer.module, "dtype") or torch.bfloat16)
        scales[leaf] = local._replace(tensor=narrow) if narrow.float().equal(local.tensor) else local
    loaded = LiveWeight(scales, [StoredLayout([Part(layer.path)])])
    loaded.doubt = "AMD's FP8 doubles it" if torch.version.hip else ""
    return [loaded, sharding.whole(layer)]


def _routed_experts(layer: Layer) -> list[LiveWeight] | None:
    """`w13_weight` (slots, gate and up, hidden) and `w2_weight` (slots, hidden, intermediate), under TP and EP."""
    first, second = layer.take("w13_"), layer.take("w2_")
    if not first and not second:
        return None
    module, config = layer.module, layer.module.moe_config
    parallel = config.moe_parallel_config
    shard = parallel.tp_rank, parallel.tp_size
    length, hidden = config.intermediate_size_per_partition, config.hidden_dim_unpadded or config.hidden_dim
    inputs = Span.shard(config.intermediate_size_per_partition_unpadded or length, *shard)
    spans = [inputs._replace(at=at) for at in ((0, length) if config.is_act_and_mul else (0,))]
    experts = _experts_in_slots(module)
    path = layer.path.removesuffix(".routed_experts")
    up, down = sharding.stacked_experts(path, first, second, spans, inputs, experts)
    up.outputs, down.input_padding = length * len(spans), length - inputs.size
    if config.hidden_dim > hidden:
        up.inputs, up.input_padding = Span.shard(hidden, 0, 1), config.hidden_dim - hidden
        down.outputs = config.hidden_dim
        down.layouts = [one._replace(parts=[one.parts[0]._replace(span=up.inputs)]) for one in down.layouts]
    for weight in (up, down):
        weight.shard, weight.width = shard, shard[1] * parallel.ep_size
        if config.has_bias or own(config, "tp_shard_with_padding"):
            weight.doubt = REWRITTEN
        elif len(experts) != module.local_num_experts:
            weight.doubt = "it fuses shared experts with the routed ones"
    return [up, down, sharding.whole(layer)]


def _experts_in_slots(module: nn.Module) -> tuple[int, ...]:
    """Under EP, a table has each expert's slot on this rank, or -1."""
    table = module._buffers.get("_expert_map")
    if table is None:
        return tuple(range(own(module, "local_num_experts")))
    slots = table[: own(module, "global_num_experts")].tolist()
    return tuple(expert for slot, expert in sorted((slot, expert) for expert, slot in enumerate(slots)) if slot >= 0)


def scratch_of(model: nn.Module) -> list[Any]:
    """vLLM hangs the KV cache and the adapters' slots on the model's own layers."""
    owners = (vars(module).get(name) for module in model.modules() for name in (*_WORKING_MEMORY, *SLOTS))
    return [owner for owner in owners if owner is not None and not isinstance(owner, nn.Module)]
