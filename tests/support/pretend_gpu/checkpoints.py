"""Tiny random checkpoints with real architectures, and quantisation configs modelled on the published ones.

A case is named ARCHITECTURE-FORMAT. Make them where SGLang is not imported, since it patches transformers.
"""

import copy
import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

CASES = (
    *("qwen3-bf16", "qwen3-fp8", "qwen3-nvfp4", "qwen3-awq", "qwen3-gptq"),
    *("qwen3_moe-bf16", "qwen3_moe-fp8", "qwen3_moe-nvfp4", "qwen3_moe384-bf16", "qwen3_moe384-fp8"),
    *("qwen35-bf16", "qwen35-fp8"),
    *("dsv3-fp8", "dsv3-ue8m0", "dsv3-int4", "dsv3-nvfp4mlp", "dsv32-ue8m0"),
    *("glm45-bf16", "glm45-chan", "glm5-bf16", "glm5-fp8", "m2-fp8", "oss-mxfp4"),
)
WEIGHTS = "model.safetensors"

# Architectures

_COMMON = {
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOE = _COMMON | {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN3_MOE = _MOE | {"head_dim": 128, "num_experts": 4}
_GROUPED = _MOE | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_MLA = _GROUPED | {
    "n_routed_experts": 8,
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_QWEN35_TEXT = _QWEN3_MOE | {
    "shared_expert_intermediate_size": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
        "partial_rotary_factor": 0.25,
    },
}
_QWEN35_VISION = {
    "depth": 2,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 512,
    "deepstack_visual_indexes": [],
}
_MINIMAX = _COMMON | {
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
}
_GPT_OSS = _COMMON | {
    "head_dim": 64,
    "hidden_size": 576,  # like the real 2880, no multiple of 128
    "intermediate_size": 576,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
ARCHITECTURES = {
    "qwen3": ("qwen3", _COMMON | {"head_dim": 128}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE),
    "qwen3_moe384": ("qwen3_moe", _QWEN3_MOE | {"moe_intermediate_size": 384}),  # tp=2 splits a block of 128
    "qwen35": ("qwen3_5_moe", {"text_config": _QWEN35_TEXT, "vision_config": _QWEN35_VISION}),
    "dsv3": ("deepseek_v3", _MLA | {"rope_parameters": _YARN}),
    "dsv32": ("deepseek_v32", _MLA | _INDEXER | {"rope_parameters": _YARN}),
    "glm45": ("glm4_moe", _GROUPED | {"head_dim": 128, "n_routed_experts": 4}),
    "glm5": ("glm_moe_dsa", _MLA | _INDEXER),
    "m2": ("minimax_m2", _MINIMAX),
    "oss": ("gpt_oss", _GPT_OSS),
}

# Formats. An encoder turns one weight into the tensors that replace it. Four-bit codes are simply random.


def _words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def _bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def _scales(*shape):
    return torch.rand(shape) * 0.01 + 0.001


def _block_fp8(weight, ue8m0=False):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 128, 0, -rows % 128))
    blocks = padded.view(len(padded) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    if ue8m0:
        scales = 2 ** scales.log2().ceil()
    codes = (blocks / scales).view(padded.shape)[:rows, :columns].to(torch.float8_e4m3fn)
    return {"weight": codes.contiguous(), "weight_scale_inv": scales[:, 0, :, 0].contiguous()}


def _channel_fp8(weight):
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    return {"weight": (weight.float() / scales).to(torch.float8_e4m3fn), "weight_scale": scales}


def _int4(weight):
    rows, columns = weight.shape
    return {
        "weight_packed": _words(rows, columns // 8),
        "weight_scale": _scales(rows, columns // 32).bfloat16(),
        "weight_shape": torch.tensor([rows, columns], dtype=torch.int32),
    }


def _nvfp4(weight):
    rows, columns = weight.shape
    return {
        "weight": _bytes(rows, columns // 2),
        "weight_scale": (torch.rand(rows, columns // 16) * 200 + 8).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1e-4),
        "input_scale": torch.tensor(2e-3),
    }


def _awq(weight):
    rows, columns = weight.shape
    return {
        "qweight": _words(columns, rows // 8),
        "qzeros": _words(columns // 128, rows // 8),
        "scales": _scales(columns // 128, rows).half(),
    }


def _gptq(weight):
    rows, columns = weight.shape
    return {
        "qweight": _words(columns // 8, rows),
        "qzeros": torch.full((columns // 128, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": _scales(columns // 128, rows).half(),
        "g_idx": (torch.arange(columns) // 128).int(),
    }


def _mxfp4(stacked):
    experts, columns, rows = stacked.shape
    return {
        "_blocks": _bytes(experts, rows, columns // 32, 16),
        "_scales": torch.randint(118, 124, (experts, rows, columns // 32), dtype=torch.uint8),
    }


def _compressed_tensors(layout, weights, activations, ignore):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "output_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ignore,
        "kv_cache_scheme": None,
        "config_groups": {"group_0": group},
    }


def _modelopt(ignore):
    fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ignore,
        "producer": {"name": "modelopt"},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": fp4, "input_activations": fp4}},
    }


_PROJECTION = r"^(?!.*(weights_proj|visual)).*(_proj(_with_mqa|_qkv|_z)?|\.w[123]|\.wq_b|\.wk)\.weight$"


class Format(NamedTuple):
    encode: Callable | None = None
    config: dict | None = None
    weights: str = _PROJECTION
    """A pattern for the names of the weights to encode."""
    float16: bool = False


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_CHANNEL_FP8 = _compressed_tensors(
    "float-quantized",
    {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False},
    {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True},
    ignore=["lm_head", "re:.*mlp.gate$"],
)
_INT4 = _compressed_tensors(
    "pack-quantized",
    {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True, "dynamic": False},
    None,
    ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
)
_NVFP4_MLP = _modelopt(["lm_head", "model.layers.0.self_attn*", "model.layers.1.self_attn*"])
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
FORMATS = {
    "bf16": Format(),
    "fp8": Format(_block_fp8, _FP8),
    "ue8m0": Format(partial(_block_fp8, ue8m0=True), _FP8 | {"scale_fmt": "ue8m0"}),
    "chan": Format(_channel_fp8, _CHANNEL_FP8),
    "int4": Format(_int4, _INT4, r"\.experts\..*_proj\.weight$"),
    "nvfp4": Format(_nvfp4, _modelopt(["lm_head", "*mlp.gate"])),
    "nvfp4mlp": Format(_nvfp4, _NVFP4_MLP, r"\.mlp\..*_proj\.weight$"),
    "awq": Format(_awq, _AWQ | {"modules_to_not_convert": None}, float16=True),
    "gptq": Format(_gptq, _GPTQ, float16=True),
    "mxfp4": Format(_mxfp4, _MXFP4, r"\.experts\.(gate_up|down)_proj$"),
}


def make(case, folder, seed=0, **sizes):
    """Writes the checkpoint of `case` into `folder`, and returns its path. Another seed gives other weights.

    `sizes` replace settings of its config.
    """
    if case not in CASES:
        raise ValueError(f"no case {case!r}; the cases are {', '.join(CASES)}")
    folder = Path(folder)
    architecture, format_name = case.split("-")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        _save_bf16(architecture, folder, sizes)
        _encode(architecture, FORMATS[format_name], folder)
    return folder


def read(folder):
    """A checkpoint's tensors, by name."""
    return load_file(Path(folder, WEIGHTS))


def copy_with_one_change(source, folder):
    """Copies a checkpoint, changing one element of an expert's weight, or else an MLP's. Returns that tensor's name.

    The change is large enough to survive requantisation.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = read(source)
    names = sorted(
        name for name in tensors if re.search(r"\.(down_proj|w2)(\.weight|\.weight_packed|\.qweight|_blocks)$", name)
    )
    name = ([name for name in names if ".experts." in name] or names)[-1]
    tensors[name] = tensors[name].clone()
    flat = tensors[name].view(-1)
    if flat.is_floating_point():
        largest = flat.float().abs().argmax()
        flat[largest] = -flat[largest].float()
    else:
        flat[len(flat) // 3] ^= 0b0100  # one four-bit code; its top bit would only turn FP4's 0 into -0
    _write(tensors, folder)
    return name


def _write(tensors, folder):
    save_file(tensors, Path(folder, WEIGHTS), metadata={"format": "pt"})


def _save_bf16(architecture, folder, sizes):
    import transformers

    transformers.logging.disable_progress_bar()
    model_type, settings = ARCHITECTURES[architecture]
    builder = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    model = builder.from_config(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | sizes)))
    for tensor in model.state_dict().values():
        tensor.add_(torch.randn_like(tensor), alpha=0.02)  # so that no two tensors are equal, not even norms
    model.to(torch.bfloat16).save_pretrained(folder)


def _encode(architecture, form, folder):
    tensors, config = read(folder), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if form.encode and re.search(form.weights, name)]:
        tensors |= {name.removesuffix("weight") + part: value for part, value in form.encode(tensors.pop(name)).items()}
    for name in [name for name in tensors if "e_score_correction_bias" in name]:
        tensors[name] = tensors[name].float() + torch.randn(tensors[name].shape) * 1e-3  # float32 in the real ones
    if form.float16:
        tensors = {name: value.half() if value.dtype == torch.bfloat16 else value for name, value in tensors.items()}
        config["dtype"] = "float16"
    if form.config:
        config["quantization_config"] = form.config | _left_unquantised(architecture, tensors)
    _write(tensors, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _left_unquantised(architecture, tensors):
    """The FP8 checkpoints of Qwen3.5 and GLM-5 list the layers that stay in bf16."""
    if architecture == "qwen35":
        names = [name for name, value in tensors.items() if value.dtype == torch.bfloat16 and value.dim() > 1]
    elif architecture == "glm5":
        names = [name for name in tensors if "weights_proj" in name]
    else:
        return {}
    return {"modules_to_not_convert": [name.removesuffix(".weight") for name in names if name.endswith(".weight")]}
