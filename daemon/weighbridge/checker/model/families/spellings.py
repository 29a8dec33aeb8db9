"""Names that mean the same in any model. Families borrow each other's, so these hold for those without a row too."""

import re
from functools import lru_cache

from weighbridge.checker.names import unwrapped

_SPELLINGS = {
    "a language model inside another": {r"^(?:(?:model|language_model|backbone)\.)+": ""},
    "vision towers": {
        r"(?<=\.)vision_model\.": "",
        r"\.self_attn\.attn\.(?=\w*proj\.)": ".self_attn.",
        r"(?<=attn|tion)\.(?:out_)?proj\.": ".o_proj.",
        r"\.qkv\.": ".qkv_proj.",
    },
    "Mixtral": {
        r"\.(?:block_sparse_moe|feed_forward)\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    },
    "Qwen's shared expert": {r"\.shared_expert\.": ".shared_experts."},
    "routers": {
        r"\.mlp\.router\.(?:gate\.|layer\.)?": ".mlp.gate.",
        r"\.(?:gate|experts|moe_statics)\.e_score_correction_bias$": ".e_score_correction_bias",
    },
    "KV-cache scales": {r"(?:\.mla_attn)*\.(?:attn|attn_mqa|mla_attn|[kv]_proj)\.(?=[kv]_scale$)": "."},
    "attention without a module of its own": {r"\.self_attn\.": "."},
    "Mamba": {r"^embeddings\.weight$": "embed_tokens.weight", r"^norm_f\.": "norm.", r"\.A_log$": ".A"},
    "BERT": {r"Norm\.gamma$": "Norm.weight", r"Norm\.beta$": "Norm.bias"},
}
_IN_ORDER = [(re.compile(pattern), plain) for row in _SPELLINGS.values() for pattern, plain in row.items()]


@lru_cache(maxsize=16384)
def spelling(name: str) -> str:
    """What a live name and a checkpoint's have in common if they stand for the same tensor."""
    name = unwrapped(name)
    for pattern, plain in _IN_ORDER:
        name = pattern.sub(plain, name)
    return name
