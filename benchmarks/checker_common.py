"""What the checker's benchmarks share."""

import operator
import time

import torch
from torch import nn

from tests.checker.quantisers import block_fp8, holder

RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}
MIB = 1 << 20
HIDDEN = 2048
PROJECTIONS = {
    "qkv_proj": (4096, HIDDEN),
    "o_proj": (HIDDEN, HIDDEN),
    "gate_up_proj": (12288, HIDDEN),
    "down_proj": (HIDDEN, 6144),
}
"""The layers of Qwen3-1.7B: 96 MiB each in bf16."""


def model_of(layers, tensors_of, shapes=PROJECTIONS, device="cpu"):
    """Every layer has memory of its own."""
    templates = {name: tensors_of(torch.randn(shape, device=device) * 0.05) for name, shape in shapes.items()}
    templates |= {
        f"norm_{index}": {"weight": torch.ones(HIDDEN, dtype=torch.bfloat16, device=device)} for index in range(2)
    }
    return nn.ModuleList(
        nn.ModuleDict(
            {name: holder(**{key: one.clone() for key, one in held.items()}) for name, held in templates.items()}
        )
        for _ in range(layers)
    )


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def best_of(rounds, *actions):
    """The actions take turns, so that a noisy moment does not fall on one of them alone."""
    return [min(times) for times in zip(*([seconds(action) for action in actions] for _ in range(rounds)), strict=True)]


def passing(checker):
    def compare():
        report = checker.compare()
        assert report.ok and report.bytes_checked == checker.snapshots["default"].bytes

    return compare


def in_bf16(weight):
    return {"weight": weight.bfloat16()}


def in_block_fp8(weight):
    return dict(zip(("weight", "weight_scale_inv"), block_fp8(weight), strict=True))


def in_mxfp4(weight):
    """Random codes, since finding the nearest ones takes long and makes no difference to the time."""
    rows, cols = weight.shape
    codes = torch.randint(0, 256, (rows, cols // 2), dtype=torch.uint8, device=weight.device)
    return {"weight": codes, "weight_scale": codes[:, : cols // 32] % 8 + 118}


def show(figures):
    """Prints each figure beside its target, and returns whether all were met."""
    all_met = True
    for figure in figures:
        if isinstance(figure, str):
            print(figure)
            continue
        name, value, unit, relation, target = figure
        met = RELATIONS[relation](value, target)
        all_met &= met
        shown = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        print(f"  {'ok  ' if met else 'MISS'} {name}: {shown}{unit} (target {relation} {target}{unit})")
    return all_met
