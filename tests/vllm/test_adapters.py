"""Adapters on every kind of layer, through vLLM's own loader and layers, on two ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.sglang.helpers import errors
from tests.vllm.common import assert_proved

RANK = 4
SERVER = {
    "model": "qwen3_moe",
    "args": ["--tensor-parallel-size", "2", "--enable-lora", "--max-lora-rank", "8", "--max-loras", "2"],
}


def adapter(folder, checkpoint, *, alpha, without=(), seed=0):
    """Factors for each projection, the embedding and the head, in the shapes of the checkpoint's weights."""
    torch.manual_seed(seed)
    tensors = {}
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if any(word in module for word in without):
            continue
        if module.endswith(("_proj", "lm_head")):
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, weight.shape[1]).bfloat16()
            tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(weight.shape[0], RANK).bfloat16()
        elif module.endswith("embed_tokens"):
            tensors[f"base_model.model.{module}.lora_embedding_A"] = torch.randn(RANK, weight.shape[0]).bfloat16()
            tensors[f"base_model.model.{module}.lora_embedding_B"] = torch.randn(weight.shape[1], RANK).bfloat16()
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors})
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": alpha, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def loaded(running, folder, versions, request):
    def load(name="x", **options):
        path = adapter(folder / request.node.name[-12:], versions[0], **options)
        running.must("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), load_inplace=True)
        return path

    return load


@pytest.mark.parametrize(("alpha", "without"), [(8, ()), (6, ()), (4, ("k_proj", "experts"))])
def test_an_adapter_verifies_against_its_folder_whatever_its_scaling(running, client, loaded, alpha, without):
    loaded(alpha=alpha, without=without)
    assert_proved(report := client.verify(running.name, checkpoint=running.checkpoint))
    assert any("adapter x was held against" in note for note in report.notes)


def test_another_scaling_is_named(running, client, loaded, folder, versions):
    loaded(alpha=8)
    other = {"x": adapter(folder / "other", versions[0], alpha=16)}
    found = errors(client.verify(running.name, checkpoint=running.checkpoint, adapters=other))
    assert {cause for _, cause, _ in found} == {"scale_changed"}


def in_slot(stack):
    """The first row of adapter x's slot, of the last expert if there are several."""

    def pick(model):
        layer, slot = model.model.layers[1], model.lora_manager.lora_index_to_id.index(1)
        return stack(layer)[slot, -1, :RANK, :RANK]

    return pick


def on_host(path, part):
    return lambda model: model.lora_manager.get_adapter(1).loras[f"model.layers.1.{path}"].lora_b[part]


@pytest.mark.parametrize(
    ("pick", "factor"),
    [
        (in_slot(lambda layer: layer.self_attn.qkv_proj.lora_b_stacked[2]), "self_attn.v_proj.lora_B"),
        (in_slot(lambda layer: layer.self_attn.o_proj.lora_a_stacked[0]), "self_attn.o_proj.lora_A"),
        (in_slot(lambda layer: layer.mlp.experts.w13_lora_b_stacked[1]), "mlp.experts.3.up_proj.lora_B"),
        (in_slot(lambda layer: layer.mlp.experts.w2_lora_a_stacked[0]), "mlp.experts.3.down_proj.lora_A"),
        (on_host("self_attn.qkv_proj", 1), "self_attn.k_proj.lora_B"),
    ],
    ids=["v", "o", "up", "down", "host"],
)
def test_a_flipped_bit_is_named_with_its_rank(running, client, loaded, pick, factor):
    loaded(alpha=6)
    with running.flipped(pick, rank=1):
        found = errors(client.verify(running.name, checkpoint=running.checkpoint))
    assert {(tensor, rank) for tensor, _, rank in found} == {(f"model.layers.1.{factor}", 1)}
