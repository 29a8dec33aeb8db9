"""A twin that says of itself all that an earlier one did is not described again. One that says anything else is."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.verify import engine
from weighbridge.checker import Hints
from weighbridge.checker.model.describe import Describer
from weighbridge.checker.model.families import transforms
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.descriptions import Descriptions, Subject
from weighbridge.checker.model.seal.held import lone_parameters
from weighbridge.checker.model.seal.readings import Cuts
from weighbridge.checker.report import TARGET

FAMILY = Family(rewrites={r"layers\.7\.": transforms.unreadable}, fused={**Family().fused, "w13": ("w1", "w3")})
CONFIG = SimpleNamespace(weight_block_size=[4, 4])


class Method:
    def __init__(self, **facts):
        vars(self).update({"quant_config": CONFIG} | facts)


class Group:
    def __init__(self, rank):
        self.rank_in_group, self.world_size = rank, 2

    def all_reduce(self):
        pass


GROUPS = Group(0), Group(1)


def fused(layer, name="gate_up_proj", flags=(), **facts):
    usual = {"output_partition_sizes": [4, 4], "gather_output": False, "tp_group": GROUPS[0], "quant_method": Method()}
    prefix = f"layers.{layer}.mlp.{name}."
    module = engine.module(
        {"weight": torch.ones(8, 8), "weight_scale_inv": torch.ones(2, 2)}, prefix=prefix[:-1], **usual | facts
    )
    vars(module.weight_scale_inv).update(flags)
    return Subject(module, prefix, nn.Module(), lone_parameters(module), frozenset())


def latent(layer, rank, parent=nn.Module):
    module = engine.module({"weight": torch.ones(8, 8)}, output_size=8)
    prefix = f"layers.{layer}.fused_qkv_a_proj_with_mqa."
    (above := parent()).q_lora_rank = rank
    return Subject(module, prefix, above, lone_parameters(module), frozenset())


def narrowed(subject):
    subject.module.weight.data = torch.ones(8, 4)
    return subject._replace(held=lone_parameters(subject.module))


class Counting(Describer):
    def __init__(self):
        super().__init__(TARGET, nn.Module(), Hints(), FAMILY)
        self.asked = []

    def weights(self, layer):
        self.asked.append(layer.path)
        return super().weights(layer)


def described_in_turn(subjects):
    """Each must come out as it does alone. Returns the paths that were described."""
    descriptions, describer = Descriptions(), Counting()
    for subject in subjects:
        description, alone = descriptions.of(subject, describer), subject.weight(Counting())
        assert description.cuts == Cuts.of(alone, FAMILY)
        alone.tensors = {}
        assert description.weight() == alone
    return describer.asked


def test_a_later_layers_module_is_renamed_and_not_described():
    subjects = [fused(layer) for layer in (9, 10, 0)]
    assert not any("10" in path or "layers.0" in path for path in described_in_turn(subjects))
    descriptions = Descriptions()
    last = [descriptions.of(subject, Counting()) for subject in subjects][1].weight()
    assert [[part.path for part in layout.parts] for layout in last.layouts] == [
        ["layers.10.mlp.gate_proj", "layers.10.mlp.up_proj"],
        ["layers.10.mlp.gate_up_proj"] * 2,
    ]


OTHERS = {
    "other sizes": lambda: (fused(0), fused(1, output_partition_sizes=[2, 6])),
    "another number": lambda: (fused(0, output_size=8), fused(1, output_size=16)),
    "another group": lambda: (fused(0), fused(1, tp_group=GROUPS[1])),
    "a helper's flag": lambda: (fused(0), fused(1, quant_method=Method(is_checkpoint_fp8_serialized=False))),
    "another config": lambda: (fused(0), fused(1, quant_method=Method(quant_config=SimpleNamespace(group_size=2)))),
    "a parameter's flag": lambda: (fused(0), fused(1, flags={"format_ue8m0": True})),
    "a name that differs in its digits": lambda: (fused(0, "w13"), fused(1, "w12")),
    "a parent with other sizes": lambda: (latent(0, 2), latent(1, 6)),
    "another kind of parent": lambda: (latent(0, 0), latent(1, 6, nn.Identity)),
    "another shape": lambda: (fused(0), narrowed(fused(1))),
    "scales that a step made": lambda: (fused(0), fused(1)._replace(made=frozenset({"weight_scale_inv"}))),
    "a word that differs in its digits": lambda: (fused(0, codes="fp8"), fused(1, codes="fp4")),
    "another table": lambda: (fused(0, table={"bits": 8}), fused(1, table={"bits": 4})),
    "a rewrite of the later one": lambda: (fused(6), fused(7)),
    "a rewrite of the earlier one": lambda: (fused(7), fused(8)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_one_that_differs_is_described_by_itself(name):
    first, second = OTHERS[name]()
    assert second.prefix[:-1] in described_in_turn([first, second])


def test_a_block_size_is_taken_over_only_from_a_module_that_says_the_same():
    other = SimpleNamespace(weight_block_size=[2, 8])
    subjects = fused(0), fused(1, weight_block_size=[8, 2]), fused(2, quant_method=Method(quant_config=other)), fused(3)
    descriptions = Descriptions()
    assert [descriptions.block_size(one.module, one.held) for one in subjects] == [(4, 4), (8, 2), (2, 8), (4, 4)]
