"""Common checkpoints in the layouts that SGLang gives them on an H100 and on a B200."""

import contextlib
import traceback
from functools import partial

import pytest
import torch

from tests.seal.helpers import assert_proved, errors, flipped, replayed, seals, without_twins
from tests.support.pretend_gpu import checkpoints
from tests.support.pretend_gpu.process import surveys, verdict
from weighbridge.checker.model.seal.record import seal_of
from weighbridge.checker.verify import judge_replicas

pytestmark = [pytest.mark.sglang, pytest.mark.slow]

ATTENTION_DP = {"attn_dp_size": 2}
PARALLEL = [
    (100, "dsv3-fp8", {"tp": 2, "ep": 2, "moe_a2a_backend": "deepep"}),
    (100, "dsv32-ue8m0", {"tp": 2, "ep": 2, **ATTENTION_DP}),
    (100, "dsv3-nvfp4mlp", {"tp": 2}),
    (100, "qwen3_moe-nvfp4", {"tp": 2, "ep": 2, "moe_runner_backend": "flashinfer_cutlass"}),
    (100, "qwen3_moe384-bf16", {"tp": 2}),
    (100, "qwen3_moe384-fp8", {"tp": 2}),
    (100, "qwen3_moe384-fp8", {"tp": 2, "moe_runner_backend": "deep_gemm"}),
    (90, "qwen3_moe384-fp8", {"tp": 4}),
    (100, "qwen35-fp8", {"tp": 2, **ATTENTION_DP}),
    (100, "oss-mxfp4", {"tp": 2}),
    (90, "oss-mxfp4", {"tp": 4, "ep": 2}),
    (90, "dsv3-int4", {"tp": 2, **ATTENTION_DP}),
    (90, "glm45-chan", {"tp": 2, "ep": 2}),
    (90, "qwen3-awq", {"tp": 2}),
    (90, "qwen3-gptq", {"tp": 4}),
    (90, "qwen3_moe-nvfp4", {"tp": 2}),
]
CASES = [(sm, case, {}, 0) for sm in (90, 100) for case in checkpoints.CASES]
CASES += [(*parallel, seed) for seed, parallel in enumerate(PARALLEL, 1)]


def name_of(value):
    return ",".join(f"{flag}={setting}" for flag, setting in value.items()) if isinstance(value, dict) else None


def largest_weight(model):
    """Of the layers that SGLang post-processes, less the vocabulary's."""
    layers = [one for one in model.modules() if getattr(one, "quant_method", 0) and not hasattr(one, "num_embeddings")]
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return max(weights, key=lambda weight: (weight.nbytes, weight.dim()))


def reloaded(rank, folder):
    """None if SGLang cannot load a checkpoint's own tensors into the weights that it has repacked."""
    rank.checker.snapshot()
    rank.checker.reset_tensors()
    try:
        rank.reload(checkpoints.read(folder))
    except Exception as error:
        modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
        if [name for name in modules if not name.startswith("torch") and "pretend" not in name][-1][:7] != "sglang.":
            raise
        return None
    return rank.checker.compare(), rank.survey(folder)


@pytest.mark.parametrize(("sm", "case", "flags", "seed"), CASES, ids=name_of)
def test_healthy_engine_passes_and_any_difference_fails(sm, case, flags, seed, gpus, checkpoint, tmp_path):
    folder = checkpoint(case, seed)
    changed = checkpoints.copy_with_one_change(folder, tmp_path)

    def healthy(rank):
        weight = largest_weight(rank.load())
        manifest, values = rank.survey(folder), rank.survey(folder, values=True)
        with flipped(weight) if rank.number == 0 else contextlib.nullcontext():
            one_bit = rank.survey(folder)
        return manifest, values, one_bit, reloaded(rank, folder)

    def other(rank):
        rank.load()
        return rank.survey(folder)

    manifest, values, one_bit, reloads = zip(*gpus(sm).run(healthy, folder, **flags), strict=True)
    assert_proved(verdict(folder, manifest))
    assert_proved(verdict(folder, values))
    damaged = verdict(folder, one_bit)
    assert {cause for _, cause in errors(damaged)} == {"changed"}, damaged
    assert {name for name, _ in errors(damaged)} <= checkpoints.read(folder).keys()
    assert errors(verdict(folder, gpus(sm).run(other, tmp_path, **flags))) == {(changed, "changed")}
    if all(reloads):
        assert all(compared.ok for compared, _ in reloads), reloads[0][0]
        assert_proved(verdict(folder, [surveyed for _, surveyed in reloads]))


@pytest.mark.parametrize("case", ["dsv3-fp8", "qwen3_moe-nvfp4", "oss-mxfp4"])
def test_replicas_in_different_kernel_layouts_agree_until_one_is_loaded_wrong(case, gpus, checkpoint, tmp_path):
    folder = checkpoint(case)
    changed = checkpoints.copy_with_one_change(folder, tmp_path)

    def unaided(rank):
        rank.load()
        return rank.survey(None)

    engines = {"h100": surveys(gpus(90).run(unaided, folder)), "b200": surveys(gpus(100).run(unaided, folder, tp=2))}
    for report in judge_replicas(engines).values():
        assert_proved(report)
    reports = judge_replicas(engines | {"odd": surveys(gpus(100).run(unaided, tmp_path))})
    assert {name: errors(report) for name, report in reports.items()} == {
        "h100": set(),
        "b200": set(),
        "odd": {(changed, "changed")},
    }


def test_replicas_agree_whatever_was_in_memory_that_no_checkpoint_fills(gpus, checkpoint):
    """SGLang leaves the `g_idx` of INT4 experts as `torch.empty` made it."""

    def unaided(rank, is_filled):
        torch.use_deterministic_algorithms(is_filled, warn_only=True)  # `torch.empty` then gives the largest integer.
        experts = rank.load().model.layers[-1].mlp.experts
        inputs = seal_of(experts).inputs
        return rank.survey(None), [found[0].sums.tolist() for key, found in inputs.items() if "g_idx" in key.leaf]

    folder = checkpoint("dsv3-int4")
    (one, left), (other, filled) = (gpus(90).run(partial(unaided, is_filled=at), folder)[0] for at in (False, True))
    assert left != filled
    for report in judge_replicas({"one": surveys([one]), "other": surveys([other])}).values():
        assert_proved(report)


def test_report_tells_bytes_proved_directly_from_those_through_a_seal(gpus, checkpoint):
    folder = checkpoint("qwen3_moe-bf16")
    experts = sum(tensor.nbytes for name, tensor in checkpoints.read(folder).items() if ".experts." in name)

    def surveyed(rank):
        rank.load()
        return rank.survey(folder)

    hopper, blackwell = (verdict(folder, gpus(sm).run(surveyed, folder)) for sm in (90, 100))
    assert (hopper.bytes_sealed, blackwell.bytes_sealed) == (0, experts)
    assert hopper.bytes_checked == blackwell.bytes_checked == hopper.reference_bytes
    assert "6.0 MiB through a seal" in str(blackwell).splitlines()[0]


@pytest.mark.parametrize(
    ("sm", "case", "flags"),
    [(100, "qwen3-fp8", {"tp": 2}), (100, "dsv32-ue8m0", {}), (90, "glm45-chan", {})],
    ids=name_of,
)
def test_twins_get_the_seals_that_they_would_have_had_alone(sm, case, flags, gpus, checkpoint):
    def both_ways(rank):
        with without_twins():
            alone = seals(rank.load())
        names, found = replayed(rank.load()), seals(rank.model)
        return names, [name for name in alone if found[name] != alone[name]]

    for names, different in gpus(sm).run(both_ways, checkpoint(case), **flags):
        assert names and not different
