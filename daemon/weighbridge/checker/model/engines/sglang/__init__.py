"""What SGLang's layers and runners say about their tensors. It imports nothing of SGLang's."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from weighbridge.checker.formats import Metadata, numbers
from weighbridge.checker.hints import Hints
from weighbridge.checker.model import sharding
from weighbridge.checker.model.engines.base import Conventions, Derived, Recipe, Stack, count, own, tile
from weighbridge.checker.model.engines.sglang.experts import is_packed, method_of, stack_of
from weighbridge.checker.model.engines.sglang.layers import OWN_LOADER, RULES, has_own_rule, is_cut
from weighbridge.checker.model.engines.sglang.lora import read_adapters
from weighbridge.checker.model.engines.transformers import spare_layers
from weighbridge.checker.model.sharding import Layer
from weighbridge.checker.model.weights import MAYBE_SHUFFLED, PADDING, SHUFFLED, LiveWeight, Rows, Unmappable

_SHUFFLED = {"is_shuffled", "is_marlin_converted", "aiter_bpreshuffled", "is_swizzled_scales"}
_SHUFFLING_METHODS = {"use_intel_amx_backend", "use_marlin", "_mega_moe_weights_built", "w13_swiglu_interleaved"}
_SHUFFLING_BACKENDS = {"use_flashinfer_trtllm_moe", "use_flashinfer_mxfp4_moe", "use_triton_kernels"}
"""Flags on a module or on its `quant_method`. These backends leave some formats as they are."""
_EXPERT_PREFIXES = ("w13_", "w1_", "w2_", "w3_")
_SHARED_WITH_TARGET = re.compile(r"^(?:model\.embed_tokens|lm_head)\.")


# Derived tensors


def _absorbed(keys: bool) -> Callable[[Any, torch.Tensor], Recipe]:
    """MLA keeps the key half and the value half of each head of `kv_b_proj` apart, to fold them into attention."""

    def recipe(module: Any, held: torch.Tensor) -> Recipe:
        split, block_scaled = module.qk_nope_head_dim, bool(own(module, "use_deep_gemm_bmm"))
        if held.dim() != 3 or own(module, "use_intel_amx_backend"):
            raise Unmappable(SHUFFLED)
        half = slice(0, split) if keys else slice(split, split + module.v_head_dim)
        scale = getattr(module, "w_scale", None)
        return Recipe(
            held.mT if keys == block_scaled else held,
            lambda source: source.unflatten(0, (len(held), split + module.v_head_dim))[:, half],
            raw=block_scaled,
            scale=scale if isinstance(scale, torch.Tensor) and held.dtype in numbers.FP8 else None,
        )

    return recipe


def _absorbed_scale(keys: bool) -> Callable[[Any, torch.Tensor], Recipe]:
    def recipe(module: Any, held: torch.Tensor) -> Recipe:
        block = _block_size(module.kv_b_proj)
        if not own(module, "use_deep_gemm_bmm") or not block:
            raise Unmappable("its format has no known values")
        half = slice(module.qk_nope_head_dim // block[0]) if keys else slice(module.qk_nope_head_dim // block[0], None)
        return Recipe(held.mT if keys else held, lambda source: source.unflatten(0, (len(held), -1))[:, half], raw=True)

    return recipe


def _one_more(module: Any, held: torch.Tensor) -> Recipe:
    return Recipe(held, lambda weight: weight.to(held.device, held.dtype) + 1, raw=True)


class SGLang(Conventions):
    scratch_owners = (
        ("a KV cache", ("get_key_buffer",)),
        ("an attention backend", ("init_forward_metadata",)),
        ("a token dispatcher", ("dispatch", "combine")),
        ("a batch's state", ("prepare_lora_batch",)),
        ("a batch's state", ("init_new",)),
    )
    caches = ("_cache_permute_indices",)
    workspaces = ("workspace",)
    runtime_scales = ("q_scale", "k_scale", "v_scale", "prob_scale")
    tables = ("cos_sin_cache",)
    loose_scales = ("weight_scale_inv", "weight_scale")
    skip_marks = (("_skip_weight_check", "_weight_checker_ignored_buffers"),)
    power_of_two_flags = ("format_ue8m0",)
    number_suffixes = ("_float",)
    mirrors = (("output_offset", "lora_offsets"), ("output_offset_cpu", "lora_offsets"))
    shuffle_flags = tuple(_SHUFFLED)
    derived = {  # noqa: RUF012
        "w_kc": Derived("kv_b_proj.weight", _absorbed(keys=True), reloaded=True),
        "w_vc": Derived("kv_b_proj.weight", _absorbed(keys=False), reloaded=True),
        "w_scale": Derived("kv_b_proj.weight", None),
        "w_scale_k": Derived("kv_b_proj.weight_scale_inv", _absorbed_scale(keys=True)),
        "w_scale_v": Derived("kv_b_proj.weight_scale_inv", _absorbed_scale(keys=False)),
        "gemma_weight": Derived("weight", _one_more),
        "_block_fp8_bf16_weight": Derived("weight", lambda module, held: Recipe(held)),
    }

    def is_engine(self, fields: Mapping[str, Any]) -> bool:
        return "server_args" in fields and any(name in fields for name in ("model", "model_runner", "tp_worker"))

    def runner(self, runner: Any) -> tuple[dict[str, Any], Hints]:
        manager = own(runner, "lora_manager")
        pools = ("token_to_kv_pool", "token_to_kv_pool_allocator", "req_to_token_pool", "attn_backend")
        # Traffic decides which adapter sits in which slot of the pool.
        owners = (*(own(runner, name) for name in pools), own(manager, "memory_pool"), own(manager, "lora_backend"))
        graphs = (
            own(runner, name) for name in ("graph_runner", "decode_cuda_graph_runner", "prefill_cuda_graph_runner")
        )
        # Where prefill graphs are off, SGLang puts its eager runner in their place.
        captured = any(graph is not None and graph is not own(runner, "eager_runner") for graph in graphs)
        reader = partial(read_adapters, manager) if own(manager, "lora_refs") else None
        config = own(runner, "model_config")
        hints = Hints(
            graphs_captured=captured,
            scratch=[owner for owner in owners if owner is not None],
            overrides=own(config, "model_override_args") or {},
            context_length=count(config, "context_len"),
            adapters=reader,
        )
        return {"lora": adapters} if (adapters := own(manager, "loras")) else {}, hints

    def has_loader(self, root: Any) -> bool:
        return hasattr(type(root), "post_load_weights") or hasattr(type(root), "load_weights")

    def post_processor(self, module: nn.Module) -> Any:
        return method_of(module)

    def loads_buffers(self, root: Any) -> bool:
        """A loader looks names up among the parameters. Few look at buffers too, and their code shows it."""
        code = getattr(inspect.unwrap(getattr(type(root), "load_weights", None)), "__code__", None)  # type: ignore[arg-type]
        return code is None or any("buffer" in name or "state_dict" in name for name in code.co_names)

    def weights(self, layer: Layer) -> list[LiveWeight] | None:
        facts = getattr(layer.module, "__dict__", {}).keys()
        for marks, rule in RULES:
            if marks <= facts:
                return rule(layer)
        return None

    def annotate(self, layer: Layer, weights: list[LiveWeight]) -> None:
        facts = getattr(layer.module, "__dict__", {})
        method = method_of(layer.module)
        for weight in weights:
            if weight.may_be_cut:
                weight.cut_by_head = [leaf for leaf, local in weight.tensors.items() if is_cut(leaf, local.tensor)]
                if not layer.family.known and any(has_own_rule(n, one.tensor) for n, one in weight.tensors.items()):
                    place = layer.hints.placement
                    weight.doubt, weight.shard = OWN_LOADER, (place.tp_rank, place.tp_size)
            weight.widened = ("sinks",)
            if "output_size" in facts:
                weight.features = facts["output_size"], facts.get("input_size", 0)
            if len(weight.tensors) > 1 + ("bias" in weight.tensors):
                config, codes = own(method, "quant_config"), weight.tensors[weight.main_leaf].name.rpartition(".")[2]
                weight.block, weight.group = _block_size(layer.module, codes), count(config, "group_size")
                if weight.block and (stored := _block_size(config)):
                    weight.repeats = max(stored[0] // weight.block[0], 1), max(stored[1] // weight.block[1], 1)
                weight.own_scales = getattr(method, "is_checkpoint_fp8_serialized", True) is False
        held = [tensor for tensor in facts.get("_parameters", {}).values() if tensor is not None and tensor.__dict__]
        if method is None and not held and _SHUFFLED.isdisjoint(facts):
            return
        holders = facts, getattr(method, "__dict__", {}), *map(vars, held)
        flags = {flag for holder in holders for flag in holder.keys() & _FLAGS if holder[flag] is True}
        marlin = "marlin" in f"{type(method).__name__} {type(facts.get('scheme')).__name__}".lower()
        for weight in weights:
            weight.post_processed, weight.requantised = method is not None, "format_ue8m0" in flags
            weight.optional = ("g_idx", "weight_g_idx", "g_idx_sort_indices")
            if marlin or flags & (_SHUFFLED | _SHUFFLING_METHODS):
                weight.kernel_layout = SHUFFLED
            elif flags & _SHUFFLING_BACKENDS or is_packed(weight):
                weight.kernel_layout = MAYBE_SHUFFLED

    def metadata(self, module: nn.Module | None, codes: str) -> Metadata:
        inputs = count(module, "input_size_per_partition", "in_features")
        return Metadata(_block_size(module, codes), _output_widths(module), inputs)

    def stack(self, module: nn.Module | None, attribute: str, tensor: torch.Tensor, name: str) -> Stack | None:
        slots, parameters = count(module, "num_local_experts"), own(module, "_parameters", {})
        if own(tensor, "_sglang_require_global_experts"):
            return None
        if tensor.dim() >= 3:
            is_stack = len(tensor) == slots or attribute.startswith(_EXPERT_PREFIXES)
        else:
            # The load balancer moves every parameter that has a row for each local expert, whatever its name.
            is_stack = attribute.startswith(_EXPERT_PREFIXES) or (len(tensor) == slots and attribute in parameters)
        return stack_of(module) if is_stack else None

    def rows(self, layer: Layer, attribute: str, tensor: torch.Tensor) -> tuple[Rows, ...] | None:
        if tensor.dim() == 3 and attribute.startswith("w13_weight") and tensor.shape[1] % 2 == 0:
            return tile(("gate", "up"), [tensor.shape[1] // 2] * 2)
        if tensor.dim() not in (1, 2) or not attribute.startswith(("weight", "bias")):
            return None
        rows = len(tensor)
        if (shard := own(layer.module, "shard_indices")) is not None:
            names = ("num_org_elements", "num_org_vocab_padding", "num_added_elements", "num_added_vocab_padding")
            sizes = [getattr(shard, name, 0) for name in names]
            return tile(("", PADDING, "", PADDING), sizes) if sum(sizes) == rows and sizes[1] + sizes[3] else ()
        widths = _output_widths(layer.module)
        if len(widths) < 2 or not (total := sum(widths)):
            return None
        if rows == len(widths) and tensor.dim() == 1:
            widths, total = (1,) * rows, rows
        if (rows != total and "scale" not in attribute) or any(width * rows % total for width in widths):
            return ()
        is_qkv = "qkv" in type(layer.module).__name__.lower()
        labels = sharding.labels_of("qkv" if is_qkv else layer.name, len(widths))
        return tile(labels, [width * rows // total for width in widths])

    def states_padding(self, module: nn.Module | None, rows: int) -> bool:
        if own(module, "shard_indices") is not None:
            return True
        return bool(count(module, "org_vocab_size")) and count(module, "vocab_size") != rows


_FLAGS = _SHUFFLED | _SHUFFLING_METHODS | _SHUFFLING_BACKENDS | {"format_ue8m0"}


def _output_widths(module: nn.Module | None) -> tuple[int, ...]:
    """The rows that this rank holds of each projection in a fused layer."""
    widths = own(module, "output_partition_sizes") or own(module, "logical_widths")
    return tuple(widths) if isinstance(widths, list | tuple) and all(type(width) is int for width in widths) else ()


def _block_size(module: nn.Module | None, codes: str = "") -> tuple[int, int] | None:
    method = method_of(module)
    owners = (module, method, own(method, "quant_config"), own(module, "scheme"), own(module, "quant_config"))
    fields = [owner.__dict__ for owner in owners if hasattr(owner, "__dict__")]
    for name in (f"{codes}_block_size", "weight_block_size", "block_size"):
        for facts in fields:
            block = facts.get(name)
            if block is not None and isinstance(block, list | tuple) and len(block) == 2:
                rows, cols = block
                if type(rows) is type(cols) is int and rows > 0 and cols > 0:
                    return rows, cols
    return None


def draft_naming(draft: Any, target: Any, stored: Callable[[str], object]) -> Callable[[str], str] | None:
    """Live name -> checkpoint name, if the draft is a head that the target's own checkpoint holds."""
    spare = spare_layers(target)
    layer = f"model.layers.{spare[0]}" if spare else ""
    if hasattr(getattr(draft, "model", None), "decoder") and stored(f"{layer}.eh_proj.weight"):
        prefix, inner = layer, r"^model(?:\.decoder)?(?=\.)"
    elif "MTP" in type(draft).__name__ and stored("mtp.fc.weight"):
        prefix, inner = "mtp.", r"^(?:model\.)?"
    else:
        return None
    return lambda name: name if _SHARED_WITH_TARGET.match(name) else re.sub(inner, prefix, name, count=1)
