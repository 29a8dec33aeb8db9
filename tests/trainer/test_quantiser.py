"""The chain from a trainer's masters, through its quantiser, to an engine's codes."""

import pytest
import torch

from tests.checker import quantisers
from tests.trainer.plain_engine import holding
from weighbridge.checker import WeightChecker
from weighbridge.checker.verify import Manifest
from weighbridge.trainer import ManifestRecorder, manifest_of

GATE, UP, NORM = (f"model.layers.0.{name}.weight" for name in ("mlp.gate_proj", "mlp.up_proj", "input_layernorm"))
NEXT_GATE = GATE.replace(".0.", ".1.")


def masters(dtype=torch.bfloat16):
    matrices = {
        name: quantisers.normal(192, 256, seed=seed, dtype=dtype) for seed, name in enumerate((GATE, UP, NEXT_GATE))
    }
    return matrices | {NORM: quantisers.normal(256, dtype=dtype)}


def block_fp8(weight, **options):
    return dict(zip(("", "_scale_inv"), quantisers.block_fp8(weight, **options), strict=True))


def packed_ue8m0(weight):
    codes, scales = quantisers.block_fp8(weight, power_of_two=True)
    return {"": codes, "_scale_inv": quantisers.pack_ue8m0(scales, len(weight))}


def tensor_fp8(weight):
    scale = weight.abs().max().float() / 448
    return {"": (weight / scale).clamp(-448, 448).to(quantisers.FP8), "_scale": scale.view(1)}


def int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 7
    nibbles = ((groups / scales).round().clamp(-8, 7).long() + 8).flatten(1).unflatten(1, (-1, 8))
    words = (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    return {"_packed": words, "_scale": scales[..., 0], "_shape": torch.tensor(weight.shape, dtype=torch.int32)}


def nvfp4(weight):
    outer = weight.abs().max().float() / (448 * 6)
    inner = (weight.float().unflatten(1, (-1, 16)).abs().amax(-1) / 6 / outer).to(quantisers.FP8)
    codes = quantisers.pack_fp4(weight / (inner.float() * outer).repeat_interleave(16, 1))
    return {"": codes, "_scale": inner, "_scale_2": outer}


FORMATS = {
    "block FP8": block_fp8,
    "UE8M0": lambda weight: block_fp8(weight, power_of_two=True),
    "packed UE8M0": packed_ue8m0,
    "per-tensor FP8": tensor_fp8,
    "INT8": lambda weight: dict(zip(("", "_scale"), quantisers.channel_int8(weight.float()), strict=True)),
    "MXFP4": lambda weight: dict(zip(("_packed", "_scale"), quantisers.mxfp4(weight.float()), strict=True)),
    "NVFP4": nvfp4,
    "INT4": int4,
}


def synced(encode, stream=None, **options):
    """The report on an engine that holds just what was sent."""

    def quantiser(name, tensor):
        return {name + suffix: one for suffix, one in encode(tensor).items()} if tensor.dim() > 1 else {name: tensor}

    recorder = ManifestRecorder(**options)
    sent = dict(recorder.quantise(quantiser, masters() if stream is None else stream))
    return WeightChecker(holding(sent)).verify(Manifest.from_document(recorder.manifest().to_document()))


def faults(report):
    return {(finding.tensor, str(finding.cause)) for finding in report.findings}


def changed(encode, suffix, change):
    return lambda weight: {key: change(one) if key == suffix else one for key, one in encode(weight).items()}


@pytest.mark.parametrize("name", FORMATS)
def test_an_honest_quantiser_passes_and_doubled_scales_fail(name):
    report = synced(FORMATS[name], masters=manifest_of(masters()))
    assert (report.verdict, report.reference_bytes_covered) == ("PASS", report.reference_bytes)
    doubled = synced(lambda weight: FORMATS[name](weight * 2))
    assert faults(doubled) == {(weight, "scale_changed") for weight in (GATE, UP, NEXT_GATE)}
    assert "on the trainer's side" in doubled.findings[0].detail


def one_code_negated(codes):
    bits = codes.view(torch.uint8).clone()
    bits.view(-1)[codes.float().abs().argmax()] ^= 0x80
    return bits.view(codes.dtype)


@pytest.mark.parametrize(
    "encode",
    [
        changed(block_fp8, "_scale_inv", torch.reciprocal),
        changed(block_fp8, "_scale_inv", lambda scales: scales * 1.03),
        changed(block_fp8, "_scale_inv", lambda scales: scales.T.contiguous()),
        changed(block_fp8, "", one_code_negated),
        changed(int4, "_packed", lambda words: words.flip(1)),
        lambda weight: block_fp8(weight, headroom=1e5),
        lambda weight: {"": block_fp8(weight)[""]},
        lambda weight: {"": weight * 2},
        lambda weight: block_fp8(weight.mul_(2)),
    ],
    ids=["reciprocal", "3% off", "transposed", "one code", "order", "too coarse", "no scales", "no codes", "in place"],
)
def test_other_faults_of_a_quantiser_fail(encode):
    report = synced(encode)
    assert (report.verdict, report.findings[0].tensor) == ("FAIL", GATE)


def test_a_layout_that_cannot_be_decoded_is_inconclusive():
    report = synced(lambda weight: {"": torch.zeros(5, 7, dtype=torch.int32), "_scale": torch.ones(3)})
    assert report.verdict == "INCONCLUSIVE"
    assert "cannot be decoded" in report.inconclusive_reasons[0]


def test_float32_masters_stand_for_a_stream_in_bfloat16():
    wide = masters(torch.float32)
    assert synced(block_fp8, {name: one.bfloat16() for name, one in wide.items()}, masters=manifest_of(wide)).ok


def test_what_went_wrong_before_the_quantiser_is_found_against_the_masters():
    right, reference = masters(), manifest_of(masters())
    swapped = synced(block_fp8, right | {GATE: right[UP], UP: right[GATE]}, masters=reference)
    assert faults(swapped) == {(GATE, "swapped"), (UP, "swapped")}
    assert faults(synced(block_fp8, right | {UP: right[UP].roll(1, 0)}, masters=reference)) == {(UP, "changed")}
    assert faults(synced(block_fp8, right | {NORM: right[NORM] + 1}, masters=reference)) == {(NORM, "changed")}
    del right[NEXT_GATE]
    assert faults(synced(block_fp8, right, masters=reference)) == {(NEXT_GATE, "stale")}


def test_nan_that_integer_codes_hide_is_found():
    stream = masters()
    stream[UP][3, 4] = torch.nan
    assert (UP, "non_finite") in faults(synced(changed(int4, "_scale", torch.nan_to_num), stream))


def test_a_fault_stays_until_the_tensor_is_sent_again():
    def sync(base, names, factor):
        recorder = ManifestRecorder(base=base)
        for name in names:
            made = block_fp8(masters()[name] * factor)
            recorder.add_quantised({name: masters()[name]}, {name + suffix: one for suffix, one in made.items()})
        return recorder.manifest()

    wrong = sync(None, [GATE, UP], 2)
    assert [fault.tensor for fault in sync(wrong, [GATE], 1).faults] == [UP]
    # The first release would ignore the faults, so it must refuse the document.
    assert wrong.to_document().startswith(b"weighbridge manifest 2\n")
    assert sync(wrong, [GATE, UP], 1).to_document().startswith(b"weighbridge manifest 1\n")


def test_codes_that_were_recorded_without_their_inputs_say_so():
    made = manifest_of({GATE + suffix: one for suffix, one in block_fp8(masters()[GATE]).items()})
    assert "the quantiser was not checked" in made.notes[0]
