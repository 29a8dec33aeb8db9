"""Checkpoints for the real servers: SmolLM2, and tiny random models that transformers builds and saves."""

import functools
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# One more than SmolLM2's tokenizer has, so that SGLang pads the vocabulary.
VOCABULARY = 49_153
BLOCK = 128
FP8_MAX = 448.0

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 2, "head_dim": 64},
    "qwen2": {"num_key_value_heads": 2, "head_dim": 32},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 64},
    "qwen3_moe": {
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_intermediate_size": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 512,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}


@functools.cache
def smollm():
    """By the names of its files, since not every mirror of the hub lists a repository."""
    from huggingface_hub import hf_hub_download

    stems = ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config", "vocab")
    paths = [
        hf_hub_download(SMOLLM, name)
        for name in (*(f"{stem}.json" for stem in stems), "merges.txt", "model.safetensors")
    ]
    return Path(paths[0]).parent


def tiny(model_type, folder, seed=0, **changes):
    """Saves a random bf16 model in which no two tensors are equal, with SmolLM2's tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **COMMON | ARCHITECTURES[model_type] | changes)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.add_(torch.randn_like(tensor), alpha=0.02)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(smollm() / name, Path(folder) / name)
    return Path(folder)


def edited(source, folder, edit):
    """Copies a one-file checkpoint after `edit` has changed its dict of tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = load_file(Path(source) / "model.safetensors")
    edit(tensors)
    save_file(tensors, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    return Path(folder)


def block_fp8(source, folder):
    """Copies a dense checkpoint with its projections in 128 x 128 block FP8."""

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors[name].float()
            blocks = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
            scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / FP8_MAX
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    path = edited(source, folder, quantise) / "config.json"
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK] * 2}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": method}))
    return Path(folder)


def lora_adapter(folder, seed=0):
    """Saves a PEFT adapter of rank 4 for the tiny Qwen3's `o_proj`."""
    torch.manual_seed(seed)
    shapes = {
        "A": (4, COMMON["num_attention_heads"] * ARCHITECTURES["qwen3"]["head_dim"]),
        "B": (COMMON["hidden_size"], 4),
    }
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": torch.randn(shape).bfloat16()
        for layer in range(COMMON["num_hidden_layers"])
        for half, shape in shapes.items()
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(folder) / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["o_proj"], "task_type": "CAUSAL_LM"}
    (Path(folder) / "adapter_config.json").write_text(json.dumps(config))
    return Path(folder)
