"""What the first release answered about fixed engines. `golden.json` was written by that release's code.

Ranks and daemons of different releases meet in one fleet, so the same weights must go on giving the same survey.
"""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from tests.checker.fault_cases import CASES
from tests.checker.running import run_case
from tests.verify.engine import block_fp8, engine, saved, surveys, weights
from weighbridge.checker.verify import manifest_of_checkpoint

pytestmark = pytest.mark.slow

GOLDEN = Path(__file__).with_name("samples") / "golden.json"
ENGINES = {
    "dense": ({}, {"tp": 4, "pp": 2}),
    "tied": ({"tied": True}, {"tp": 2, "pp": 2}),
    "experts": ({"moe": True, "shared": True}, {"tp": 4, "ep": 2, "attention_dp": 2}),
    "balanced": ({"moe": True}, {"tp": 2, "ep": 2, "expert_map": [0, 6, 2, 4, 1, 3, 5, 1, 7, 0]}),
    "mla": ({"mla": True}, {"tp": 2}),
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def surveyed(name, fp8, folder):
    model, layout = ENGINES[name]
    # Normal samples differ in their last bits from one kind of CPU to another. Integers do not.
    random = torch.Generator().manual_seed(0)
    tensors = {
        name: (torch.randint(-200, 200, tensor.shape, generator=random) / 4096).bfloat16()
        for name, tensor in weights(**model).items()
    }
    tensors = block_fp8(tensors) if fp8 else tensors
    ranks = engine(tensors, **layout)
    digests = []
    for manifest in (manifest_of_checkpoint(saved(tensors, folder)), None):
        for survey in surveys(ranks, manifest).values():
            slices = [(name, list(group.box)) for group in survey.groups for name in group.names]
            digests.append(digest([sorted(zip(slices, survey.sums.tolist(), strict=True)), survey.bytes_checked]))
    return digests


def compared(case):
    report = run_case(case)[0]
    findings = [(f.tensor, f.cause, f.severity, f.rank, f.experts, f.parts, f.rows, f.other) for f in report.findings]
    return digest([report.verdict, report.bytes_checked, findings])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", ENGINES)
def test_the_same_weights_give_the_survey_of_the_first_release(name, fp8, tmp_path):
    assert surveyed(name, fp8, tmp_path) == json.loads(GOLDEN.read_text())["surveys"][f"{name}-{fp8}"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_the_same_fault_gives_the_findings_of_the_first_release(case):
    assert compared(case) == json.loads(GOLDEN.read_text())["reports"][case.id]
