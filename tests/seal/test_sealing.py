"""`sealing` in a program of one's own, around steps that no engine has."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.seal.helpers import assert_proved, causes, errors, flipped
from tests.verify import engine
from weighbridge.checker import BadInput, WeightChecker, sealing
from weighbridge.checker.model.seal import history, passes, values
from weighbridge.checker.model.seal.record import SEALS
from weighbridge.checker.verify import SurveyPlan, judge_replicas, survey

FP8 = torch.float8_e4m3fn


def make(seed=0, outputs=256):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(512, outputs), nn.Linear(outputs, 512, bias=False)).bfloat16().requires_grad_(False)


def shuffle(layer):
    layer.weight.copy_(layer.weight.roll(3, 0))


def tile(layer):
    layer.weight.data = layer.weight.view(-1, 16, layer.in_features // 16, 16).transpose(1, 2).contiguous()


def move_to_helper(layer):
    layer.packed = {"codes": layer.weight.data.view(torch.int32).t().contiguous()}
    del layer.weight


def quantise(layer):
    codes, scales = engine.quantise(layer.weight, (128, 128))
    layer.weight = nn.Parameter(codes, requires_grad=False)
    layer.weight_scale_inv = nn.Parameter(scales, requires_grad=False)


def quantise_and_shuffle(layer):
    quantise(layer)
    layer.weight.data = layer.weight.view(torch.uint8).roll(3, 0).view(FP8)


def quantise_to_swizzled_mxfp8(layer):
    codes, scales = engine.quantise(layer.weight, (1, 32), power_of_two=True)
    exponents = (scales.log2() + 127).to(torch.uint8)
    layer.weight = nn.Parameter(codes, requires_grad=False)
    layer.weight_scale = nn.Parameter(exponents.t().reshape(exponents.shape), requires_grad=False)


def add_copy(layer):
    layer.transposed = layer.weight.t().contiguous()


def largest_tensor(layer):
    return layer.packed["codes"] if hasattr(layer, "packed") else getattr(layer, "transposed", layer.weight)


STEPS = [shuffle, tile, move_to_helper, quantise, quantise_and_shuffle, quantise_to_swizzled_mxfp8, add_copy]


@pytest.mark.parametrize("step", STEPS)
def test_any_layout_is_proved_from_a_manifest_and_a_flipped_bit_fails(step, manifest):
    model = make()
    model[0].weight.mul_(torch.logspace(0, 2, 512))
    reference, other = manifest(model), manifest(make(1))
    with sealing(model):
        step(model[0])
    report = WeightChecker(model).verify(reference)
    assert_proved(report)
    assert report.bytes_checked - report.bytes_sealed == model[1].weight.nbytes
    assert ("0.weight", "changed") in errors(WeightChecker(model).verify(other))
    with flipped(largest_tensor(model[0]), 1000):
        assert errors(WeightChecker(model).verify(reference)) == {("0.weight", "changed")}


def test_module_that_the_step_replaces_is_sealed(manifest):
    model = make()
    reference = manifest(model)
    with sealing(model):
        packed = nn.Module()
        packed.register_buffer("words", model[1].weight.data.view(torch.int32).flip(0))
        model[1] = packed
    assert_proved(WeightChecker(model).verify(reference))
    with flipped(packed.words):
        assert errors(WeightChecker(model).verify(reference)) == {("1.weight", "changed")}


def test_step_that_changes_nothing_leaves_the_weights_to_be_compared_directly(manifest):
    model, new = make(), make(1)
    with sealing(model):
        pass
    model.load_state_dict(new.state_dict())
    report = WeightChecker(model).verify(manifest(new))
    assert_proved(report)
    assert report.bytes_sealed == 0


def test_step_run_twice_is_named(manifest):
    model = make()
    reference = manifest(model)
    for _ in range(2):
        with sealing(model):
            shuffle(model[0])
    assert errors(WeightChecker(model).verify(reference)) == {("0.weight", "post_processed_twice")}
    model.load_state_dict(make().state_dict())
    with sealing(model):
        shuffle(model[0])
    assert_proved(WeightChecker(model).verify(reference))


@pytest.mark.parametrize("step", [shuffle, add_copy])
@pytest.mark.parametrize("idle_steps", [0, 1, 2])
def test_new_weights_that_were_never_post_processed_fail_although_they_equal_the_reference(step, idle_steps, manifest):
    model = make()
    with sealing(model):
        step(model[0])
    for seed in range(1, idle_steps + 1):
        model.load_state_dict(make(seed).state_dict())
        with sealing(model):
            pass  # A flag that survived the reload says that the work is done.
    if not idle_steps:
        model.load_state_dict(make(3).state_dict())
    assert causes(WeightChecker(model).verify(manifest(model))) == {"not_post_processed"}


def test_equal_input_that_gives_other_output_fails(manifest):
    model = make()
    reference = manifest(model)
    for shift in (3, 5):
        model.load_state_dict(make().state_dict())
        with sealing(model):
            model[0].weight.copy_(model[0].weight.roll(shift, 0))
    report = WeightChecker(model).verify(reference)
    assert errors(report) == {("0.weight", "changed")}
    assert "the same input" in report.findings[0].detail


@pytest.mark.parametrize(("shift", "found"), [(3, set()), (5, {("0.weight", "changed")})], ids=["equal", "other"])
@pytest.mark.parametrize("by_columns", [(False, True), (True, False)], ids=["rows first", "columns first"])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=["upright", "transposed"])
def test_output_with_other_strides_than_before_is_judged_by_its_elements(axes, by_columns, shift, found, manifest):
    model, loaded = make(), make()
    for one in (model, loaded):
        quantise(one[0])
    for rows, columns_first in zip((3, shift), by_columns, strict=True):
        model[0].weight.data = loaded[0].weight.clone()
        with sealing(model):
            codes = model[0].weight.view(torch.uint8).roll(rows, 0).permute(axes).contiguous()
            model[0].weight.data = (codes.t().contiguous().t() if columns_first else codes).view(FP8)
    report = WeightChecker(model).verify(manifest(loaded))
    assert (errors(report), report.ok) == (found, not found)


def requantise(layer):
    values = engine.dequantise(layer.weight, layer.weight_scale_inv, (128, 128))
    codes, scales = engine.quantise(values, (128, 128), power_of_two=True)
    layer.weight.data, layer.weight_scale_inv.data = codes, scales


def test_requantising_twice_is_no_fault_and_either_input_is_a_right_reference(manifest):
    model = make()
    quantise(model[0])
    exported = manifest(model)
    with sealing(model):
        requantise(model[0])
    requantised = manifest(model)
    with sealing(model):
        requantise(model[0])
    assert_proved(WeightChecker(model).verify(exported))
    assert_proved(WeightChecker(model).verify(requantised))


def test_new_codes_under_scales_that_were_left_out_prove_neither_version(manifest):
    model, new = make(), make(1)
    for one in (model, new):
        quantise(one[0])
    references = manifest(model), manifest(new)
    with sealing(model):
        requantise(model[0])
    model[0].weight.data = new[0].weight.data.clone()
    with sealing(model):
        requantise(model[0])
    for reference in references:
        assert not WeightChecker(model[:1]).verify(reference, skip=["1.weight", "bias"]).ok


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda layer: layer.weight_scale_inv.mul_(2), "scale_changed"),
        (lambda layer: layer.weight_scale_inv[-1, -1].mul_(1.3), "scale_changed"),
        (lambda layer: layer.weight_scale_inv[3, 0].fill_(torch.nan), "non_finite"),
        (lambda layer: layer.weight.view(torch.uint8)[128:256, 128:256].zero_(), "scale_changed"),
    ],
    ids=["every scale", "one block's scale", "a NaN", "a block of zeros"],
)
def test_step_that_moves_values_by_more_than_rounding_fails(spoil, cause, manifest):
    model = make(outputs=2048)
    reference = manifest(model)
    with sealing(model):
        quantise(model[0])
        spoil(model[0])
    scales = {("0.weight_scale_inv", cause)} if cause == "non_finite" else set()
    assert errors(WeightChecker(model).verify(reference)) == {("0.weight", cause), *scales}


def test_step_that_changes_one_element_of_a_weight_that_it_should_leave_alone_fails(manifest):
    model = make(outputs=2048)
    reference = manifest(model)
    with sealing(model):
        model[0].weight[1001, 77] += 1
    assert errors(WeightChecker(model).verify(reference)) == {("0.weight", "changed")}


def test_layout_with_no_seal_is_never_passed(manifest):
    model = make()
    reference = manifest(model)
    quantise_and_shuffle(model[0])
    assert WeightChecker(model).verify(reference).verdict == "INCONCLUSIVE"


def test_tensor_added_after_the_seal_is_not_passed(manifest):
    model = make()
    reference = manifest(model)
    with sealing(model):
        shuffle(model[0])
    model[0].extra = nn.Parameter(torch.ones(4))
    assert WeightChecker(model).verify(reference).verdict == "INCONCLUSIVE"


def test_seal_keeps_neither_the_old_weights_nor_the_model_alive():
    model = make()
    old = weakref.ref(model[0].weight.untyped_storage())
    with sealing(model):
        tile(model[0])
        assert old() is None
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("most_sums", [1, passes.MOST_SUMS], ids=["a batch for each", "one batch"])
def test_module_that_cannot_be_sealed_costs_the_others_nothing(most_sums, manifest, monkeypatch, caplog):
    def sample(weight, turn):
        if len(weight.tensors["weight"].tensor) == 256:
            raise RuntimeError("out of memory")
        return whole(weight, turn)

    whole, model = values.sample, make()
    monkeypatch.setattr(values, "sample", sample)
    monkeypatch.setattr(passes, "MOST_SUMS", most_sums)
    reference = manifest(model)
    with sealing(model):
        shuffle(model[1])
    assert [record.getMessage() for record in caplog.records] == ["Weighbridge could not seal 0"]
    report = WeightChecker(model).verify(reference)
    assert_proved(report)
    assert report.bytes_sealed == model[1].weight.nbytes


def test_only_a_module_can_be_sealed():
    with pytest.raises(BadInput, match="a dict is not an nn"), sealing({}):
        pass


def test_weights_that_the_step_puts_out_of_the_seals_reach_are_not_passed(manifest):
    model, elsewhere = make(), {}
    reference = manifest(model)
    with sealing(model):
        elsewhere["codes"] = model[0].weight.data.flip(0)
        del model[0].weight
    assert WeightChecker(model).verify(reference).verdict == "INCONCLUSIVE"


def test_unflagged_layout_is_no_fault_against_a_reference_in_another_format(tmp_path):
    model = make()
    original = engine.saved(model.state_dict(), tmp_path)
    quantise(model[0])
    with sealing(model):
        model[0].weight.data = model[0].weight.view(torch.uint8).roll(3, 0).view(FP8)
    assert WeightChecker(model).verify(original).verdict == "INCONCLUSIVE"


def test_product_that_is_scratch_does_not_excuse_the_weight(manifest):
    model = make()
    other = manifest(make(1))
    with sealing(model):
        move_to_helper(model[0])
        model[0].partial_sums = torch.zeros(64, 64)
    assert ("0.weight", "changed") in errors(WeightChecker(model, scratch=["partial_sums"]).verify(other))


def quantise_to_int8(layer):
    scales = layer.weight.float().nan_to_num(0, 0, 0).abs().amax(1, keepdim=True) / 127
    layer.weight = nn.Parameter((layer.weight / scales).round().to(torch.int8), requires_grad=False)
    layer.weight_scale = nn.Parameter(scales, requires_grad=False)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("step", [shuffle, tile, quantise, quantise_and_shuffle, move_to_helper, quantise_to_int8])
def test_nan_that_went_into_the_step_is_found_against_a_manifest_that_notes_none(step, value, manifest):
    model = make()
    model[1].weight[300, 7] = value
    reference = manifest(model)
    reference.flaws = None  # As in the first release's.
    with sealing(model):
        for layer in model:
            step(layer)

    report = WeightChecker(model).verify(reference)
    assert {(one.tensor[:8], one.cause.value) for one in report.findings} == {("1.weight", "non_finite")}


def among_replicas(*models):
    plan = SurveyPlan.make(None)
    return judge_replicas({str(at): {0: survey(WeightChecker(one), plan)} for at, one in enumerate(models)}).values()


def shuffle_as_words(layer):
    layer.weight = nn.Parameter(layer.weight.view(torch.int32).roll(3, 0), requires_grad=False)


def test_nan_that_a_step_hides_fails_all_replicas_until_an_update_mends_it():
    models = make(), make()
    for value, found in ((torch.nan, {("1.weight", "non_finite")}), (0.5, set())):
        for model in models:
            model[1].weight = make()[1].weight
            model[1].weight[300, 7] = value
            with sealing(model):
                shuffle_as_words(model[1])
        assert [(errors(report), report.ok) for report in among_replicas(*models)] == [(found, not found)] * 2


@pytest.mark.parametrize(("value", "found"), [(-torch.inf, set()), (torch.nan, {("1.mask", "non_finite")})])
def test_buffer_of_a_sealed_module_may_be_infinite(value, found):
    models = make(), make()
    for model in models:
        model[1].register_buffer("mask", torch.full((8, 8), value).triu(1))
        with sealing(model):
            shuffle(model[1])
    assert [(errors(report), report.ok) for report in among_replicas(*models)] == [(found, not found)] * 2


def test_hidden_nan_under_a_seal_in_doubt_is_inconclusive(manifest):
    model = make()
    model[1].weight[300, 7] = torch.nan
    reference = manifest(model)
    reference.flaws = None
    with sealing(model):
        shuffle_as_words(model[1])
    SEALS[model[1]] = replace(SEALS[model[1]], doubt=history.PARTLY)
    assert WeightChecker(model).verify(reference).verdict.name == "INCONCLUSIVE"


@pytest.mark.parametrize("element", range(4))
def test_each_byte_of_a_word_counts(element, manifest):
    model = make()
    reference = manifest(model)
    with sealing(model):
        quantise_and_shuffle(model[0])
    with flipped(model[0].weight, 1000 + element):
        assert errors(WeightChecker(model).verify(reference)) == {("0.weight", "changed")}


@pytest.mark.parametrize(
    "move",
    [lambda codes: codes.T.contiguous().T, lambda codes: torch.cat([codes[:, :1], codes], dim=1)[:, 1:]],
    ids=["by columns", "at an odd address"],
)
def test_sealed_codes_may_move_to_memory_that_cannot_be_read_as_words(move, manifest):
    model = make()
    reference = manifest(model)
    with sealing(model):
        quantise_and_shuffle(model[0])
    model[0].weight.data = move(model[0].weight.view(torch.uint8)).view(FP8)
    assert_proved(WeightChecker(model).verify(reference))
    with flipped(model[0].weight, 5):
        assert causes(WeightChecker(model).verify(reference)) == {"changed"}


@pytest.mark.parametrize("col", range(1, 5))
def test_nan_among_sealed_codes_fails_all_replicas(col):
    model = make()
    with sealing(model):
        quantise_and_shuffle(model[0])
        model[0].weight[100, col] = torch.nan
    assert [causes(report) for report in among_replicas(model, model)] == [{"non_finite"}] * 2
