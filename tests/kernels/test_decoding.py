"""The CPU's kernels that decode, compare and scan. test_oracles.py holds the formats against other programs."""

import math

import numba
import numpy as np
import pytest
import torch

from tests.checker.quantisers import E2M1, FP8, block_fp8, normal
from tests.kernels import kernel_cases
from weighbridge.checker import formats
from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.fingerprint.cpu import decoding, differences, intrinsics
from weighbridge.checker.fingerprint.cpu.differences import Window
from weighbridge.checker.fingerprint.finite import has_non_finite, limit_of, matrices_that_reach
from weighbridge.checker.fingerprint.tensors import Batch, Piece, band_sums, fingerprint, value_from
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.rounding import Allowance, Tally, largest_in, may_be_beyond
from weighbridge.checker.formats.value_sums import value_sums

FIRST_RELEASE = {
    "block": 872696537983056492,
    "ragged": 18426366967347188624,
    "packed": 2152252477561372672,
    "transposed": 10455047895275281132,
    "torch.float8_e4m3fnuz": 4445657491669245320,
    "torch.float8_e5m2": 2137398799331363252,
    "torch.float8_e5m2fnuz": 9007535516575082472,
    "int8": 3820432373556378944,
    "asymmetric": 6578765995704047326,
    "mxfp8": 7847923163584266240,
    "mxfp4": 7323902033319165952,
    "nvfp4": 9108172119721669523,
    "compressed nvfp4": 16112441169976757506,
    "int4": 5837947132306137088,
    "asymmetric int4": 17099519156834541568,
    "awq": 3527519488327469056,
    "gptq": 14520488835665043968,
    "act order": 1232371654745008128,
}
"""The value fingerprint of the first matrix of each of `kernel_cases.weights`, as Weighbridge 0.1.0 gave it."""
FLOATS = (*numbers.WIDE_FLOATS, *numbers.FP8, torch.float8_e8m0fnu)


def fingerprint_of_values(codes, scale):
    batch = Batch()
    cols = codes.tensor.shape[2] * codes.per_element[1]
    place = batch.add_values(Coded((1, 1, cols), codes, Field(torch.tensor([[[scale]]]), (1, cols))))
    return int(batch.collect()[place][0, 0])


def test_value_fingerprints_are_those_of_the_first_release():
    assert {name: int(value_sums(one)[0]) for name, one in kernel_cases.weights("cpu").items()} == FIRST_RELEASE


@pytest.mark.parametrize("scale", [0.37, -1e-41, 3e38])
@pytest.mark.parametrize("dtype", [*numbers.FP8, torch.int8, torch.float16, torch.bfloat16], ids=str)
def test_every_code_decodes_as_torch_converts_it(dtype, scale):
    every = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    finite = every[every.view(dtype).float().isfinite()]
    for bits in (
        (finite, finite.repeat(16), every, every.repeat_interleave(2)[::2]) if dtype.itemsize == 1 else (finite,)
    ):
        expected = fingerprint(bits.view(dtype).float() * scale + 0.0)
        assert fingerprint_of_values(Field(bits.view(dtype)[None, None]), scale) == expected


def test_every_pair_of_fp4_codes_decodes_low_nibble_first():
    pairs, values = torch.arange(256), torch.cat([E2M1, -E2M1])
    expected = torch.stack([values[pairs % 16], values[pairs // 16]], dim=1).flatten() * 0.37 + 0.0
    codes = Field(pairs.to(torch.uint8)[None, None], number=Number.E2M1, bits=4)
    assert fingerprint_of_values(codes, 0.37) == fingerprint(expected)


@pytest.mark.slow
def test_a_processor_that_cannot_convert_float16_gets_the_same_values():
    convert = numba.vectorize(["float32(uint16)"])(intrinsics._half_by_arithmetic)
    every = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(convert(every), every.view(np.float16).astype(np.float32))


@pytest.mark.slow
def test_rows_longer_than_the_buffers_decode_as_in_torch_on_any_number_of_threads(threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(decoding, "TASK_VALUES", 70_000)
    for name, weight in kernel_cases.weights("cpu", 136, decoding.SPAN + 128).items():
        expected = [fingerprint(weight.values(matrix, 0, weight.rows) + 0.0) for matrix in range(weight.matrices)]
        assert value_sums(weight).tolist() == expected, name


@pytest.mark.parametrize("group", [-1, 4, 2**30])
def test_a_column_in_a_group_that_does_not_exist_is_a_nan_and_reads_no_stray_memory(group):
    tensors = kernel_cases.layers(8, 128)["act order"]
    tensors["g_idx"][9] = group
    weight = formats.find("qweight", tensors, formats.Metadata())
    assert weight.values(0, 0, 8).isnan().any(dim=0).nonzero().tolist() == [[9]]
    assert value_sums(weight).tolist() == [fingerprint(weight.values(0, 0, 8) + 0.0)]


def test_scales_that_do_not_cover_the_codes_are_refused_and_never_read():
    codes = Field(torch.zeros(1, 8, 64, dtype=FP8))
    for shape in ((1, 1, 2), (1, 2, 1), (0, 2, 2)):
        with pytest.raises(ValueError, match="too small"):
            Batch().add_values(Coded((1, 8, 64), codes, Field(torch.ones(shape), (4, 32))))
    with pytest.raises(ValueError, match="too small"):
        largest_in(Window(Coded((1, 99, 64), codes._replace(top=16)), 0, range(15, 20), range(64)))


def spoil(values, how):
    match how:
        case "a few":
            values[3:60:7, 100::301] *= 1.4
        case "a factor":
            values *= 1.02
        case "not finite":
            values[5, 7:10] = torch.tensor([math.nan, math.inf, 0.0])
    return values


@pytest.mark.slow
@pytest.mark.parametrize("how", ["not at all", "a few", "a factor", "not finite"])
@pytest.mark.parametrize("quantised", [False, True])
def test_the_fused_tally_is_the_one_that_torch_makes(how, quantised, threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(differences, "TASK_VALUES", 20_000)

    def coded(codes, scales):
        return Coded((1, *codes.shape), Field(codes[None]), Field(scales[None], (16, 128)))

    original, spacing = normal(64, decoding.SPAN + 256), numbers.fp8_spacing(FP8, saturates=quantised)
    new, old = coded(*block_fp8(original, (16, 128))), spoil(original.clone(), how)
    old = coded(*block_fp8(old, (16, 128), headroom=1.3)) if quantised else Coded.plain(old.bfloat16()[None])
    expected, actual = (Window(one, 0, range(1, 62, 2), range(3, decoding.SPAN + 201)) for one in (old, new))
    allowance = Allowance(spacing if quantised else numbers.EXACT, spacing, 0.125, 1e-4, 1e-3, 1e-7)
    fused, plain = Tally(), Tally()
    fused.add_windows(expected, actual, allowance)
    plain.add_with_torch(expected, actual, allowance)
    assert vars(fused) == pytest.approx(vars(plain), rel=1e-3)
    assert (fused.beyond, fused.cause()) == (plain.beyond, plain.cause())
    assert (fused.cause() is None) == (how == "not at all") or quantised
    assert may_be_beyond(expected, actual, allowance) == (fused.beyond > 0) or (quantised and not fused.beyond)
    assert largest_in(expected) == float(expected.values().abs().nan_to_num(0.0, 0.0).max())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_scan_finds_just_what_torch_calls_not_finite(dtype):
    tops = torch.arange(256 if dtype.itemsize == 1 else 65536).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    raw = tops.new_zeros(len(tops), max(1, dtype.itemsize // 2))
    raw[:, -1] = tops
    every = raw.view(dtype)
    assert (
        matrices_that_reach(limit_of(dtype), every, stacked=True).tolist()
        == (~every.double().isfinite())[:, 0].tolist()
    )
    nans = matrices_that_reach(limit_of(dtype, only_nan=True), every, stacked=True)
    assert nans.tolist() == every.double().isnan()[:, 0].tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.float64], ids=str)
def test_the_scan_sees_all_of_a_view_and_nothing_beside_it(dtype):
    views = (lambda t: t, lambda t: t.mT, lambda t: t[:, ::2, 1:], lambda t: t[..., 2], lambda t: t.transpose(0, 1))
    for place in range(3 * 4 * 5):
        values = torch.ones(3, 4, 5)
        values.view(-1)[place] = math.nan
        for view in views:
            assert has_non_finite(view(values.to(dtype))) == bool(view(values).isnan().any())
            found = matrices_that_reach(limit_of(dtype), view(values.to(dtype)), stacked=True)
            assert found.tolist() == view(values).isnan().flatten(1).any(dim=1).tolist()


def test_an_unsigned_byte_is_a_nan_only_in_a_scale():
    tops = torch.tensor([3, 255], dtype=torch.uint8)
    assert has_non_finite(tops, is_scale=True) and not has_non_finite(tops)
    assert not has_non_finite(tops - 1, is_scale=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, -1.0, 0.02, math.inf])
def test_a_lone_element_follows_from_its_fingerprint(dtype, value):
    tensor = torch.tensor([value], dtype=dtype)
    assert torch.equal(value_from(band_sums([Piece(tensor)])[0], dtype), tensor)


@pytest.mark.parametrize("height", [1, 3])
def test_rows_with_extreme_scales_or_a_nan_decode_as_in_torch_and_leave_their_neighbours_alone(height):
    extremes = [0.0, -0.0, -1e-45, 1e-45, 2.0**-99, -(2.0**-101), 2.0**99, 2.0**121, math.inf, -0.37]
    scales = torch.tensor([[0.37, other] for one in extremes for other in (one, 1.5)])
    codes = torch.arange(256, dtype=torch.uint8).repeat(len(scales) * height, 1)
    codes[codes & 0x7F == 0x7F] = 0x81
    codes[1, 5] = codes[-2, 200] = 0x7F
    codes[-4 * height : -3 * height, ::128] = 1  # Zero times infinity has a sign that depends on the processor.
    codes = codes.view(FP8)
    values = codes.float() * scales.repeat_interleave(height, 0).repeat_interleave(128, 1) + 0.0

    batch = Batch()
    place = batch.add_values(Coded((1, *codes.shape), Field(codes[None]), Field(scales[None], (height, 128))))
    assert int(batch.collect()[place][0, 0]) == fingerprint(values)
