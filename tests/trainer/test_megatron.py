"""Manifests straight from Megatron-Core's shards, on four real ranks. Megatron Bridge's export is the oracle."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import sglang_checkpoints as checkpoints
from tests.support.trainer_process import call_with_trainers
from weighbridge.checker.verify import Manifest
from weighbridge.trainer import manifest_of

pytestmark = pytest.mark.slow

CASES = {
    "more ranks than KV groups": ("qwen3", {}, {"tp": 4}),
    "biases and a tied head": ("qwen2", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2}),
    "virtual stages": ("qwen3", {"num_hidden_layers": 4}, {"tp": 2, "pp": 2, "vp": 2}),
    "experts under TP and EP": ("qwen3_moe", {}, {"tp": 2, "ep": 2}),
    "experts under PP and EP": ("qwen3_moe", {}, {"pp": 2, "ep": 2}),
    "latent attention and a shared expert": ("deepseek_v3", {"num_nextn_predict_layers": 0}, {"tp": 2, "ep": 2}),
}


def read_layouts(cases):
    from tests.trainer import megatron_layouts

    return megatron_layouts.run(cases)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    return {
        case: checkpoints.tiny(kind, root / str(number), vocab_size=257, **changes)
        for number, (case, (kind, changes, _)) in enumerate(CASES.items())
    }


@pytest.fixture(scope="module")
def ranks(folders):
    cases = {case: (str(folders[case]), layout) for case, (_, _, layout) in CASES.items()}
    return call_with_trainers(read_layouts, cases, megatron=True)


@pytest.mark.parametrize("case", CASES)
def test_shards_give_the_manifest_of_bridges_export_and_of_the_checkpoint(case, ranks, folders):
    assert len(ranks) == 4
    for seen in ranks:
        ours, bridges = seen[case]
        assert ours == bridges
    stored = {name: one.to(torch.float32) for name, one in load_file(folders[case] / "model.safetensors").items()}
    assert ours == manifest_of(stored, config=Manifest.from_document(ours).config).to_document()


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("one chunk of two", "no rank holds model.layers.2"),
        ("state dict", "one rank's shard under Megatron's name"),
        ("unknown tensor", "decoder.layers.unheard_of has no known Hugging Face name"),
    ],
)
def test_every_rank_refuses_what_would_describe_part_of_the_model(case, cause, ranks):
    assert all(cause in seen[case] for seen in ranks)


def test_without_a_config_the_manifest_says_that_the_vocabulary_may_be_padded(ranks):
    manifest = Manifest.from_document(ranks[0]["no config"])
    assert manifest.entry("lm_head.weight").spec.shape == (512, 128)
    assert "if it is padded, pass config=" in manifest.notes[0]
