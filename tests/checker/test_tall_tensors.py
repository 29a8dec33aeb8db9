"""A tensor of very many short rows, as MXFP4 experts are in their blocks."""

import tracemalloc

import pytest
import torch

from tests.checker.quantisers import holder
from weighbridge.checker import WeightChecker

ROWS = 1 << 23
FAULTS = {
    "changed": lambda checker, weight: weight[-1].add_(1),
    "non_finite": lambda checker, weight: weight[-1].fill_(torch.nan),
    "zeroed": lambda checker, weight: weight[ROWS // 2 :].zero_(),
    "never_written": lambda checker, weight: checker.reset_tensors(),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_in_less_than_a_byte_for_each_row(cause):
    model = holder(weight=torch.ones(ROWS, 1, dtype=torch.bfloat16))
    checker = WeightChecker(model)
    checker.snapshot()
    FAULTS[cause](checker, model.weight.data)
    tracemalloc.start()
    try:
        report = checker.compare()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert [finding.cause.value for finding in report.findings] == [cause]
    assert peak < ROWS
    assert checker.compare(expect_changed=["*"]).ok == (cause == "changed")
