from unittest import mock

import pytest
import torch
from torch import nn

from tests.checker import fault_cases
from tests.checker.engines import Engine
from tests.checker.fault_cases import CASES, QKV, flip_bit, qkv
from tests.checker.helpers import causes
from tests.checker.quantisers import holder, normal
from weighbridge.checker import BadInput, WeightChecker
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.snapshots import scrub

AT_REST = [
    case
    for case in CASES
    if case.ranks == 1
    and not (case.reset or case.options)
    and all(one["cause"] != "reencoded" for one in case.findings)
]


def next_report(scrubber, budget=0.0):
    for _ in range(100_000):
        if (report := scrubber.step(budget)) is not None:
            return report
    raise AssertionError("the pass never ended")


@pytest.fixture
def looks(monkeypatch):
    """Counts the scrubber's full compares."""
    counter = mock.Mock(side_effect=scrub.Comparison)
    monkeypatch.setattr(scrub, "Comparison", counter)
    return counter


@pytest.fixture(params=["host", "device"])
def anywhere(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(Batch, "on_host", lambda self, tensor: False)


@pytest.mark.parametrize("case", AT_REST, ids=lambda case: case.id)
def test_one_pass_gives_the_answer_of_a_compare_and_later_passes_are_cheap(case, looks):
    engine = case.engine()
    scrubber = WeightChecker(engine.models, hints=engine.hints).scrubber()
    case.act(engine)
    expected = {one["tensor"]: one["cause"] for one in case.findings}
    assert causes(next_report(scrubber)) == expected
    looks.reset_mock()
    for _ in range(3):
        report = next_report(scrubber)
        assert report.verdict == case.verdict and causes(report) == expected
    assert looks.call_count == 0


def test_slices_of_every_shape_add_up_and_none_is_missed(monkeypatch, looks, anywhere):
    monkeypatch.setattr(scrub, "MIN_SLICE_BYTES", 100)
    shapes = {
        "long": (20_000,),
        "wide": (3, 70),
        "tall": (90, 3),
        "stack": (9, 2, 3),
        "deep": (2, 3, 4, 9),
        "one": (1,),
    }
    model = holder(**{name: normal(*shape, dtype=torch.bfloat16) for name, shape in shapes.items()})
    model.long.data = model.long.data.view(torch.int8)[:17_000]
    model.strided, model.scalar, model.empty = normal(9, 11, 5).permute(2, 0, 1), torch.tensor(1.0), torch.ones(0)
    model.wide_elements = normal(5, 9).to(torch.complex128)
    scrubber = WeightChecker(model).scrubber()
    assert next_report(scrubber).ok and looks.call_count == 1
    for tensor in (model.wide, model.stack, model.strided):
        flip_bit(tensor.data, *(-1,) * tensor.dim())
    assert set(causes(next_report(scrubber))) == {"wide", "stack", "strided"}


def test_a_step_reads_no_more_than_its_budget_allows():
    scrubber = WeightChecker(holder(weight=torch.zeros(64, 4096))).scrubber()
    with mock.patch.object(Work, "add", autospec=True, side_effect=Work.add) as add:
        steps = 1 + sum(1 for _ in iter(lambda: scrubber.step(0) is None, False))
    sizes = [call.args[2] - call.args[1] for call in add.call_args_list]
    assert max(sizes) <= scrub.MIN_SLICE_BYTES and sum(sizes) == 1 << 20 and steps >= len(sizes)


def test_a_fault_is_reported_before_the_pass_ends_and_a_repair_is_noticed():
    scrubber = WeightChecker((engine := Engine()).target).scrubber()
    flip_bit(qkv(engine), 0, 0)
    assert causes(next_report(scrubber, 60)) == causes(next_report(scrubber, 60)) == {QKV: "changed"}
    flip_bit(qkv(engine), 0, 0)
    assert next_report(scrubber, 60).ok


@pytest.mark.parametrize(
    "take_away", [lambda weight: weight.untyped_storage().resize_(0), lambda weight: weight.set_()]
)
def test_memory_that_goes_away_between_slices_is_not_read(take_away):
    scrubber = WeightChecker(model := holder(weight=torch.ones(256, 4096))).scrubber()
    assert [scrubber.step(0) for _ in range(3)] == [None] * 3
    take_away(model.weight)
    assert not next_report(scrubber).ok


def test_a_tensor_that_comes_back_ends_the_alarm():
    scrubber = WeightChecker(model := nn.Linear(2, 2)).scrubber()
    bias, model.bias = model.bias, None
    assert causes(next_report(scrubber)) == {"bias": "missing"}
    model.bias = bias
    assert next_report(scrubber).ok


def test_a_tensor_that_appeared_and_went_ends_the_alarm():
    scrubber = WeightChecker(model := nn.Linear(2, 2, bias=False)).scrubber()
    model.bias = nn.Parameter(torch.ones(2))
    assert causes(scrubber.full_pass()) == {"bias": "added"}
    model.bias = None
    assert next_report(scrubber).ok


def test_a_table_that_grew_or_was_cast_is_still_watched():
    for change in (fault_cases.grow_rope, lambda engine: engine.attention.rotary_emb.bfloat16()):
        scrubber = WeightChecker((engine := Engine()).target).scrubber()
        change(engine)
        assert next_report(scrubber).ok
        engine.attention.rotary_emb.cos_sin_cache.zero_()
        assert not next_report(scrubber).ok


def test_a_map_that_changes_without_its_experts_is_noticed():
    fault_cases.balanced(engine := Engine())
    scrubber = WeightChecker(engine.models, hints=engine.hints).scrubber()
    fault_cases.rebalance([1, 0, 2, 3], moved=False)(engine)
    assert not next_report(scrubber).ok


def test_caches_that_come_and_go_cost_no_compare(looks):
    scrubber = WeightChecker(model := nn.Linear(2, 2)).scrubber()
    for size in range(1, 4):
        model.cache = {size: torch.ones(size)}
        assert next_report(scrubber).ok
    assert looks.call_count == 1


def test_a_budget_must_be_a_time():
    with pytest.raises(BadInput):
        WeightChecker(nn.Linear(2, 2)).scrubber().step(float("nan"))
