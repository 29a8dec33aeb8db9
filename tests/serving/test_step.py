import numpy as np
import pytest

from tensor_cast import Batch, Requests
from tensor_cast.cases import read_cases
from tensor_cast.cases.settings import request_of
from tensor_cast.serving import Deployment, Speculation, Workload, get_engine
from tensor_cast.serving.step import StepModel
from tests.serving.support import DEEPSEEK, QWEN_MOE, request_for, run


@pytest.mark.slow
def test_one_call_times_many_steps_as_it_would_each_alone():
    model, counts = StepModel(Deployment(request_for()).worker), np.array([1.0, 16, 300])
    together = model.seconds(Batch(decode=[Requests(counts, 1, 2000)]))
    alone = [model.seconds(Batch(decode=[Requests(count, 1, 2000)]))[0] for count in counts]
    assert together == pytest.approx(alone)
    # Llama 3.1 8B multiplies a token by 15 GB of weights, and an H100 reads 3.35 TB a second.
    assert 15e9 / 3.35e12 < together[0] < 2 * 15e9 / 3.35e12


def step(batch, *args, **settings):
    return float(StepModel(Deployment(request_for(*args, **settings)).worker).seconds(batch)[0])


def decoding(count, context=1000):
    return Batch(decode=[Requests(count, 1, context)])


def wide(device, ranks, **settings):
    options = {"expert_load_balancing": True, "two_batch_overlap": True, "memory_fraction": 0.85} | settings
    return Deployment(request_for(DEEPSEEK, device, dp=ranks, ep=ranks, redundant_experts=32, **options))


def prefill_rate(**settings):
    """Tokens a second on each node of eight H100s."""
    return (
        wide("h100", 32, chunked_prefill_tokens=16_384, **settings).prefill_only(Workload(4096, 1)).requests_per_s
        * 1024
    )


def decode_rate(device, ranks, requests, **settings):
    """Tokens a second on each GPU."""
    deployment = wide(device, ranks, cuda_graph_max_batch=requests, **settings)
    return requests * 1e3 / deployment.decode_only(Workload(2000, 100), requests * ranks)


@pytest.mark.slow
def test_sglangs_published_wide_ep_results_hold():
    # None of them is in the fit.
    assert prefill_rate() == pytest.approx(50_302, rel=0.2)
    assert 8 * decode_rate("h100", 72, 256) == pytest.approx(22_282, rel=0.2)
    assert decode_rate("gb200", 48, 1408, quant="nvfp4") == pytest.approx(13_386, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        {"expert_load_balancing": False},
        {"two_batch_overlap": False},
        {"deepep_mode": "low_latency"},
        {"deepep_mode": "off"},
    ],
)
def test_each_wide_ep_setting_speeds_up_prefill_across_nodes(setting):
    assert prefill_rate(**setting) < 0.9 * prefill_rate()


@pytest.mark.slow
def test_two_batch_overlap_slows_a_small_batch_and_normal_mode_a_decode_step():
    plain = decode_rate("h100", 72, 8, two_batch_overlap=False)
    assert decode_rate("h100", 72, 8) < 0.9 * plain  # both halves read the weights
    assert decode_rate("h100", 72, 8, two_batch_overlap=False, deepep_mode="normal") < 0.5 * plain  # no CUDA graphs


@pytest.mark.slow
def test_a_wide_ep_setting_that_cannot_act_is_said_not_to():
    assert any("two_batch_overlap changes nothing" in note for note in run(two_batch_overlap=True).assumptions)


@pytest.mark.slow
def test_nvfp4_without_its_units_reads_4_bits_and_multiplies_in_16():
    prompt = Batch([Requests(1, 8192)])
    formats = {name: {"quant": name, "kv_dtype": "bf16"} for name in ("nvfp4", "fp8", "bf16")}
    assert step(prompt, **formats["nvfp4"]) == pytest.approx(step(prompt, **formats["bf16"]), rel=0.1)
    assert step(prompt, **formats["nvfp4"]) > 1.2 * step(prompt, **formats["fp8"])
    assert step(decoding(1), **formats["nvfp4"]) < step(decoding(1), **formats["fp8"])


@pytest.mark.slow
def test_a_step_with_drafts_costs_their_verification_and_a_pass_for_each():
    plain, one, four = (step(decoding(64), speculation=(n and Speculation(n)) or None) for n in (0, 1, 4))
    assert plain < one < four < 5 * plain
    # EAGLE-3's head has 32,000 words where the model's has 128,256.
    assert step(decoding(64), speculation=Speculation(4, method="eagle3")) < four


@pytest.mark.slow
def test_an_older_release_is_slower_and_one_beyond_the_measured_ones_gains_nothing():
    old, recent, newer, newest = (
        step(decoding(8), engine="vllm", engine_version=version) for version in ("v0.10.2", "0.17.1", "0.21", "0.33.0")
    )
    assert old > recent > newer == newest


@pytest.mark.slow
def test_overlap_scheduling_hides_the_hosts_work_and_a_stream_interval_cuts_it():
    plain, serial = (step(decoding(256), overlap_scheduling=each) for each in (True, False))
    assert plain < serial > step(decoding(256), overlap_scheduling=False, stream_interval=20)


@pytest.mark.parametrize(
    ("engine", "version", "release", "dated"),
    [
        ("vllm", "", (0, 33), False),
        ("vllm", "v0.11.2", (0, 11), True),
        ("vllm", "<=0.16", (0, 16), True),
        ("vllm", "nightly-5b8c30d62b754b57", (0, 33), False),
        ("sglang", "0.5.10.post1", (0, 5, 10), True),
        ("sglang", "nightly-dev-20260216-d3bae71e", (0, 5, 8), True),
        ("trtllm", "1.2.0rc6.post2", (1, 2), True),
        ("trtllm", "0.8.1.post1", (1, 3), False),
    ],
)
def test_releases_are_read_as_benchmarks_write_them(engine, version, release, dated):
    profile = get_engine(engine, version)
    assert (profile.release, profile.year is not None) == (release, dated)


@pytest.mark.slow
def test_a_collective_reports_its_message():
    ops = run(tp=2, detail=True).decode_step.ops
    # One token of 4,096 values in 16 bits, after each of 32 attention blocks.
    assert next(op for op in ops if op.name == "attention.all_reduce").message_bytes == 32 * 4096 * 2


@pytest.mark.slow
def test_default_moe_kernels_are_slower_only_where_the_engine_falls_back_to_tritons():
    def slowdown(model=QWEN_MOE, device="b200", engine_version="0.5.8", **settings):
        default, tuned = (
            step(decoding(32), model, device, engine_version=engine_version, moe_kernels=kind, **settings)
            for kind in ("default", None)
        )
        return default / tuned

    # In the kernel timings, Triton reads a B200's memory at 67% of its peak, and FlashInfer at 95%.
    assert 1.2 < slowdown() < 1.6
    assert slowdown(device="h200") == slowdown(engine_version="0.5.12") == slowdown(DEEPSEEK, tp=8) == 1
    assert any("--moe-runner-backend" in note for note in run(QWEN_MOE, "b200", engine_version="0.5.8").assumptions)


@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        ("python -m sglang.launch_server --model-path m --tp 8", "default"),
        ("sglang serve --model-path m --moe-runner-backend triton", "default"),
        ("sglang serve --model-path m --moe-runner-backend=flashinfer_trtllm", None),
        ("VLLM_USE_FLASHINFER_MOE_FP8=1 vllm serve m", None),
        ("--enable-eplb", None),
    ],
)
def test_a_whole_launch_command_that_names_no_moe_kernels_has_the_default_ones(flags, kernels):
    (row,) = read_cases(f"model,device,flags\nm,b200,{flags}".encode())
    assert request_of(row).options.moe_kernels == kernels
