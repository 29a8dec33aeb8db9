"""The fewest GPUs, or the cheapest fleet, for a rate or a trace. Each answer is simulated again here."""

import csv
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tensor_cast import Layout
from tensor_cast.errors import BadInput
from tensor_cast.planning import Goal, plan, render_page
from tensor_cast.serving import EngineOptions, Request, Workload, estimate
from tensor_cast.traffic import Traffic
from tests.planner.pages import Page, in_a_browser

pytestmark = pytest.mark.slow


def meets(goal, request):
    """From the requests' own records."""
    result = estimate(request, keep_run=True)
    if not result.fits or result.overloaded or result.rejected_requests:
        return False
    done = result.run.requests
    ttft, tpot = done.first_token - done.sent, (done.finished - done.first_token) / np.maximum(done.output - 1, 1)
    return np.percentile(ttft, 99) * 1e3 <= goal.ttft_p99_ms and np.percentile(tpot, 99) * 1e3 <= goal.tpot_p99_ms


def one_server_less(request):
    if not (pools := request.pools):
        return [replace(request, replicas=request.replicas - 1)] if request.replicas > 1 else []
    counts = {name: getattr(pools, name) - 1 for name in ("prefill_workers", "decode_workers")}
    return [replace(request, pools=replace(pools, **{name: count})) for name, count in counts.items() if count]


def test_a_large_models_fleet_meets_the_limits_and_the_next_smaller_does_not(traced):
    load = Workload(request_rate=40)
    goal = Goal("Qwen/Qwen3-235B-A22B-FP8", ["h100", "h200", "b200"], None, load, ttft_p99_ms=1000, tpot_p99_ms=50)
    candidates = plan(goal).candidates
    assert {each.request.device.name for each in candidates} == {"h100_sxm", "h200_sxm", "b200_sxm"}
    best = candidates[0]
    assert best.gpus == estimate(best.request).gpus == min(each.gpus for each in candidates)
    assert meets(goal, best.request)
    smaller = [request for each in candidates if each.gpus == best.gpus for request in one_server_less(each.request)]
    assert smaller and not any(meets(goal, each) for each in smaller)


def test_no_plan_cuts_through_a_block_of_fp8_weights(traced):
    # An expert is 1,536 wide, so an eighth of it is one and a half blocks of 128.
    goal = Goal("Qwen/Qwen3-235B-A22B-FP8", "h200", 8, pools="joint", max_concurrency=2, top=100)
    layouts = [each.request.layout for each in plan(goal).candidates]
    assert Layout(8, ep=2) in layouts and all(layout.moe_tp < 8 for layout in layouts)


@pytest.fixture(scope="module")
def goal(dense):
    load = Workload(2000, 100, request_rate=12, lengths="long-tail", requests=1000)
    return Goal(dense, "h200", workload=load, ttft_p99_ms=1500, tpot_p99_ms=60, pools="joint", gpu_hour_price=3.6)


@pytest.fixture(scope="module")
def found(goal):
    return plan(goal)


def test_no_smaller_fleet_of_any_layout_would_do(goal, found):
    best = found.candidates[0]
    assert meets(goal, best.request) and best.gpus > 2
    for tp, replicas in product((1, 2, 4, 8), range(1, best.gpus)):
        request = Request(goal.model, "h200", layout=Layout(tp), workload=goal.workload, replicas=replicas)
        assert tp * replicas >= best.gpus or not meets(goal, request)


def test_headroom_is_how_much_more_load_the_fleet_takes_and_the_cost_is_at_the_demand(goal, found):
    for each in found.candidates:
        at_headroom, *beyond = (
            replace(each.request, workload=replace(goal.workload, request_rate=12 * (1 + each.headroom) * factor))
            for factor in (1, 1.05, 1.1)
        )
        # A 99th percentile is not smooth in the rate, so a load just beyond one that fails may pass.
        assert meets(goal, at_headroom) and not all(meets(goal, request) for request in beyond)
        assert each.cost_per_hour == pytest.approx(3.6 * each.gpus)
        assert each.cost_per_million_tokens == pytest.approx(each.gpus / 1000 / (12 * 100) * 1e6)


def test_prices_turn_the_fewest_gpus_into_the_cheapest_fleet(goal):
    both = replace(goal, device=["h100", "b200"], top=2)
    fewest = plan(replace(both, gpu_hour_price=None)).candidates[0]
    cheapest = plan(replace(both, gpu_hour_price={"h100": 1, "B200": 9})).candidates[0]
    assert (fewest.request.device.name, cheapest.request.device.name) == ("b200_sxm", "h100_sxm")
    assert fewest.gpus < cheapest.gpus == cheapest.cost_per_hour


def test_smaller_chunks_are_found_where_they_save_gpus(goal):
    long_prompts = replace(goal.workload, isl=8000, request_rate=2)  # one of them fills a step of the default size
    tight = replace(goal, workload=long_prompts, engine="vllm", ttft_p99_ms=20_000, tpot_p99_ms=50, top=1)
    [searched] = plan(tight).candidates
    [default] = plan(replace(tight, options=EngineOptions(chunked_prefill_tokens=8192))).candidates
    chunk = searched.estimate.engine.chunked_prefill_tokens
    assert chunk < 8192 and searched.gpus < default.gpus and meets(tight, searched.request)
    assert f"--max-num-batched-tokens {chunk} " in searched.launches[0].command


def test_a_traces_peak_sets_the_fleet_and_not_its_mean(goal):
    def fleet(arrivals):
        traffic = Traffic(np.full(600, 2000), np.full(600, 100), arrivals)
        [best] = plan(sized := replace(goal, workload=Workload(traffic=traffic), top=1)).candidates
        assert meets(sized, best.request) and not any(meets(sized, each) for each in one_server_less(best.request))
        return best.gpus

    rush = np.concatenate([np.linspace(0, 10, 300), np.linspace(11, 300, 300)])
    assert fleet(rush) > 2 * fleet(np.linspace(0, 300, 600))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tpot_p99_ms": 1}, "least p99 time per output token"),
        ({"ttft_p99_ms": 50}, "least p99 time to first token"),
        ({"gpus": 1, "ttft_p99_ms": 5000}, "No fleet of up to 1 GPUs carries 12 requests a second"),
        ({"device": "l4", "gpus": 2}, "do not fit"),
    ],
)
def test_a_goal_out_of_reach_says_why(goal, change, words):
    result = plan(replace(goal, **change))
    assert result.candidates == () and words in " ".join(result.reasons) and words in Page(render_page(result)).text


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"workload": Workload()}, "gpus"),
        ({"workload": Workload(arrivals="burst", requests=9)}, "request_rate"),
        ({"device": ["h100", "h200"], "gpu_hour_price": {"h100": 2}}, "gpu_hour_price"),
        ({"max_concurrency": 5}, "max_concurrency"),
        ({"ttft_p99_ms": 0}, "ttft_p99_ms"),
    ],
)
def test_a_bad_goal_names_its_field(goal, change, field):
    with pytest.raises(BadInput) as refusal:
        replace(goal, **change)
    assert refusal.value.field == field


def test_the_command_sizes_a_fleet_here_and_in_the_daemon(cli, dense, daemon, tmp_path):
    Path("mine.toml").write_text('base = "h100_sxm"\nmemory_gib = 160')
    words = ("plan", dense, "--device", "h200,mine.toml", "--request-rate", 20, "--osl", 100, "--requests", 500)
    words += ("--ttft-p99-ms", 900, "--tpot-p90-ms", 40, "--top", 3)
    result = cli(*words, "--price", "4,2", "--json").json
    assert result == cli(*words, "--price", "mine.toml=2,H200=4", "--json", "--address", daemon.address).json
    best = result["candidates"][0]
    assert best["estimate"]["settings"]["device"] == "mine.toml" and best["cost_per_hour"] == 2 * best["gpus"]
    assert (
        best["estimate"]["ttft_percentiles_ms"]["p99"] <= 900 and best["estimate"]["tpot_percentiles_ms"]["p90"] <= 40
    )

    out = cli(*words, "--price", "4,2", "--csv", "fleets.csv", "--html", "fleets.html").out
    assert all(each in out for each in (best["label"], "HEADROOM", "TPOT P90 MS", best["launches"][0]["command"]))
    with Path("fleets.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [int(row["gpus"]) for row in csv.DictReader(file)] == [each["gpus"] for each in result["candidates"]]
    page = in_a_browser(Path("fleets.html").read_text(encoding="utf-8"), tmp_path)
    assert best["label"] in page.text and "limit: 900 ms" in page.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "give --gpus"),
        (("--gpus", 1, "--price", "3,50"), "2 amounts for 1 device"),
        (("--gpus", 1, "--price", "$3"), "finite numbers"),
        (("--gpus", 1, "--price", "h100=3"), "no price for h200_sxm"),
        (("--gpus", 1, "--router", "round_robin"), "router needs a request_rate"),
    ],
)
def test_the_command_refuses_what_it_would_have_to_guess(cli, dense, options, words):
    ran = cli("plan", dense, "--device", "h200", *options)
    assert ran.status == 2 and words in ran.err
