"""What Hugging Face calls each of Megatron-Core's tensors."""

import re
from collections.abc import Mapping
from typing import Any

QKV, GATE_AND_UP = "{qkv}", "{gate_and_up}"
"""Stand in a name where one tensor of Megatron's is several."""
VOCABULARY = ("model.embed_tokens.weight", "lm_head.weight")

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": VOCABULARY[0],
    "output_layer.weight": VOCABULARY[1],
    "decoder.final_layernorm.weight": "model.norm.weight",
    "decoder.final_layernorm.bias": "model.norm.bias",
}

# Each key is followed by `weight` or `bias`. Transformer Engine fuses a norm into the layer after it.
_IN_A_LAYER = {
    "input_layernorm.": "input_layernorm.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.linear_qkv.": f"self_attn.{QKV}.",
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "self_attention.linear_proj.": "self_attn.o_proj.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "mlp.linear_fc1.": f"mlp.{GATE_AND_UP}.",
    "mlp.linear_fc2.": "mlp.down_proj.",
    "mlp.router.": "mlp.gate.",
    "mlp.router.expert_": "mlp.gate.e_score_correction_",
    "mlp.experts.experts.linear_fc1.": f"mlp.experts.{{expert}}.{GATE_AND_UP}.",
    "mlp.experts.experts.linear_fc2.": "mlp.experts.{expert}.down_proj.",
    "mlp.shared_experts.linear_fc1.": f"mlp.shared_experts.{GATE_AND_UP}.",
    "mlp.shared_experts.linear_fc2.": "mlp.shared_experts.down_proj.",
    "mlp.shared_experts.gate_": "mlp.shared_expert_gate.",
    "post_self_attn_layernorm.": "post_self_attn_layernorm.",
    "post_mlp_layernorm.": "post_mlp_layernorm.",
}
_WITH_LATENT_ATTENTION = _IN_A_LAYER | {
    "self_attention.linear_q_proj.": "self_attn.q_proj.",
    "self_attention.linear_q_down_proj.": "self_attn.q_a_proj.",
    "self_attention.q_layernorm.": "self_attn.q_a_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attn.q_a_layernorm.",
    "self_attention.linear_q_up_proj.": "self_attn.q_b_proj.",
    "self_attention.linear_kv_down_proj.": "self_attn.kv_a_proj_with_mqa.",
    "self_attention.kv_layernorm.": "self_attn.kv_a_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attn.kv_a_layernorm.",
    "self_attention.linear_kv_up_proj.": "self_attn.kv_b_proj.",
}
_AROUND_AN_MTP_LAYER = {
    "enorm.": "enorm.",
    "hnorm.": "hnorm.",
    "eh_proj.": "eh_proj.",
    "final_layernorm.": "shared_head.norm.",
}
_FAMILIES = {
    "qwen2_moe": {".shared_experts.": ".shared_expert."},
    "mixtral": {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."},
}
KNOWN_FAMILIES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", *_FAMILIES}
)
"""Those whose checkpoints are known to hold Megatron's values under these names, with nothing else done to them."""

_KEY = re.compile(
    r"(?P<block>decoder|mtp)\.layers\.(?:(?P<layer>\d+)\.)?(?:transformer_layer\.|mtp_model_layer\.)?"
    r"(?P<stem>.+)(?P<leaf>weight|bias)"
)


def name_of(key: str, leading: tuple[int, ...], settings: Any) -> str | None:
    """`key` is a ShardedTensor's, and `leading` its offsets along the axes that stand for layers and experts."""
    key = key.removeprefix("language_model.")
    found = _KEY.fullmatch(key)
    if found is None:
        return _OUTSIDE_LAYERS.get(key)
    table = _WITH_LATENT_ATTENTION if getattr(settings, "multi_latent_attention", False) else _IN_A_LAYER
    is_mtp = found["block"] == "mtp"
    stem = (table | _AROUND_AN_MTP_LAYER if is_mtp else table).get(found["stem"])
    numbers = ([int(found["layer"])] if found["layer"] else []) + list(leading)
    if stem is None or len(numbers) != 1 + ("{expert}" in stem):
        return None
    layer = numbers[0] + (settings.num_layers if is_mtp else 0)
    return f"model.layers.{layer}.{stem.replace('{expert}', str(numbers[-1]))}{found['leaf']}"


def in_family(name: str, config: Mapping[str, Any]) -> str:
    for usual, own in _FAMILIES.get(config.get("model_type", ""), {}).items():
        name = name.replace(usual, own)
    return name
