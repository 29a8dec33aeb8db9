"""Megatron-Core and Megatron Bridge on a CPU. Import it only in a child: it patches torch, and none of their files."""

import contextlib
import importlib.machinery
import importlib.util
import sys
import typing
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch.utils._device
import typing_extensions

_load_from_bytes = torch.storage._load_from_bytes
typing.override = typing_extensions.override
# One module imports Triton unguarded, for kernels that a CPU never runs.
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()
torch.cuda.current_device = lambda: torch.device("cpu")
torch.cuda.synchronize = lambda *_, **__: None
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self

from megatron.core import parallel_state as mpu  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig  # noqa: E402


def _on_cpu(factory):
    def make(*args, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*args, **options)

    return make


torch.utils._device._device_constructors()  # It caches the real factories, which `with torch.device("meta")` needs.
for _name in ("empty", "zeros", "ones", "tensor", "arange", "full"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))
random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()


def _import_bridge():
    """The converter alone: the packages' __init__ files would pull in every model, and GPU libraries."""
    for name in ("", ".models", ".models.qwen", ".models.deepseek", ".peft"):
        name = f"megatron.bridge{name}"
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    absent = ("transformer_engine", "transformer_engine.pytorch")
    hybrid = ("models.hybrid.hybrid_layer_specs", "post_training.modelopt.hybrid.model_specs")
    for name in (*absent, *(f"megatron.core.{name}" for name in hybrid)):
        sys.modules[name] = MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
    for name in ("qwen.qwen2_bridge", "qwen.qwen3_bridge", "qwen.qwen3_moe_bridge", "deepseek.deepseek_v3_bridge"):
        importlib.import_module(f"megatron.bridge.models.{name}")
    from megatron.bridge.models.conversion.auto_bridge import AutoBridge

    for name in absent:
        del sys.modules[name]
    return AutoBridge


AutoBridge = _import_bridge()
# Megatron puts a loader of its own into the pickles of CPU tensors, which SGLang refuses. A GPU's go as IPC handles.
torch.storage._load_from_bytes = _load_from_bytes


def build(hf, *, tp=1, pp=1, ep=1, vp=None, **changes):
    """This rank's model chunks for a Hugging Face config, with the vocabulary padded as Megatron's training pads it."""
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tp, pp, vp, expert_model_parallel_size=ep)
    experts = getattr(hf, "n_routed_experts", None) or getattr(hf, "num_experts", None)
    settings = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": hf.head_dim,
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": experts and hf.moe_intermediate_size,
        "add_qkv_bias": hf.model_type == "qwen2",
        "qk_layernorm": hf.model_type != "qwen2",
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "normalization": "RMSNorm",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": ep,
    }
    if is_latent := hf.model_type == "deepseek_v3":
        settings |= {
            "q_lora_rank": hf.q_lora_rank,
            "kv_lora_rank": hf.kv_lora_rank,
            "qk_head_dim": hf.qk_nope_head_dim,
            "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
            "v_head_dim": hf.v_head_dim,
            "moe_layer_freq": [int(layer >= hf.first_k_dense_replace) for layer in range(hf.num_hidden_layers)],
            "moe_shared_expert_intermediate_size": hf.moe_intermediate_size,
            "moe_router_enable_expert_bias": True,
            "moe_router_score_function": "sigmoid",
        }
    config = (MLATransformerConfig if is_latent else TransformerConfig)(**settings | changes)
    config.share_embeddings_and_output_weights = hf.tie_word_embeddings
    padded = -(-hf.vocab_size // (128 * tp)) * 128 * tp if tp > 1 else hf.vocab_size  # Bridge pads only as it cuts.
    chunks = []
    for stage in range(vp) if vp else [None]:
        spec = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=stage)
        if is_latent:
            for layer in spec.layer_specs:  # Megatron's own attention takes no latent sizes, and it has no weights.
                layer.submodules.self_attention.submodules.core_attention = torch.nn.Identity
        ends = {
            "pre_process": mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            "post_process": mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            "share_embeddings_and_output_weights": hf.tie_word_embeddings,
        }
        chunks.append(GPTModel(config, spec, padded, 64, position_embedding_type="rope", vp_stage=stage, **ends))
    return chunks


def exported(bridge, chunks, vocabulary):
    """Bridge's export, less the padding that it keeps."""
    return {
        name: (tensor[:vocabulary] if name in ("model.embed_tokens.weight", "lm_head.weight") else tensor).clone()
        for name, tensor, *_ in bridge.export_hf_weights(chunks, show_progress=False)
    }


def step(model):
    """Forward and backward through Megatron's pipeline schedule, and an optimiser step."""
    tokens = torch.arange(16)[None]

    def forward(_, model):
        losses = model(tokens, tokens, torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1), labels=tokens + 1)
        return losses, lambda losses: (losses.mean(), {})

    options = {"num_microbatches": 1, "seq_length": 16, "micro_batch_size": 1, "forward_only": False}
    get_forward_backward_func()(forward_step_func=forward, data_iterator=None, model=model, **options)
    for name, parameter in model.named_parameters():
        if "q_layernorm" in name or "k_layernorm" in name:  # Each rank sees only its own heads.
            dist.all_reduce(parameter.grad, group=mpu.get_tensor_model_parallel_group())
    torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.2).step()
    model.zero_grad()
