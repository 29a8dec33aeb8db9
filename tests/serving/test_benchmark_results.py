"""The files in benchmark_results/ were written by SGLang 1.0.1's benchmark and by vLLM 0.33's: see make.py there."""

import json
from pathlib import Path

import pytest

from tensor_cast.cases import CasesError, read_cases
from tensor_cast.cases.benchmarks import read_results
from tensor_cast.cases.settings import request_of
from tensor_cast.serving import Layout, Pools

RESULTS = Path(__file__).with_name("benchmark_results")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SGLANG, VLLM = ((RESULTS / name).read_bytes() for name in ("sglang.jsonl", "vllm.json"))


def changed(content, server=(), **changes):
    result = json.loads(content.splitlines()[0]) | changes
    result["server_info"] = (dict(server) and result["server_info"] | dict(server)) or result.get("server_info")
    (row,) = read_results(json.dumps(result).encode())
    return row


def request(row):
    return request_of(row, device="h100")


def test_sglangs_file_gives_the_load_the_server_and_the_figures():
    rows, results = read_results(SGLANG), [json.loads(line) for line in SGLANG.splitlines()]
    first, *_, last = requests = [request(row) for row in rows]
    assert [each.workload.concurrency for each in requests[:3]] == [1, 2, 4]
    assert (first.model, first.engine, first.engine_version, first.layout) == (MODEL, "sglang", "1.0.1", Layout())
    assert (first.options.max_running_requests, first.options.max_kv_tokens) == (16, 2048)
    # It was asked for 8 prompts of 24 to 48 tokens.
    assert (first.workload.requests, first.workload.isl, first.workload.lengths) == (8, 36, "uniform 0.667-1.333")
    assert (last.workload.is_closed, last.workload.request_rate) == (False, 2)
    for row, result in zip(rows, results, strict=True):
        assert row.number("measured_tpot_ms") == pytest.approx(result["mean_tpot_ms"])
        assert row.number("measured_output_tps") == pytest.approx(result["output_throughput"])


def test_vllms_file_gives_the_load_and_takes_the_rest_from_metadata():
    closed, paced = map(request, read_results(VLLM))
    assert (closed.model, closed.engine) == (MODEL, "vllm")
    assert (closed.workload.isl, closed.workload.osl, closed.workload.concurrency) == (48, 8, 2)
    assert (paced.workload.request_rate, paced.workload.lengths) == (2, "equal")
    assert request(changed(VLLM, tp="4")).layout.tp == 4
    assert request(changed(VLLM, max_concurrency=None)).workload.arrivals == "burst"
    assert read_results(VLLM, {"engine": "sglang"})[0].values["engine"] == "sglang"


@pytest.mark.parametrize(
    "server", [{"tp_size": 16, "attn_dp_size": 8}, {"tp_size": 16, "dp_size": 8, "enable_dp_attention": True}]
)
def test_sglangs_sizes_become_those_of_one_attention_rank(server):
    found = request(changed(SGLANG, server | {"ep_size": 16, "moe_a2a_backend": "deepep"}))
    assert (found.layout, found.replicas) == (Layout(tp=2, dp=8, ep=16), 1)
    assert (found.options.max_running_requests, found.options.deepep_mode) == (2, "auto")


def test_pools_and_drafts_are_read():
    info = json.loads(SGLANG.splitlines()[0])["server_info"]
    drafting = info | {"speculative_algorithm": "EAGLE", "speculative_num_steps": 2}
    found = request(
        changed(SGLANG, server_info={"prefill": [info | {"tp_size": 2}], "decode": [drafting] * 3}, accept_length=2.2)
    )
    assert found.pools == Pools(Layout(tp=2), 1, 3)
    assert (found.speculation.method, found.speculation.tokens_per_step) == ("mtp", pytest.approx(2.2, abs=1e-4))


@pytest.mark.parametrize(
    "saved",
    [
        VLLM.decode().encode("utf-16"),
        b"\xef\xbb\xbf" + VLLM.replace(b"\n", b"\r\n\r\n"),
        json.dumps([json.loads(line) for line in VLLM.splitlines()], indent=2).encode(),
        "\n".join(json.dumps(json.loads(line), indent=2) for line in VLLM.splitlines()).encode(),
    ],
    ids=["utf-16", "bom and blank lines", "a list", "indented"],
)
def test_results_are_the_same_however_they_were_saved(saved):
    assert [row.values for row in read_results(saved)] == [row.values for row in read_results(VLLM)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"completed": 3}, "only 3 of its requests succeeded"),
        ({"ramp_up_strategy": "linear"}, "its rate changed"),
        ({"total_input_tokens": "many"}, "total_input_tokens must be a number"),
        ({"server_info": "up"}, "not a benchmark's"),
        ({"tp": "two"}, "column tp"),
    ],
)
def test_a_run_that_cannot_be_used_says_why(changes, words):
    assert words in changed(VLLM, **changes).error


def test_an_interrupted_run_does_not_lose_those_before_it():
    *whole, cut = read_results(SGLANG[:-2000])
    assert [row.error for row in whole] == [None] * 3
    assert cut.error.startswith("line 4, it is not a whole result")
    with pytest.raises(CasesError, match="line 1 is not whole JSON"):
        read_results(SGLANG[:2000])


@pytest.mark.parametrize(("key", "value"), [("completed", "8"), ("random_range_ratio", float("nan"))])
def test_a_count_that_is_no_number_is_named(key, value):
    result = {"completed": 8, "total_input_tokens": 80, "total_output_tokens": 16} | {key: value}
    assert f"{key} must be a number" in read_results(json.dumps(result).encode())[0].error


def test_text_above_json_is_named_as_the_cause():
    with pytest.raises(CasesError, match="JSON begins on line 2"):
        read_cases(b'# run 3\n{"completed": 8}\n')
