"""Parameters as DeepSpeed's own ZeRO-3 partitions them, and as FSDP2 shards an adapter's, on three real ranks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.trainer_process import call_with_trainers, on_ranks
from weighbridge.trainer import manifest_of
from weighbridge.trainer.placement import _boxes_in


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_boxes_of_a_run_hold_each_of_its_elements_in_its_place(shape, data):
    whole = torch.arange(1, math.prod(shape) + 1).view(shape)
    first = data.draw(st.integers(0, whole.numel() - 1))
    run, rebuilt = whole.view(-1)[first : data.draw(st.integers(first, whole.numel()))], torch.zeros_like(whole)
    for view, start in _boxes_in(run, first, tuple(shape)):
        rebuilt[tuple(slice(at, at + size) for at, size in zip(start, view.shape, strict=True))] += view
    assert torch.equal(rebuilt, torch.where(torch.isin(whole, run), whole, 0))


def partition():
    import deepspeed
    from torch.distributed.fsdp import fully_shard

    from tests.trainer.test_peft import adapted, base

    seen = {}
    for case, make in {"experts": lambda: base("qwen3_moe"), "adapter": adapted}.items():
        model = make()
        model.register_parameter("odd", torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16)))
        model.bfloat16()
        whole = manifest_of(model).to_document()
        config = {"train_batch_size": 3, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
        assert model.odd.numel() == 0
        seen[case] = whole, manifest_of(model).to_document()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        alone = manifest_of(model).to_document() if torch.distributed.get_rank() == 0 else whole
    seen["gathered, on one rank"] = whole, alone
    model = adapted(dtype=torch.float32)
    seen["adapter under FSDP2"] = manifest_of(model).to_document(), manifest_of(fully_shard(model)).to_document()
    return seen


def on_three_ranks():
    import deepspeed.comm.torch
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401

    deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile a faster all-reduce.
    return on_ranks(3, partition)


@pytest.mark.slow
def test_partitions_add_up_to_the_manifest_of_the_whole(tmp_path):
    ranks = call_with_trainers(on_three_ranks, env={"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": str(tmp_path)})
    assert [[case for case, (whole, ours) in seen.items() if whole != ours] for seen in ranks] == [[]] * 3
    assert len(ranks[0]) == 4
