"""A checker remembers how modules map to a reference. A new checker, which works that out, is the oracle."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.checker.quantisers import normal
from tests.verify.engine import module
from weighbridge.checker import WeightChecker, sealing
from weighbridge.checker.model.describe import Describer
from weighbridge.checker.verify import manifest_of_checkpoint

EXPERTS, WIDTH, HIDDEN = 2, 16, 32


def manifest(folder, stored):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    return manifest_of_checkpoint(folder)


@pytest.fixture
def stored():
    shapes = {"mlp.gate_proj": (WIDTH, HIDDEN), "mlp.up_proj": (WIDTH, HIDDEN), "norm": (HIDDEN,)}
    for expert in range(EXPERTS):
        shapes |= {f"moe.experts.{expert}.{name}_proj": (WIDTH, HIDDEN) for name in ("gate", "up")}
        shapes[f"moe.experts.{expert}.down_proj"] = HIDDEN, WIDTH
    return {f"{name}.weight": normal(*shape, seed=seed).bfloat16() for seed, (name, shape) in enumerate(shapes.items())}


@pytest.fixture
def model(stored):
    def fused(path):
        return torch.cat([stored[f"{path}.{name}_proj.weight"] for name in ("gate", "up")])

    paths = [f"moe.experts.{expert}" for expert in range(EXPERTS)]
    stacks = {"w13_weight": torch.stack(list(map(fused, paths)))}
    stacks["w2_weight"] = torch.stack([stored[f"{path}.down_proj.weight"] for path in paths])
    facts = {"num_local_experts": EXPERTS, "intermediate_size_per_partition": WIDTH, "moe_tp_rank": 0, "moe_tp_size": 1}
    linear = module({"weight": fused("mlp")}, output_partition_sizes=[WIDTH, WIDTH], gather_output=False)
    return module(
        mlp=module(gate_up_proj=linear),
        moe=module(experts=module(stacks, **facts)),
        norm=module({"weight": stored["norm.weight"].clone()}),
    )


def outcome(report):
    listed = sorted(map(repr, (*report.findings, *report.unchecked)))
    return report.verdict, listed, report.tensors_checked, report.bytes_checked, report.reference_bytes_covered


def test_new_values_are_verified_with_no_module_described_again(model, stored, tmp_path, monkeypatch):
    checker = WeightChecker(model)
    first = checker.verify(manifest(tmp_path, stored))
    for parameter in model.parameters():
        parameter.data.mul_(2)
    monkeypatch.delattr(Describer, "weights")
    assert first.ok
    assert outcome(checker.verify(manifest(tmp_path, {name: one * 2 for name, one in stored.items()}))) == outcome(
        first
    )
    assert len(checker.verify(manifest(tmp_path, stored)).findings) == len(stored)


def sealed_in_place(model):
    with sealing(model):
        model.mlp.gate_up_proj.weight.data.copy_(model.mlp.gate_up_proj.weight.flip(0))


CHANGES = {
    "a bit of a fused part": lambda m: m.mlp.gate_up_proj.weight.data[-1, -1].mul_(-1),
    "a bit of an expert": lambda m: m.moe.experts.w2_weight.data[1, 0, 0].mul_(-1),
    "other sizes of the parts": lambda m: m.mlp.gate_up_proj.output_partition_sizes.__setitem__(slice(2), [8, 24]),
    "another place in the group": lambda m: vars(m.moe.experts).update(moe_tp_rank=1, moe_tp_size=2),
    "a parameter replaced": lambda m: setattr(m.norm, "weight", nn.Parameter(m.norm.weight * 2)),
    "a parameter added": lambda m: setattr(m.mlp, "extra", nn.Parameter(torch.ones(4))),
    "a seal": sealed_in_place,
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_changes_in_the_model_is_seen(model, stored, tmp_path, change):
    checker, reference = WeightChecker(model), manifest(tmp_path, stored)
    before = checker.verify(reference)
    CHANGES[change](model)
    after = checker.verify(reference)
    assert outcome(after) == outcome(WeightChecker(model).verify(reference))
    assert after.bytes_sealed if change == "a seal" else outcome(after) != outcome(before)


def test_another_reference_and_other_skips_are_seen(model, stored, tmp_path):
    checker, same = WeightChecker(model), manifest(tmp_path / "same", stored)
    other = manifest(tmp_path / "other", stored | {"norm.weight": stored["norm.weight"][:8]})
    for reference, skip in ((same, []), (other, []), (same, ["experts"]), (same, []), (same, ["norm"])):
        fresh = WeightChecker(model).verify(reference, skip=skip)
        assert outcome(checker.verify(reference, skip=skip)) == outcome(fresh)
