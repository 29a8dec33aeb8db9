"""A plugin seals each module by itself, and uses again what it worked out for a twin in an earlier layer."""

import gc
import weakref

import pytest
import torch
from torch import nn

from tests.seal.helpers import assert_proved, errors, flipped, replayed, seals, without_twins
from tests.seal.plugin import post_process, stack_of
from tests.seal.test_sealing import STEPS, add_copy, quantise, shuffle
from tests.verify import engine
from weighbridge.checker import Hints, Placement, WeightChecker
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.model.seal import hooks, twins
from weighbridge.checker.model.seal.record import seal_of
from weighbridge.checker.report import TARGET
from weighbridge.checker.verify import SurveyPlan, judge, manifest_of_checkpoint, survey

LAYERS = 4


@pytest.fixture(autouse=True)
def two_threads(threads, caplog):
    threads(2)
    twins._TWINS.clear()
    yield
    assert not caplog.get_records("call")


def linears(seed=0, *, bias=False, outputs=2048):
    torch.manual_seed(seed)
    return stack_of(nn.Linear(1024, outputs, bias=bias).bfloat16().requires_grad_(False) for _ in range(LAYERS))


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


def reads_counted(monkeypatch):
    def add_all(work, *args):
        read.append(work.bytes)
        return whole(work, *args)

    read, whole = [], Work.add_all
    monkeypatch.setattr(Work, "add_all", add_all)
    return read


def test_twins_are_read_once_on_each_side(monkeypatch):
    post_process(linears(), [shuffle] * LAYERS)
    model, read = linears(), reads_counted(monkeypatch)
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


def test_each_load_describes_its_twins_under_its_own_hints():
    model, ranks = small(), 1
    post_process(model, [leave] * 3 * LAYERS, lambda: Hints(Placement(tp_size=ranks)))
    for ranks in (2, 1):
        hooks.note_load(model)
        for layer in model.layers:
            layer.proj.quant_method.process_weights_after_loading(layer.proj)
        assert {seal_of(layer.proj).weights[0].may_be_cut for layer in model.layers} == {ranks > 1}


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


def load(model, seed, but=()):
    """New parameters in the checkpoint's form, as an engine makes them for an update."""
    for index, (layer, new) in enumerate(zip(model.layers, small(seed).layers, strict=True)):
        if index not in but:
            layer.proj.weight, layer.proj.bias = new.proj.weight, new.proj.bias


def small(seed=0):
    return linears(seed, bias=True, outputs=256)


def both_ways(scenario):
    """The seals at each point where the scenario yields its model, with twins and without. And which were replayed."""
    found = [(replayed(model), seals(model)) for model in scenario()]
    with without_twins():
        assert [one for _, one in found] == [seals(model) for model in scenario()]
    return [[int(name.split(".")[1]) for name in names] for names, _ in found]


def transpose(module):
    module.weight.data = module.weight.t()


def widen_bias(module):
    module.bias.data = module.bias.float()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("step", [*STEPS, leave, transpose, widen_bias])
def test_a_twins_seal_is_the_one_that_it_would_have_had_alone(step, count, threads):
    def scenario():
        model = small()
        post_process(model, [step] * LAYERS)
        yield model

    threads(count)
    has_only_matrices = step.__name__ not in ("tile", "move_to_helper", "add_copy")
    assert both_ways(scenario) == [[1, 2, 3] if has_only_matrices else []]


def then(*steps):
    return lambda module: [step(module) for step in steps]


def with_weight(change):
    return lambda module: change(module.weight.data)


def hide_a_tensor(module):
    module.quant_method.codes = [torch.ones(3)]


ODD_STEPS = {
    "skipped": leave,
    "misscaled": then(quantise, lambda module: module.weight_scale_inv.mul_(2)),
    "one wrong scale": then(quantise, lambda module: module.weight_scale_inv[1, 5].mul_(2)),
    "infinite scale": then(quantise, lambda module: module.weight_scale_inv[0, 0].fill_(torch.inf)),
    "zeroed": then(quantise, with_weight(lambda weight: weight.view(torch.uint8).zero_())),
    "negated": then(with_weight(torch.neg_), quantise),
    "shuffled": then(shuffle, quantise),
    "bias changed": then(quantise, lambda module: module.bias.add_(1)),
    "column-major": then(quantise, lambda module: setattr(module.weight, "data", module.weight.t().contiguous().t())),
    "other blocks": then(quantise, lambda module: setattr(module, "weight_block_size", [64, 64])),
    "a copy": then(quantise, add_copy),
    "in a helper": then(quantise, hide_a_tensor),
    "freed": then(quantise, with_weight(lambda weight: weight.untyped_storage().resize_(0))),
}


@pytest.mark.parametrize("name", ODD_STEPS)
def test_a_module_that_the_step_treats_unlike_its_twins_is_judged_alone(name):
    def scenario():
        model = small()
        post_process(model, [quantise, quantise, quantise, ODD_STEPS[name]])
        yield model

    assert both_ways(scenario) == [[1, 2]]


@pytest.mark.parametrize(
    "odd",
    [leave, with_weight(torch.zero_), with_weight(lambda weight: weight.mul_(2))],
    ids=["left", "zeroed", "doubled"],
)
def test_twins_that_are_shuffled_do_not_excuse_one_that_is_not(odd):
    def scenario():
        model = small()
        post_process(model, [shuffle, shuffle, shuffle, odd])
        yield model

    assert both_ways(scenario) == [[1, 2]]


def test_a_fault_is_not_taken_for_the_rule_though_every_twin_has_it(manifest):
    model = small()
    reference = manifest(model)
    post_process(model, [ODD_STEPS["misscaled"]] * LAYERS)
    found = errors(WeightChecker(model).verify(reference))
    assert found == {(f"layers.{index}.proj.weight", "scale_changed") for index in range(LAYERS)}


def test_a_faulty_module_is_no_twin_for_a_sound_one():
    def scenario():
        model = small()
        post_process(model, [ODD_STEPS[name] for name in ("misscaled", "shuffled", "shuffled", "misscaled")])
        yield model

    assert both_ways(scenario) == [[2]]


def pack(module):
    module.weight = nn.Parameter(module.weight.view(torch.int32), requires_grad=False)


def test_a_twin_that_is_packed_into_zeros_is_named(manifest):
    model = small()
    reference = manifest(model)
    post_process(model, [pack, pack, pack, then(pack, with_weight(torch.zero_))])
    assert errors(WeightChecker(model).verify(reference)) == {("layers.3.proj.weight", "zeroed")}


def test_twins_with_different_pasts_keep_them():
    def scenario():
        model = small()
        post_process(model, [quantise, quantise, ODD_STEPS["shuffled"], ODD_STEPS["column-major"]])
        load(model, 1)
        post_process(model, [quantise] * LAYERS)
        yield model

    assert both_ways(scenario) == [[1]]


def test_a_nan_that_the_step_packs_out_of_sight_is_on_record_in_a_twin():
    def scenario():
        model = small()
        model.layers[2].proj.weight[5, 7] = torch.nan
        post_process(model, [pack] * LAYERS)
        yield model

    assert both_ways(scenario) == [[1, 3]]


@pytest.mark.parametrize("step", [quantise, shuffle, leave])
def test_twins_have_the_history_that_they_would_have_had_alone(step):
    def scenario():
        model = small()
        for seed in (0, 1, 1):
            load(model, seed)
            post_process(model, [step] * LAYERS)
            yield model
        load(model, 1)  # The same input, and other output.
        post_process(model, [then(with_weight(lambda weight: weight[3, 3].add_(1)), step)] * LAYERS)
        yield model
        load(model, 2, but=[2])
        post_process(model, [step, step, shuffle if step is shuffle else leave, leave])
        yield model
        post_process(model, [leave] * LAYERS)  # With nothing written.
        yield model

    assert {2, 3} <= set(both_ways(scenario)[1])


def test_twins_that_an_update_wrote_in_part_are_held_against_their_last_outputs():
    def scenario():
        model = small()
        post_process(model, [shuffle] * LAYERS)
        load(model, 1, but=[2, 3])
        model.layers[2].proj.bias.add_(1)
        model.layers[3].proj.weight[:128] = 1
        post_process(model, [shuffle] * LAYERS)
        yield model
        for layer in model.layers[:3]:
            layer.proj.bias.add_(1)
        post_process(model, [shuffle] * LAYERS)
        yield model

    assert both_ways(scenario) == [[1, 2, 3], [0, 1, 2]]


def test_twins_keep_no_model_alive():
    model = small()
    post_process(model, [shuffle] * LAYERS)
    for index in range(LAYERS):
        model.layers[index].proj.bias.add_(1)
    post_process(model, [shuffle] * LAYERS)
    assert replayed(model)
    held = [weakref.ref(one) for one in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(one() is not None for one in held)


def test_an_update_is_not_read_a_third_time_for_blocks_that_the_step_leaves_alone(monkeypatch):
    def shuffle_half(module):
        module.weight[:128] = module.weight[:128].roll(3, 0)

    model = small()
    post_process(model, [shuffle_half] * LAYERS)
    load(model, 0)
    read = reads_counted(monkeypatch)
    post_process(model, [shuffle_half] * LAYERS)
    assert sum(read) == 2 * sum(one.nbytes for one in model.parameters())


@pytest.mark.parametrize("left_out", range(3))
def test_a_fused_part_that_an_update_left_out_is_named_wherever_it_lies(left_out, tmp_path):
    def double(module):
        module.weight.mul_(2)

    torch.manual_seed(0)
    sizes, names = [1000, 3, 72], [f"layers.0.{part}_proj.weight" for part in "qkv"]
    old, new = (torch.randn(sum(sizes), 96).bfloat16() for _ in range(2))
    fused = engine.module({"weight": old.clone()}, output_partition_sizes=sizes, gather_output=False)
    model = engine.module(layers=nn.ModuleList([engine.module(qkv_proj=fused)]))
    stored = {name: part.clone() for name, part in zip(names, new.split(sizes), strict=True)}
    post_process(model, [double])
    for at, (part, written) in enumerate(zip(fused.weight.split(sizes), stored.values(), strict=True)):
        if at != left_out:
            part.copy_(written)
    post_process(model, [double])
    found = errors(WeightChecker(model).verify(manifest_of_checkpoint(engine.saved(stored, tmp_path))))
    assert {name for name, cause in found if cause == "post_processed_twice"} == {names[left_out]}


def test_nothing_is_read_for_a_step_that_only_returns(manifest, monkeypatch):
    class Empty:
        def process_weights_after_loading(self, module):
            """As in the engines' base class."""
            return

    class Shuffling(Empty):
        def process_weights_after_loading(self, module):
            super().process_weights_after_loading(module)
            shuffle(module)

    model = small()
    reference, modules = manifest(model), [layer.proj for layer in model.layers]
    for module, method in zip(modules, (Empty, Empty, Empty, Shuffling), strict=True):
        module.quant_method = method()
    hooks.follow(model, TARGET, Hints)
    hooks.note_load(model)
    read = reads_counted(monkeypatch)
    for module in modules:
        module.quant_method.process_weights_after_loading(module)
    size = sum(one.nbytes for one in modules[3].parameters())
    assert sum(read) == 2 * size
    assert [seal_of(module) is not None for module in modules] == [False, False, False, True]
    report = WeightChecker(model).verify(reference)
    assert_proved(report)
    assert report.bytes_sealed == size
    with flipped(modules[0].weight):
        assert errors(WeightChecker(model).verify(reference)) == {("layers.0.proj.weight", "changed")}


def test_an_update_is_not_post_processed_by_a_step_that_has_become_empty(manifest):
    class Empty:
        def process_weights_after_loading(self, module):
            pass

    model, new = linears(), linears(1)
    post_process(model, [shuffle] * LAYERS)
    module = model.layers[2].proj
    module.quant_method = Empty()
    hooks.follow(model, TARGET, Hints)
    hooks.note_load(model)
    module.weight.copy_(new.layers[2].proj.weight)
    module.quant_method.process_weights_after_loading(module)
    reference = linears()
    reference.layers[2] = new.layers[2]
    assert errors(WeightChecker(model).verify(manifest(reference))) == {("layers.2.proj.weight", "not_post_processed")}
