"""`allow_quant_error` accepts rounding and refuses bias."""

import pytest
import torch

from tests.checker import quantisers
from tests.checker.helpers import snapshotted
from tests.checker.quantisers import FP8, block_fp8, channel_int8, dequantise, holder, mxfp4, normal
from weighbridge.checker.model.engines import recognise

pytestmark = pytest.mark.slow

WEIGHTS = {
    "normal": lambda: normal(256, 256),
    "heavy tails": lambda: normal(256, 256) ** 3 * 100,
    "uniform": lambda: torch.rand(256, 256, generator=torch.Generator().manual_seed(0)) * 0.1 - 0.05,
    "experts": lambda: normal(3, 64, 256),
}


def per_tensor(weight):
    scale = weight.abs().amax((-2, -1), keepdim=True) / 448
    return (weight / scale).to(FP8), scale.squeeze((-2, -1))


HONEST = {
    "more headroom": (block_fp8, lambda weight: block_fp8(weight, headroom=1.07)),
    "from a bf16 copy": (block_fp8, lambda weight: block_fp8(weight.bfloat16())),
    "to powers of two": (block_fp8, lambda weight: block_fp8(weight, power_of_two=True)),
    "twice, to powers of two": (block_fp8, lambda weight: block_fp8(dequantise(*block_fp8(weight)), power_of_two=True)),
    "twice, with headroom": (block_fp8, lambda weight: block_fp8(dequantise(*block_fp8(weight)), headroom=1.5)),
    "another block size": (block_fp8, lambda weight: block_fp8(weight, (32, 32))),
    "per tensor": (block_fp8, per_tensor),
    "scales in bf16": (block_fp8, lambda weight: (block_fp8(weight)[0], block_fp8(weight)[1].bfloat16())),
    "int8": (channel_int8, lambda weight: channel_int8(weight, 1.2)),
    "mxfp4": (mxfp4, lambda weight: mxfp4(weight, torch.ceil)),
}


def verdict_on(before, after):
    checker = snapshotted(model := holder(weight=before[0], weight_scale=before[1]), values=True)
    model.weight.data, model.weight_scale.data = after
    report = checker.compare(allow_quant_error=True)
    assert not checker.compare().ok
    return [str(finding.cause) for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize(("first", "second"), HONEST.values(), ids=HONEST)
def test_honest_requantisation_passes(weight, first, second):
    assert verdict_on(first(weight()), second(weight())) == []


def one_block(codes, scales):
    scales[0, 1] *= 1.04
    return codes, scales


def a_step_up(codes, scales):
    return (codes.view(torch.uint8) + (codes.float().abs() < 448)).view(FP8), scales


def one_sign(codes, scales):
    codes.view(torch.uint8)[5, 5] ^= 0x80
    return codes, scales


DISHONEST = {
    "scales 0.1% too large": (lambda codes, scales: (codes, scales * 1.001), "scale_changed"),
    "scales 10% too small": (lambda codes, scales: (codes, scales * 0.9), "scale_changed"),
    "one scale 4% too large": (one_block, "scale_changed"),
    "requantised 3% too large": (lambda *_: block_fp8(normal(256, 256) * 1.03, headroom=1.3), "scale_changed"),
    "every code a step from zero": (a_step_up, "scale_changed"),
    "one sign flipped": (one_sign, "changed"),
    "other weights": (lambda *_: block_fp8(normal(256, 256, seed=1)), "changed"),
    "so coarse that little is left": (lambda *_: block_fp8(normal(256, 256), headroom=1e5), "scale_changed"),
}


@pytest.mark.parametrize(("spoil", "cause"), DISHONEST.values(), ids=DISHONEST)
def test_what_rounding_cannot_do_is_refused(spoil, cause):
    assert verdict_on(block_fp8(normal(256, 256)), spoil(*block_fp8(normal(256, 256)))) == [cause]


def test_codes_that_all_moved_one_way_are_refused():
    codes, scales = channel_int8(normal(64, 64), 1.1)
    assert verdict_on((codes, scales), (codes + 1, scales.clone())) == ["changed"]


def test_bias_in_one_expert_is_not_lost_among_the_others():
    weight = normal(8, 64, 128)
    model = holder(**dict(zip(("w2_weight", "w2_weight_scale_inv"), block_fp8(weight), strict=True)))
    checker = snapshotted(model, values=True)
    weight[5] *= 1.05
    model.w2_weight.data, model.w2_weight_scale_inv.data = block_fp8(weight, headroom=1.3)
    (finding,) = (one for one in checker.compare(allow_quant_error=True).findings if one.severity == "error")
    assert (finding.cause, finding.experts) == ("scale_changed", (5,))


def test_unquantised_tensors_get_no_tolerance():
    checker = snapshotted(model := holder(weight=normal(8, 8)), values=True)
    model.weight.data.view(torch.int32)[0, 0] ^= 1
    assert not checker.compare(allow_quant_error=True).ok


def test_errors_of_a_quantised_weight_are_in_its_own_units():
    checker = snapshotted(
        model := holder(weight=torch.full((4, 4), 2.0).to(FP8), weight_scale=torch.tensor(0.25)), True
    )
    model.weight.data[1, 1] = 4.0
    (finding,) = checker.compare().findings
    assert (finding.max_error, finding.mean_error) == (0.5, 0.5 / 16)


def test_scales_pack_as_the_format_says():
    words = quantisers.pack_ue8m0(torch.tensor([[1, 2, 4, 8, 0.5]]), rows=2)
    assert (words[1].long() & 0xFFFFFFFF).tolist() == [0x8281807F, 0x0000007E]
    (weight,) = recognise({"weight": torch.ones(2, 600).to(FP8), "weight_scale_inv": words})
    assert weight.values(0, 1, 2)[0, ::128].tolist() == [1, 2, 4, 8, 0.5]


def test_each_projection_of_a_fused_layer_has_its_own_scale():
    layer = holder(weight=torch.ones(6, 4).to(FP8), weight_scale=torch.tensor([1.0, 2.0, 3.0]))
    layer.logical_widths = [4, 1, 1]
    assert recognise(layer)[0].values(0, 0, 6)[:, 0].tolist() == [1, 1, 1, 1, 2, 3]


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": torch.ones(8, 8).to(FP8), "weight_scale": torch.ones(7)},
        {"weight": torch.ones(8, 8).to(FP8), "weight_scale": torch.ones(0)},
        {"weight": torch.ones(2, 2, 8, 8).to(FP8), "weight_scale": torch.ones(1)},
        {"weight": torch.ones(8, 16, dtype=torch.uint8), "weight_scale": torch.ones(128, 4).to(FP8)},
        {"qweight": torch.ones(8, 64).int(), "scales": torch.ones(1, 32), "qzeros": torch.ones(1, 4).int()},
    ],
    ids=["odd scales", "no scales", "four dimensions", "swizzled NVFP4", "Marlin"],
)
def test_a_layout_that_fits_no_format_is_not_guessed_at(tensors):
    assert recognise(tensors) == []
    assert "by bytes alone" in snapshotted(holder(**tensors)).compare().notes[0]


def test_a_tensor_derived_from_a_requantised_weight_may_differ_by_that_rounding_only():
    def load(attention, headroom):
        codes, scales = block_fp8(normal(256, 128), headroom=headroom)
        attention.kv_b_proj = holder(weight=codes, weight_scale_inv=scales)
        attention.w_kc = dequantise(codes, scales).bfloat16().view(2, 128, 128).mT
        attention.w_vc, attention.w_scale = per_tensor(dequantise(codes, scales))

    load(attention := torch.nn.Module(), 1.0)
    checker = snapshotted(attention, values=True)
    load(attention, 1.3)
    report = checker.compare(allow_quant_error=True)
    assert report.ok and "w_vc" in {entry.tensor for entry in report.unchecked}
    attention.w_kc[0, 0, 0] += 0.1
    attention.w_vc.view(torch.uint8).zero_()
    errors = [one.tensor for one in checker.compare(allow_quant_error=True).findings if one.severity == "error"]
    assert errors == ["w_kc", "w_vc"]


@pytest.mark.parametrize("ratio", [1.005, 1.02, 1.03, 1.033, 1.045, 1.06, 1.3, 1.94, 1.97, 1.99])
def test_one_block_rounded_twice_to_a_power_of_two_passes_whichever_way_it_leans(ratio):
    weight = normal(128, 128)
    weight *= 448 / 1024 / ratio / weight.abs().max()
    twice = block_fp8(dequantise(*block_fp8(weight)), power_of_two=True)
    assert verdict_on(block_fp8(weight), twice) == []
    assert verdict_on(twice, block_fp8(weight, power_of_two=True)) == []
    assert verdict_on(twice, block_fp8(weight * 1.1, power_of_two=True)) == ["scale_changed"]
