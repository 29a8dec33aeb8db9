"""Copies of weights under names that the checker has never heard of."""

import pytest
import torch
from torch import nn

from tests.verify import engine
from weighbridge.checker import Severity, WeightChecker
from weighbridge.trainer import manifest_of

pytestmark = pytest.mark.slow


def make(seed=0):
    torch.manual_seed(seed)
    block = nn.ModuleDict({name: nn.Linear(48, outputs) for name, outputs in (("q", 64), ("k", 16), ("v", 16))})
    block["out"], block["head"] = nn.Linear(64, 48), nn.Embedding(40, 48, padding_idx=0)
    block.stack = nn.Parameter(torch.randn(4, 24, 48))
    model = nn.Sequential(block).bfloat16().requires_grad_(False)
    block["fp8"] = nn.Module()
    codes, scales = engine.quantise(torch.randn(32, 64))
    block["fp8"].weight, block["fp8"].weight_scale_inv = (nn.Parameter(one, False) for one in (codes, scales))
    return model


COPIES = {
    "cast": lambda b: b.head.weight.float(),
    "narrowed": lambda b: b.q.weight.to(torch.float8_e4m3fn),
    "transposed": lambda b: b.out.weight.t().contiguous(),
    "transposed and cast": lambda b: b.q.weight.t().contiguous().half(),
    "joined": lambda b: torch.cat([b.q.weight, b.k.weight, b.v.weight]),
    "joined and transposed": lambda b: torch.cat([b.v.weight, b.q.weight]).t().contiguous(),
    "joined side by side": lambda b: torch.cat([b.k.weight, b.v.weight], dim=1),
    "joined with a transpose": lambda b: torch.cat([b.k.weight, b.out.weight.t()]),
    "joined biases": lambda b: torch.cat([b.q.bias, b.k.bias, b.v.bias]).float(),
    "stacked": lambda b: torch.stack([b.k.weight, b.v.weight]),
    "padded": lambda b: nn.functional.pad(b.head.weight, (0, 0, 0, 24)),
    "the first rows": lambda b: b.q.weight[:32].clone(),
    "later rows": lambda b: b.q.weight[32:].clone(),
    "later rows, transposed": lambda b: b.q.weight[16:48].t().contiguous(),
    "by heads": lambda b: b.q.weight.view(4, 16, 48).clone(),
    "each expert transposed": lambda b: b.stack.transpose(1, 2).contiguous(),
    "flattened": lambda b: b.out.weight.flatten().clone(),
    "dequantised": lambda b: engine.dequantise(b.fp8.weight, b.fp8.weight_scale_inv).bfloat16(),
}


def errors(report):
    return {(one.tensor, str(one.cause)) for one in report.findings if one.severity is Severity.ERROR}


@pytest.fixture(params=COPIES)
def copy(request):
    return lambda model: COPIES[request.param](model[0])


@pytest.mark.parametrize("learn", ["snapshot", "verify", "warm_up"])
def test_copy_that_outlives_an_update_is_stale_until_it_is_made_anew(copy, learn):
    model, new = make(), make(1)
    model[0].cache = copy(model)
    checker = WeightChecker(model)
    {
        "snapshot": checker.snapshot,
        "verify": lambda: checker.verify(manifest_of(make())),
        "warm_up": lambda: checker.warm_up(lambda: None),
    }[learn]()
    model.load_state_dict(new.state_dict())
    assert errors(WeightChecker(model).verify(manifest_of(new))) == {("0.cache", "stale")}
    model[0].cache = copy(model)
    assert checker.verify(manifest_of(new)).ok


def test_compare_holds_a_copy_against_the_weights_that_were_meant_to_change(copy):
    model = make()
    model[0].cache = copy(model)
    checker = WeightChecker(model)
    checker.snapshot()
    model.load_state_dict(make(1).state_dict())
    assert errors(checker.compare(expect_changed=["*"])) == {("0.cache", "stale")}
    model[0].cache.copy_(copy(model))
    assert checker.compare(expect_changed=["weight", "bias", "stack"]).ok


def test_reload_must_refresh_a_copy_and_restore_does(copy):
    model = make()
    model[0].cache = copy(model)
    checker = WeightChecker(model)
    checker.snapshot(values=True)
    checker.reset_tensors()
    model.load_state_dict(make().state_dict())
    assert errors(checker.compare()) == {("0.cache", "never_written")}
    checker.restore()
    assert checker.compare().ok


def test_flipped_bit_in_a_copy_fails_a_verify(copy):
    model = make()
    model[0].cache = copy(model)
    checker, reference = WeightChecker(model), manifest_of(model)
    assert checker.verify(reference).ok
    engine.flip(model[0].cache.view(-1), 70)
    assert errors(checker.verify(reference)) == {("0.cache", "changed")}


def test_constants_that_happen_to_equal_a_weight_are_no_copies():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))
    model.ones, model.zeros, model.noise = torch.ones(64), torch.zeros(64), torch.randn(64, 64)
    checker = WeightChecker(model)
    checker.snapshot()
    for tensor in model.parameters():
        tensor.data.normal_()
    assert checker.verify(manifest_of(model)).ok
    assert checker.compare(expect_changed=["*"]).ok


def test_buffer_that_becomes_a_copy_later_is_learnt_at_the_next_snapshot():
    model = make()
    model[0].cache = torch.zeros(48, 64, dtype=torch.bfloat16)
    checker = WeightChecker(model)
    checker.snapshot()
    model[0].cache.data.copy_(model[0].q.weight.t())
    checker.snapshot()
    model.load_state_dict(make(1).state_dict())
    assert errors(checker.compare(expect_changed=["*"])) == {("0.cache", "stale")}


def test_copy_of_a_skipped_weight_is_not_held_against_it():
    model = make()
    model[0].cache = model[0].q.weight.float()
    checker, reference = WeightChecker(model), manifest_of(model)
    checker.snapshot()
    model[0].q.weight.zero_()
    assert checker.verify(reference, skip=["q.weight"]).ok
