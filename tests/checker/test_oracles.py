"""Each format against an independent implementation: SGLang's, torchao's or compressed-tensors'."""

import math

import pytest
import torch

from scripts import fault_table
from tests.checker import oracles, quantisers
from tests.checker.quantisers import holder
from tests.support.sglang_process import call_with_sglang
from weighbridge.checker import Cause, WeightChecker
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu.differences import Window
from weighbridge.checker.fingerprint.tensors import fingerprint
from weighbridge.checker.formats import FORMATS
from weighbridge.checker.formats.rounding import Allowance, Tally
from weighbridge.checker.formats.value_sums import value_sums
from weighbridge.checker.model.engines import recognise

pytestmark = [pytest.mark.sglang, pytest.mark.slow]

NAMES = """
block block_ragged block_64 block_oblong block_declared block_experts block_ue8m0_bytes block_int8 packed packed_ragged
packed_experts tensor_fp8 tensor_fp8_transposed mxfp4 mxfp4_gpt_oss awq gptq gptq_act_order torchao_mxfp8
torchao_mxfp8_e5m2 torchao_mxfp4 torchao_nvfp4 compressed_int4 compressed_int4_asymmetric compressed_int8
compressed_nvfp4 channel_fp8 channel_int8 channel_int8_asymmetric gptq_int8 compressed_act_order
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def gathered():
    return call_with_sglang(oracles.gather)


@pytest.fixture(params=NAMES)
def sample(request, gathered):
    return gathered["samples"][request.param]


def weight_of(sample):
    (weight,) = recognise(sample.tensors, sample.block_size)
    return weight


def decoded(weight, step=7):
    spans = [(start, min(start + step, weight.rows)) for start in range(0, weight.rows, step)]
    return torch.stack(
        [torch.cat([weight.values(matrix, *span) for span in spans]) for matrix in range(weight.matrices)]
    )


def module_of(sample):
    module = holder(**{name: tensor.clone() for name, tensor in sample.tensors.items()})
    module.weight_block_size = sample.block_size
    return module


def test_every_format_has_a_sample(gathered):
    assert set(gathered["samples"]) == set(NAMES)
    assert {type(weight_of(sample)) for sample in gathered["samples"].values()} == set(FORMATS)


def test_format_is_recognised_and_decodes_to_the_same_values(sample):
    weight = weight_of(sample)
    assert weight.name == sample.format
    assert weight.defect() is None
    torch.testing.assert_close(decoded(weight), sample.values.reshape(weight.shape), rtol=2e-7, atol=0)


def test_value_fingerprint_is_that_of_the_decoded_values(sample):
    weight = weight_of(sample)
    assert value_sums(weight).tolist() == [fingerprint(matrix + 0.0) for matrix in decoded(weight)]


def test_honest_quantisers_stay_within_the_slack(gathered):
    for name, sample in gathered["samples"].items():
        weight, tally = weight_of(sample), Tally()
        for matrix, start, stop in weight.chunks() if sample.original is not None else ():
            part = matrix, range(start, stop), range(weight.cols)
            original = Window(Coded.plain(sample.original.reshape(weight.shape)), *part)
            tally.add_windows(original, Window(weight.coded(), *part), Allowance(new=weight.spacing, floor=math.inf))
        assert tally.cause() is None, f"{name}: {tally.describe()}"


def test_a_flipped_bit_in_any_member_fails(sample):
    for member in weight_of(sample).members:
        module = module_of(sample)
        checker = WeightChecker(module)
        checker.snapshot()
        tensor = getattr(module, member).data
        tensor.view({1: torch.uint8, 4: torch.int32}[tensor.element_size()])[(0,) * tensor.dim()] ^= 1
        report = checker.compare()
        assert not report.ok and {finding.tensor for finding in report.findings} == {member}


def test_poison_decodes_to_finite_values_is_recognised_and_is_undone(sample):
    module = module_of(sample)
    checker = WeightChecker(module)
    checker.snapshot(values=True)
    checker.reset_tensors()
    assert all(decoded(weight).isfinite().all() for weight in recognise(module))
    causes = {finding.tensor: finding.cause for finding in checker.compare(allow_quant_error=True).findings}
    assert all(causes[member] is Cause.NEVER_WRITTEN for member in weight_of(sample).members)
    checker.restore()
    assert checker.compare().findings == []


def test_scales_ten_percent_too_large_are_refused(gathered):
    for name, sample in gathered["samples"].items():
        scale = weight_of(sample).members[-1 if "nvfp4" in name else 1]
        if sample.tensors[scale].dtype is torch.float32:
            checker = WeightChecker(module := module_of(sample))
            checker.snapshot(values=True)
            getattr(module, scale).data.mul_(1.1)
            causes = [finding.cause for finding in checker.compare(allow_quant_error=True).findings]
            assert causes == [Cause.SCALE_CHANGED], name


def test_packed_scales_invert_as_they_do_in_sglang(gathered):
    for words, rows, theirs, scales in gathered["inversions"]:
        codes = torch.zeros(*words.shape[:-1], scales.shape[-1] * 128, dtype=torch.float8_e4m3fn)
        (weight,) = recognise({"weight": codes, "weight_scale_inv": words})
        assert torch.equal(weight.block_scales().reshape(scales.shape), theirs) and torch.equal(theirs, scales)
        ours = quantisers.pack_ue8m0(scales, rows)
        assert torch.equal(ours, words) and ours.stride() == words.stride()


def test_sglangs_requantisation_to_ue8m0_is_rounding_and_nothing_less(gathered):
    for (codes, scales), (new_codes, words) in gathered["requantised"]:
        module = holder(weight=codes, weight_scale_inv=scales)
        checker = WeightChecker(module)
        checker.snapshot(values=True)
        module.weight.data, module.weight_scale_inv.data = new_codes, words
        assert checker.compare(allow_quant_error=True).ok
        assert not checker.compare().ok


def test_real_layers_and_tensor_subclasses_are_understood(gathered):
    report, k_scale = gathered["live"]
    assert {(finding.tensor, finding.cause, finding.parts) for finding in report.findings} == {
        ("qkv_proj.weight", Cause.ZEROED, ("v",)),
        ("gate_up_proj.weight", Cause.CHANGED, ("gate",)),
        ("wrapped.weight.qdata", Cause.CHANGED, ()),
    }
    assert k_scale == -1
    assert not report.unchecked


def test_dtensors_are_checked_by_their_local_shards(gathered):
    poisoned, healthy, faulty = gathered["dtensors"]
    assert [finding.cause for finding in poisoned.findings] == [Cause.NEVER_WRITTEN] * 2
    assert healthy.ok, healthy
    assert [finding.tensor for finding in faulty.findings] == ["0.weight._local_tensor"]


def test_transformers_models_pass_after_traffic_and_reload_and_can_sample_from_poison(gathered):
    for served, poisoned, reloaded in gathered["transformers"]:
        assert served.ok and reloaded.ok and served.findings == reloaded.findings == []
        assert {finding.cause for finding in poisoned.findings} == {Cause.NEVER_WRITTEN}


def test_the_docs_table_of_faults_is_current(gathered):
    assert fault_table.page_with(gathered["faults"]) == fault_table.PAGE.read_text(), "run scripts/fault_table.py"
