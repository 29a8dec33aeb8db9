import math
from dataclasses import replace

import pytest

from tensor_cast.device import get_device
from tensor_cast.errors import BadInput
from tensor_cast.serving import (
    ENGINES,
    Deployment,
    EngineOptions,
    Layout,
    Pools,
    Speculation,
    Workload,
    estimate,
    get_engine,
)
from tests.serving.support import DEEPSEEK, HYBRID, QWEN_MOE, request_for, run

slow = pytest.mark.slow
EVERY_FEATURE = [
    {},
    {"model": QWEN_MOE, "engine": "vllm", "tp": 2, "dp": 2, "ep": 4},
    {"model": QWEN_MOE, "engine": "trtllm", "pp": 2, "isl": 20_000},
    {"model": DEEPSEEK, "device": "h200", "tp": 8, "speculation": Speculation()},
    {"model": HYBRID, "device": "h200", "image_tokens": 1024, "prefix_hit_rate": 0.5},
    {"pools": Pools(Layout(tp=2), 1, 2)},
    {"osl": 1},
]


@slow
@pytest.mark.parametrize("settings", EVERY_FEATURE)
def test_every_breakdown_adds_up_to_its_total(settings):
    result = run(concurrency=24, detail=True, **settings)
    assert sum(result.ttft_parts_ms.values()) == pytest.approx(result.ttft_ms)
    assert sum(result.tpot_parts_ms.values()) == pytest.approx(result.tpot_ms)
    assert min(*result.ttft_parts_ms.values(), *result.tpot_parts_ms.values()) >= 0
    for step in (result.prefill_step, result.decode_step):
        assert sum(step.by_category.values()) == pytest.approx(step.total_ms)
        assert sum(op.ms for op in step.ops) == pytest.approx(step.total_ms)
    assert result.ttft_band_ms.low < result.ttft_ms < result.ttft_band_ms.high
    assert result.tpot_band_ms.low < result.tpot_ms < result.tpot_band_ms.high
    # Little's law.
    assert result.requests_per_s * result.request_latency_ms / 1e3 == pytest.approx(24, rel=0.1)


@slow
@pytest.mark.parametrize("settings", EVERY_FEATURE)
def test_a_sweep_equals_its_single_estimates(settings):
    request = request_for(**settings)
    counts = [1, 7, 300, 5000]
    for count, swept in zip(counts, Deployment(request).sweep(request.workload, counts), strict=True):
        single = estimate(replace(request, workload=replace(request.workload, concurrency=count)))
        assert (swept.ttft_ms, swept.tpot_ms) == pytest.approx((single.ttft_ms, single.tpot_ms))
        assert (swept.bottleneck, swept.running_requests) == (single.bottleneck, single.running_requests)


@slow
@pytest.mark.parametrize(
    ("settings", "bottleneck"),
    [
        ({"isl": 128}, "memory_bandwidth"),
        ({"isl": 8000, "osl": 4}, "compute"),
        ({"isl": 128, "cuda_graphs": False, "tp": 4}, "host"),
        ({"device": "l40s", "tp": 8, "isl": 8000, "osl": 4}, "network"),
        ({"concurrency": 64, "max_running_requests": 8}, "max_running"),
        ({"engine": "vllm", "isl": 4000, "osl": 4, "concurrency": 64}, "prefill"),
    ],
)
def test_the_bottleneck_is_what_an_engineer_would_expect(settings, bottleneck):
    assert run(**settings).bottleneck == bottleneck


@slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("options", "figure", "direction"),
    [
        ({"cuda_graphs": False}, "tpot_ms", 1),
        ({"cuda_graph_max_batch": 8}, "tpot_ms", 1),
        ({"host_overhead_ms": 5.0}, "tpot_ms", 1),
        ({"host_overhead_ms": 0.0}, "tpot_ms", -1),
        ({"max_running_requests": 4}, "ttft_ms", 1),
        ({"max_kv_tokens": 20_000}, "ttft_ms", 1),
        ({"memory_fraction": 0.02}, "running_requests", -1),
        ({"chunked_prefill_tokens": 256}, "ttft_ms", 1),
        ({"page_size": 65_536}, "running_requests", -1),
        ({"prefix_hit_rate": 0.8}, "ttft_ms", -1),
        ({"prefix_hit_rate": 0.8}, "tpot_ms", -1),
    ],
)
def test_each_option_moves_the_estimate_as_it_would_a_real_run(engine, options, figure, direction):
    plain, changed = (
        getattr(run(engine=engine, tp=2, isl=4000, concurrency=32, **each), figure) for each in ({}, options)
    )
    assert (changed - plain) * direction > 0.002 * plain


@slow
def test_mixed_batches_hide_decoding_inside_prefill_steps():
    apart, mixed = (run(isl=2000, osl=2000, concurrency=64, mixed_batches=flag) for flag in (False, True))
    assert (apart.prefill_step.tokens, mixed.prefill_step.tokens) == (2000, 2063)
    assert mixed.tpot_parts_ms["prefill_stall"] < apart.tpot_parts_ms["prefill_stall"]


@slow
def test_requests_of_equal_length_arrive_together_and_wait_longer():
    varied, equal = (run(isl=4000, osl=256, concurrency=32, equal_lengths=flag) for flag in (False, True))
    assert equal.ttft_ms > 2 * varied.ttft_ms
    assert equal.tpot_ms < varied.tpot_ms
    assert run(isl=4000, osl=256, concurrency=32).ttft_ms == pytest.approx(equal.ttft_ms, rel=0.01)


@slow
def test_a_batch_reads_only_the_experts_that_it_touches():
    def expert_bytes(concurrency):
        ops = run(QWEN_MOE, "h200", isl=16, concurrency=concurrency, detail=True).decode_step.ops
        return sum(op.bytes for op in ops if op.category == "experts" and op.bytes > 1e8)

    one_expert = 48 * 3 * 2048 * 768 * 2
    assert expert_bytes(1) == pytest.approx(8 * one_expert, rel=0.02)
    assert 8 * one_expert < expert_bytes(8) < 64 * one_expert
    assert expert_bytes(256) == pytest.approx(128 * one_expert, rel=0.2)


@slow
def test_idle_attention_dp_ranks_send_the_experts_nothing():
    one, four = (run(QWEN_MOE, dp=4, isl=2000, concurrency=n) for n in (1, 4))
    assert one.decode_step.by_category["experts"] < 0.85 * four.decode_step.by_category["experts"]
    assert one.prefill_step.by_category["experts"] < 0.85 * four.prefill_step.by_category["experts"]


@slow
def test_speculation_pays_only_when_drafts_are_accepted():
    def tpot(speculation):
        return run(DEEPSEEK, "h200", tp=8, concurrency=2, speculation=speculation).tpot_ms

    assert (
        tpot(None) / 4 < tpot(Speculation(3, 1.0)) < tpot(Speculation(3, 0.8)) < tpot(None) < tpot(Speculation(3, 0.0))
    )


@slow
def test_image_tokens_cost_their_prefill_and_the_encoder():
    text, image = (run(HYBRID, "h200", isl=3000 - n, image_tokens=n, equal_lengths=True) for n in (0, 2000))
    assert image.tpot_ms == pytest.approx(text.tpot_ms)
    assert image.ttft_ms > text.ttft_ms
    assert image.prefill_step.by_category["vision"] > 0
    with pytest.raises(BadInput, match="image encoder"):
        run(image_tokens=100)


@slow
def test_separate_pools_spare_decoding_the_stalls_and_pay_for_the_transfer():
    settings = {"isl": 8000, "osl": 500, "concurrency": 8}
    joint, apart = run(**settings), run(pools=Pools(Layout(), transfer_gb_s=10), **settings)
    assert (apart.gpus, apart.tpot_parts_ms["prefill_stall"]) == (2, 0)
    assert apart.tpot_ms < joint.tpot_ms
    assert apart.ttft_parts_ms["kv_transfer"] == pytest.approx(8000 * 131_072 / 10e9 * 1e3, rel=0.01)


@slow
def test_a_pool_that_is_too_small_is_named_and_growing_it_helps():
    settings = {"isl": 8000, "osl": 50, "concurrency": 64}
    starved, fed = (run(pools=Pools(Layout(), workers, 2), **settings) for workers in (1, 4))
    assert starved.bottleneck == "prefill"
    assert fed.requests_per_s > 3 * starved.requests_per_s
    request = request_for(**settings)
    assert starved.requests_per_s == pytest.approx(
        Deployment(request).prefill_only(request.workload).requests_per_s, rel=0.02
    )
    assert run(pools=Pools(Layout(), 8, 1), isl=8000, osl=2000, concurrency=200).bottleneck == "kv_capacity"


@slow
def test_a_prefill_pool_that_does_not_fit_is_named():
    result = run(DEEPSEEK, "h200", tp=8, pools=Pools(Layout(tp=2)))
    assert (result.fits, result.memory.shortfall_bytes) == (False, 0)
    assert "prefill pool" in result.bottleneck_detail


@slow
def test_decode_only_is_the_joint_tpot_without_its_stalls():
    request = request_for(concurrency=32, equal_lengths=True)
    assert Deployment(request).decode_only(request.workload, 32) == pytest.approx(
        estimate(request).tpot_parts_ms["decode"], rel=0.005
    )


@slow
def test_crossing_nodes_is_slower_than_staying_on_one_fabric():
    settings = {"model": DEEPSEEK, "tp": 16, "isl": 4000, "concurrency": 16}
    split, rack = (run(device=replace(get_device("h200"), devices_per_node=n), **settings) for n in (8, 16))
    assert split.decode_step.by_category["communication"] > 1.5 * rack.decode_step.by_category["communication"]
    assert any("cross nodes" in note for note in split.assumptions)


@slow
def test_a_device_with_no_measurements_says_so_and_gets_a_wider_band():
    def width(result):
        return math.log(result.tpot_band_ms.high / result.tpot_band_ms.low)

    served, timed, unmeasured = run(device="h100"), run(device="l40s"), run(device="rtx_5090")
    assert (served.calibrated, timed.calibrated, unmeasured.calibrated) == (True, True, False)
    assert unmeasured.assumptions[0].startswith("Uncalibrated")
    assert "no serving runs" in timed.assumptions[0]
    assert width(served) < width(timed) < width(unmeasured)
    assert not run(device=replace(get_device("h100"), memory_bandwidth=2e12)).calibrated


@slow
def test_an_edited_device_file_is_not_answered_from_memory(tmp_path):
    path, times = tmp_path / "card.toml", []
    for bandwidth in (1000, 2000):
        path.write_text(f'base = "h100"\nmemory_bandwidth_gb_s = {bandwidth}\n')
        times.append(run(device=str(path)).tpot_ms)
    assert times[1] < 0.7 * times[0]


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (Workload, "isl", 0),
        (Workload, "osl", 10**12),
        (Workload, "concurrency", 1.5),
        (Workload, "concurrency", True),
        (Workload, "prefix_hit_rate", 80),
        (Workload, "prefix_hit_rate", math.nan),
        (EngineOptions, "memory_fraction", 90),
        (EngineOptions, "chunked_prefill_tokens", -1),
        (EngineOptions, "cuda_graphs", "no"),
        (Speculation, "acceptance_rate", 1.2),
        (Speculation, "draft_tokens", 0),
    ],
)
def test_a_bad_value_names_its_field(kind, field, value):
    with pytest.raises(BadInput, match=field) as caught:
        kind(**{field: value})
    assert caught.value.field == field


def test_engines_are_found_by_their_usual_names():
    assert [get_engine(name).name for name in ("SGLang", "vLLM", "TensorRT-LLM", "trt_llm")] == [
        "sglang",
        "vllm",
        "trtllm",
        "trtllm",
    ]
    with pytest.raises(BadInput, match="Did you mean 'sglang'"):
        get_engine("sglnag")


@pytest.mark.slow
def test_unstated_short_lengths_keep_their_mean_and_set_the_clients_apart():
    load = {"engine": "vllm", "isl": 1024, "osl": 128, "concurrency": 32}
    unstated, equal = run(**load), run(**load, lengths="equal")
    assert unstated.mean_output_tokens == equal.mean_output_tokens == 128
    # Equal requests come back in groups that fill a step with eight prompts.
    assert unstated.ttft_ms < 0.6 * equal.ttft_ms
    assert run(**load, max_osl=128).ttft_ms == pytest.approx(equal.ttft_ms)
