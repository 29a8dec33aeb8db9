"""A plugin seals each module by itself, and uses again what it worked out for a twin in an earlier layer."""

import pytest
import torch
from torch import nn

from tests.seal.helpers import assert_proved, errors, flipped
from tests.seal.test_sealing import quantise, shuffle
from tests.verify import engine
from weighbridge.checker import Hints, WeightChecker
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.model.seal import hooks
from weighbridge.checker.report import TARGET
from weighbridge.checker.verify import SurveyPlan, judge, manifest_of_checkpoint, survey

LAYERS = 4


@pytest.fixture(autouse=True)
def two_threads(threads, caplog):
    threads(2)
    yield
    assert not caplog.get_records("call")


def stack_of(modules):
    return engine.module(layers=nn.ModuleList(engine.module(proj=one) for one in modules))


def linears():
    torch.manual_seed(0)
    return stack_of(nn.Linear(1024, 2048, bias=False).bfloat16().requires_grad_(False) for _ in range(LAYERS))


def post_process(model, steps):
    """As an engine with the plugin does after a load."""

    class Method:
        def process_weights_after_loading(self, module):
            todo.pop(0)(module)

    todo, modules = list(steps), [one for layer in model.layers for one in layer.children()]
    for module in modules:
        module.quant_method = Method()
    hooks.follow(model, TARGET, Hints)
    hooks.note_load(model)
    for module in modules:
        module.quant_method.process_weights_after_loading(module)


def leave(module):
    pass


@pytest.mark.parametrize(
    "steps", [[quantise] * LAYERS, [shuffle, leave, shuffle, shuffle], [leave, quantise, shuffle, quantise]]
)
def test_each_twin_is_proved_by_its_own_bytes(steps, manifest):
    model = linears()
    reference = manifest(model)
    post_process(model, steps)
    checker = WeightChecker(model)
    assert_proved(checker.verify(reference))
    for index, layer in enumerate(model.layers):
        with flipped(layer.proj.weight, 70_001):
            assert {name for name, _ in errors(checker.verify(reference))} == {f"layers.{index}.proj.weight"}


def test_a_later_twin_that_was_loaded_or_processed_wrongly_is_named(manifest):
    def misscale(module):
        quantise(module)
        module.weight_scale_inv.mul_(2)

    model = linears()
    reference = manifest(model)
    model.layers[2].proj.weight[1001, 77] += 1
    post_process(model, [quantise, quantise, quantise, misscale])
    found = errors(WeightChecker(model).verify(reference))
    assert found == {("layers.2.proj.weight", "changed"), ("layers.3.proj.weight", "scale_changed")}


def test_twins_are_read_once_on_each_side(monkeypatch):
    def add_all(work, *args):
        read.append(work.bytes)
        return whole(work, *args)

    post_process(linears(), [shuffle] * LAYERS)
    model, read, whole = linears(), [], Work.add_all
    monkeypatch.setattr(Work, "add_all", add_all)
    post_process(model, [shuffle] * LAYERS)
    assert sum(read) == 2 * sum(one.nbytes for one in model.parameters())


def test_twins_that_hold_other_shards_are_not_read_alike(manifest):
    def rank(number):
        shards = [(number + index) % 2 for index in range(LAYERS)]
        model = stack_of(
            engine.module(
                {"weight": layer.proj.weight.chunk(2, 1)[shard].clone()},
                input_size=1024,
                input_is_parallel=True,
                tp_rank=shard,
                tp_size=2,
            )
            for layer, shard in zip(whole.layers, shards, strict=True)
        )
        post_process(model, [shuffle] * LAYERS)
        return survey(WeightChecker(model), SurveyPlan.make(reference))

    whole = linears()
    reference = manifest(whole)
    report = judge(reference, {number: rank(number) for number in range(2)})
    assert_proved(report)
    assert report.bytes_sealed == report.reference_bytes


def test_a_twin_whose_memory_is_gone_is_not_read(manifest):
    model = linears()
    reference = manifest(model)
    model.layers[2].proj.weight.untyped_storage().resize_(0)
    post_process(model, [shuffle, shuffle, leave, shuffle])
    assert WeightChecker(model).verify(reference).verdict == "INCONCLUSIVE"


def test_fused_twins_in_one_buffer_are_read_at_their_own_offsets(tmp_path):
    torch.manual_seed(0)
    buffer = torch.randn(LAYERS, 512, 256).bfloat16()
    facts = {"output_partition_sizes": [256, 256], "gather_output": False}
    fused = [engine.module({"weight": weight}, **facts) for weight in buffer]
    for one, weight in zip(fused, buffer, strict=True):
        one.weight.data = weight
    model = engine.module(layers=nn.ModuleList(engine.module(gate_up_proj=one) for one in fused))
    stored = {
        f"layers.{index}.{name}_proj.weight": half.clone()
        for index, weight in enumerate(buffer)
        for name, half in zip(("gate", "up"), weight.chunk(2), strict=True)
    }
    reference = manifest_of_checkpoint(engine.saved(stored, tmp_path))
    post_process(model, [shuffle] * LAYERS)
    assert_proved(WeightChecker(model).verify(reference))
