"""Qwen3 on one rank, in the engine core's own process, with LoRA and the drop-in."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sglang.helpers import engine_of, errors, eventually
from tests.support import sglang_checkpoints as checkpoints
from tests.vllm.common import DROPPED, OnEveryServer, assert_proved, named
from weighbridge.checker.verify import manifest_of_checkpoint, resolve_checkpoint
from weighbridge.client import Verdict
from weighbridge.v1 import checker_pb2, report_pb2

SERVER = {"model": "qwen3", "args": ["--enable-lora", "--max-lora-rank", "8"], "env": {"WEIGHBRIDGE": "1"}}


class TestDense(OnEveryServer):
    pass


def test_the_engine_describes_itself(server, client):
    assert engine_of(client, server).kind == "vllm"
    assert "multiproc_executor" not in server.log
    (rank,) = client.describe_engine(server.name).ranks
    assert (rank.tp, rank.pp, rank.dtype, rank.kv_bytes) == (1, 1, "bfloat16", 64 << 20)
    # Keys and values of 2 layers, each with 2 heads of 64, in two bytes.
    assert rank.kv_capacity_tokens == (64 << 20) // (2 * 2 * 2 * 64 * 2)


def test_a_dropped_part_of_a_fused_weight_is_named(server, client, versions):
    dropped = "model.layers.1.self_attn.k_proj.weight"
    server.transfer(versions[1], without=dropped)
    assert named(client.verify(server.name, checkpoint=versions[1])) == {dropped}


def test_commands_run_between_the_steps_of_a_request(server, client, versions):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.generate, tokens=60)
        eventually(lambda: server.on_workers(lambda worker: len(worker.model_runner.requests)) == [1])
        assert_proved(client.verify(server.name, checkpoint=versions[0]))
    assert len(reply.result()) == 60


def test_a_watch_holds_each_version_against_its_manifest(server, client, versions):
    for version, checkpoint in (("1", versions[1]), ("2", versions[0])):
        client.publish_manifest(manifest_of_checkpoint(resolve_checkpoint(checkpoint)), version)
    with client.watch(server.name, timeout=120) as stream:

        def verdict_on(version):
            updates = (one.report for one in stream if one.trigger == checker_pb2.WATCH_TRIGGER_UPDATE)
            return next(report for report in updates if report.weight_version == version)

        assert next(stream).report.verdict == report_pb2.VERDICT_PASS
        server.transfer(versions[1], version="1")
        assert verdict_on("1").verdict == report_pb2.VERDICT_PASS
        server.transfer(versions[0], without=DROPPED, version="2")
        assert {(tensor, cause) for tensor, cause, _ in errors(verdict_on("2"))} == {(DROPPED, "stale")}


def test_a_watch_falls_back_to_what_arrived(server, client, versions):
    with client.watch(server.name, timeout=120) as stream:
        next(stream)
        updates = (one.report for one in stream if one.trigger == checker_pb2.WATCH_TRIGGER_UPDATE)
        server.load_directly(versions[1])
        report = next(updates)
        assert (report.verdict, report.reference[:12]) == (report_pb2.VERDICT_PASS, "what arrived"), report
        server.load_directly(versions[0], without=DROPPED)
        assert named(next(updates)) == {DROPPED}


def test_what_arrived_gives_no_verdict_on_weights_that_came_another_way(server, client):
    def around_the_loader(worker):
        norm = worker.get_model().model.norm.weight
        worker.reload_weights(iter([("model.norm.weight", norm * 2)]), is_checkpoint_format=False)

    server.on_workers(around_the_loader)
    report = client.verify(server.name, received=True)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "nothing through the target model's loader" in report.inconclusive_reasons[0]
    server.reload()
    client.snapshot(server.name, values=True)
    client.restore(server.name)
    assert "restored" in client.verify(server.name, received=True).inconclusive_reasons[0]


def test_a_prefix_cache_that_outlives_an_update_gets_a_warning_until_it_is_reset(server, client):
    server.generate()
    server.reload()
    report = client.verify(server.name, checkpoint=server.checkpoint)
    assert (report.ok, [finding.tensor for finding in report.findings]) == (True, ["prefix cache"])
    server.must("/reset_prefix_cache")
    assert not client.verify(server.name, checkpoint=server.checkpoint).findings


def test_a_watch_finds_a_bit_that_flips_while_the_server_is_idle(server, client):
    with client.watch(server.name, timeout=120) as stream:
        next(stream)
        with server.flipped(lambda model: model.model.norm.weight):
            failure = next(one.report for one in stream if one.report.verdict == report_pb2.VERDICT_FAIL)
    assert named(failure) == {"model.norm.weight"}


@pytest.mark.parametrize(
    ("begin", "end", "state"),
    [
        ("/sleep?level=1", "/wake_up", checker_pb2.RANK_STATE_ASLEEP),
        ("/start_weight_update", "/finish_weight_update", checker_pb2.RANK_STATE_UPDATING),
    ],
)
def test_weights_that_are_not_in_memory_are_not_read(server, client, versions, begin, end, state):
    server.must(begin)
    try:
        assert client.verify(server.name, checkpoint=versions[0], timeout=3).verdict is Verdict.INCONCLUSIVE
        assert engine_of(client, server).ranks[0].state == state
    finally:
        server.must(end)
    assert_proved(client.verify(server.name, checkpoint=versions[0]))


def test_a_paused_server_answers(server, client, versions):
    server.must("/pause")
    try:
        assert_proved(client.verify(server.name, checkpoint=versions[0]))
    finally:
        server.must("/resume")


def test_an_adapter_is_checked_on_the_host_and_in_its_slot(server, client, versions, folder):
    server.must("/v1/load_lora_adapter", lora_name="x", lora_path=str(checkpoints.lora_adapter(folder / "lora")))
    assert server.generate("x") != server.generate()
    client.snapshot(server.name)
    server.generate("x")
    assert (report := client.compare(server.name)).ok, str(report)
    assert_proved(report := client.verify(server.name, checkpoint=versions[0]))
    assert any("adapter x was held against" in note for note in report.notes)
    other = {"x": checkpoints.lora_adapter(folder / "other", seed=1)}
    assert len(named(client.verify(server.name, checkpoint=versions[0], adapters=other))) == 4
    with server.flipped(lambda model: model.model.layers[1].self_attn.o_proj.lora_b_stacked[0]):
        findings = client.compare(server.name).findings
        assert named(client.verify(server.name, checkpoint=versions[0])) == {"model.layers.1.self_attn.o_proj.lora_B"}
    assert [(one.model, one.tensor) for one in findings] == [
        ("lora:x", "model.layers.1.self_attn.o_proj.lora_b_stacked.0")
    ]


def test_the_route_passes_a_whole_reload_and_names_what_one_leaves_out(server, versions):
    baseline = server.must("/weight_checker", action="checksum")["checksums"]
    assert all(value.startswith("weighbridge:") for value in baseline.values())
    server.generate()
    for _ in range(2):
        assert server.must("/weight_checker", action="reset") == {"status": "reset"}
    server.transfer(versions[0], without="model.norm.weight")
    reply = server.must("/weight_checker", action="compare", baseline=baseline)
    assert reply == {"match": False, "mismatches": ["dp0:pp0:pcp0:tp0:model.norm.weight"]}
    server.reload()
    assert server.must("/weight_checker", action="compare", baseline=baseline) == {"match": True, "mismatches": []}


def test_the_route_sees_the_rotary_table(server):
    baseline = server.must("/weight_checker", action="checksum")["checksums"]
    with server.flipped(lambda model: model.model.layers[0].self_attn.rotary_emb.cos_sin_cache):
        (mismatch,) = server.must("/weight_checker", action="compare", baseline=baseline)["mismatches"]
    assert mismatch.endswith("rotary_emb.cos_sin_cache")
