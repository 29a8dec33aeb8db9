"""Reads the settings and the RoPE tables that a decoder's layers really compute with.

SGLang, vLLM and transformers give these much the same attribute names, so one reader serves them all.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from weighbridge.checker.model.engines.base import count, own

Value = bool | int | float | str | None
Fields = Mapping[str, Any]
_PLAIN = (float, type(None), int, str)

_TOWER = re.compile(r"visual|vision|audio|speech|tower|projector|merger|resampler|encoder|connector|mlp_AR|vit\b")
"""Modules that a config of their own describes."""
_PLAIN_TABLES = {
    *("RotaryEmbedding", "MRotaryEmbedding", "MRotaryEmbeddingInterleaved", "Ernie4_5_VLRotaryEmbedding"),
    *("Llama3RotaryEmbedding", "Gemma4RotaryEmbedding", "LinearScalingRotaryEmbedding"),
    *("DynamicNTKScalingRotaryEmbedding", "DynamicNTKAlphaRotaryEmbedding", "DeepseekScalingRotaryEmbedding"),
    *("YaRNScalingRotaryEmbedding", "YaRNScalingMRotaryEmbedding"),
}
"""Classes whose `cos_sin_cache` has a row for each position from 0: the cosines, then the sines."""
FIXED_TABLE = re.compile(r"(?:cos_sin_cache|freqs_cis?)$")
"""Attributes that hold a rotary table of any form, whose rows follow from the config alone."""
ANY_TABLE = re.compile(rf"{FIXED_TABLE.pattern}|(?:(?:cos|sin)_cached?(?:_total)?|original_inv_freq)$")
"""With those that a module may make anew, with another base, for a longer sequence."""


class Setting(NamedTuple):
    module: str
    field: str
    """What most configs call it."""
    value: Value

    @property
    def name(self) -> str:
        return self.module + self.field


class Table(NamedTuple):
    """A row of cosines and sines for each position or, with one axis, just the frequencies."""

    name: str
    tensor: torch.Tensor
    theta: float | None
    """The base that its module names."""
    scaling: str
    """How its module says that it scales, in words."""
    amplitude: float = 1.0
    """What the module multiplies cosines and sines by, if the table holds only frequencies."""
    length: int = 0
    """The positions that the module was made for, if its frequencies may depend on them."""
    layer_type: str = ""
    first_row: int = 0
    """Where it starts in the tensor of its name."""

    @property
    def width(self) -> int:
        return self.tensor.shape[1] if self.tensor.dim() == 2 else 2 * len(self.tensor)


@functools.lru_cache(maxsize=1 << 14)
def is_decoder(prefix: str) -> bool:
    return not _TOWER.search(prefix)


def read(prefix: str, module: nn.Module) -> list[Setting | Table]:
    fields = module.__dict__
    if not is_decoder(prefix):
        return []
    found: list[Setting | Table] = []
    for mark in _IN_ORDER:
        if mark in fields:
            found += [Setting(prefix, *pair) for pair in _READERS[mark](fields) if isinstance(pair[1], _PLAIN)]
    if "rotary_dim" in fields:
        found += _rows(prefix, module)
    if "rope_type" in fields:
        found += _frequencies(prefix, module)
    return found


Pairs = Iterator[tuple[str, Any]]


def _present(fields: Fields, **attributes: str) -> Pairs:
    return ((field, fields[attribute]) for field, attribute in attributes.items() if attribute in fields)


def _positive(value: Any) -> Any:
    return value if isinstance(value, int | float) and value > 0 else None


def _epsilon(attribute: str) -> Callable[[Fields], Pairs]:
    def reader(fields: Fields) -> Pairs:
        if isinstance(fields[attribute], int | float):
            yield "norm_eps", fields[attribute]

    return reader


def _radix_attention(fields: Fields) -> Pairs:
    if "tp_q_head_num" in fields and not fields.get("is_cross_attention"):
        # SGLang counts the tokens before the present one.
        window = _positive(fields.get("sliding_window_size"))
        yield "sliding_window", window and window + 1
        yield "attn_logit_softcapping", _positive(fields["logit_cap"])


def _paged_attention(fields: Fields) -> Pairs:
    """vLLM's layer hands its settings to the backend's object, which the kernels read."""
    backend = getattr(fields["impl"], "__dict__", {})
    yield from _present(backend, attention_scale="scale")
    if "logits_soft_cap" in backend:
        yield "attn_logit_softcapping", _positive(backend["logits_soft_cap"])
    if "scale" in backend and "sliding_window" in fields:
        yield "sliding_window", _positive(fields["sliding_window"])


def _attention(fields: Fields) -> Pairs:
    # SGLang's and vLLM's outer modules keep a `scaling` too, which only MLA's kernels read again.
    is_eager = "is_causal" in fields and "layer_idx" in fields
    if (is_eager or "tp_q_head_num" in fields or "kv_lora_rank" in fields) and not fields.get("is_cross_attention"):
        yield "attention_scale", fields["scaling"]
    if is_eager:
        for field, value in _present(fields, sliding_window="sliding_window"):
            yield field, _positive(value)
        yield from _present(fields, attn_logit_softcapping="attn_logit_softcapping")


def _logits(cap: str, scale: str) -> Callable[[Fields], Pairs]:
    def reader(fields: Fields) -> Pairs:
        yield "final_logit_softcapping", _positive(fields[cap])
        if scale in fields:
            yield "logit_scale", 1.0 if fields[scale] is None else fields[scale]

    return reader


def _top_k(fields: Fields) -> Pairs:
    config = fields["topk_config"]
    routing = getattr(config, "__dict__", {})
    if type(routing.get("top_k")) is int:
        shared = getattr(config, "num_shared_topk_slots", None) or count(config, "num_fused_shared_experts")
        yield "num_experts_per_tok", routing["top_k"] - shared
    if routing.get("custom_routing_function") is None:
        yield from _present(routing, norm_topk_prob="renormalize", scoring_func="scoring_func")
        if routing.get("use_grouped_topk"):
            yield from _present(routing, n_group="num_expert_group", topk_group="topk_group")
        if routing.get("apply_routed_scaling_factor_on_output"):
            yield from _present(routing, routed_scaling_factor="routed_scaling_factor")


def _router(fields: Fields) -> Pairs:
    yield from _present(fields, norm_topk_prob="norm_topk_prob", num_experts_per_tok="top_k")
    yield from _present(fields, n_group="n_group", topk_group="topk_group")


def _routed_scale(fields: Fields) -> Pairs:
    """That of the block. Its experts and its router may be given 1, so that the factor is applied once."""
    if "norm_topk_prob" in fields or "experts" in fields["_modules"]:
        yield "routed_scaling_factor", fields["routed_scaling_factor"]


def _rotary(fields: Fields) -> Pairs:
    if "is_neox_style" in fields:
        yield "rope_interleave", not fields["is_neox_style"]
    if type(fields["rotary_dim"]) is int and _positive(fields.get("head_size")):
        rotated = 2 * fields["rope_angles"] if "rope_angles" in fields else fields["rotary_dim"]
        yield "partial_rotary_factor", rotated / fields["head_size"]
    if isinstance(sections := fields.get("mrope_section"), list | tuple):
        yield "mrope_section", str(list(sections))
        yield from _present(fields, mrope_interleaved="mrope_interleaved")


_READERS: dict[str, Callable[[Fields], Pairs]] = {
    "variance_epsilon": _epsilon("variance_epsilon"),
    "eps": _epsilon("eps"),
    "logit_cap": _radix_attention,
    "impl": _paged_attention,
    "scaling": _attention,
    "final_logit_softcapping": _logits("final_logit_softcapping", "logit_scale"),
    "soft_cap": _logits("soft_cap", "scale"),
    "topk_config": _top_k,
    "norm_topk_prob": _router,
    "routed_scaling_factor": _routed_scale,
    "rotary_dim": _rotary,
}
_IN_ORDER = sorted(_READERS)
MARKS = frozenset({*_READERS, "rope_type"})
"""`read` finds nothing in a module that has none of these attributes."""


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    held = {**module.__dict__, **module._buffers}
    return {name: one for name, one in held.items() if isinstance(one, torch.Tensor) and one.is_floating_point()}


def _rows(prefix: str, module: nn.Module) -> Iterator[Table]:
    kind, width = type(module).__name__, count(module, "rotary_dim")
    is_long = kind == "Phi3LongRoPEScaledRotaryEmbedding"
    factors = own(module, "scaling_factors") or [own(module, "scaling_factor")]
    if not (is_long or kind in _PLAIN_TABLES) or count(module, "position_start") or len(factors) > 1 or width % 2:
        return
    tensors = _tensors(module)
    source, cast = own(module, "_cos_sin_cache_cast") or (None, None)
    if cast is not None and source is tensors.get("cos_sin_cache"):
        tensors["_cos_sin_cache_cast[1]"] = cast
    words = kind.removesuffix("RotaryEmbedding").removesuffix("Scaling") or "none"
    words += f", factor {factors[0]:g}" if factors[0] else ""
    stretched = int(count(module, "max_position_embeddings") * factors[0]) if factors[0] and "Llama3" not in kind else 0
    short = count(module, "original_max_position_embeddings")
    for name, tensor in tensors.items():
        if "cos_sin_cache" not in name or tensor.dim() != 2 or tensor.shape[1] != width:
            continue
        table = Table(prefix + name, tensor, _positive(own(module, "base")), words, length=stretched)
        if not is_long:
            yield table._replace(length=count(module, "max_position_embeddings")) if "Alpha" in kind else table
        elif name.startswith("long_short"):
            yield table._replace(tensor=tensor[:short], length=short)
            yield table._replace(tensor=tensor[short:], length=max(len(tensor) - short, short + 1), first_row=short)
        else:
            yield table._replace(length=short if name.startswith("short") else max(len(tensor), short + 1))


def _frequencies(prefix: str, module: nn.Module) -> Iterator[Table]:
    """transformers keeps the frequencies, one set for each type of layer, and makes cosines and sines as it goes."""
    kinds = own(module, "rope_type")
    for name, tensor in _tensors(module).items():
        if not name.endswith("inv_freq") or tensor.dim() != 1 or name.endswith("long_inv_freq"):
            continue
        stem = name.removesuffix("inv_freq").removesuffix("original_")
        kind = kinds.get(stem[:-1]) if isinstance(kinds, dict) else kinds
        amplitude = own(module, f"{stem}attention_scaling")
        if isinstance(kind, str) and isinstance(amplitude, int | float):
            grown = int(own(module, f"{stem}max_seq_len_cached", own(module, "max_seq_len_cached", 0)))
            length = grown if kind == "dynamic" and "original" not in name else 0
            if type(module).__name__.startswith("Ernie4_5_VL"):  # It orders them by the axis that they encode.
                tensor = tensor.sort(descending=True).values
            yield Table(prefix + name, tensor, None, kind.replace("default", "none"), amplitude, length, stem[:-1])
