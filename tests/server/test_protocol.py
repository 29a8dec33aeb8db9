"""The daemon's side of the agents' stream, and what it does with requests and answers that are malformed."""

import os

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.server.helpers import FAIL, INCONCLUSIVE, OPTIONS, PASS, PATIENCE, reasons, refused
from tests.server.scripted import GOOD, ScriptedRank
from tests.support.daemon import Daemon
from weighbridge.checker.report import Cause, Finding, Report
from weighbridge.server import limits
from weighbridge.v1 import agent_pb2, agent_pb2_grpc

pytestmark = pytest.mark.slow

DAY_NS = 86_400 * 10**9
MUCH = 1 << 20


@pytest.mark.parametrize(
    "outcome, words",
    [
        ({"report": b"\x80\x04pickle"}, "cannot be read"),
        ({"report": GOOD.replace(b'"version":1', b'"version":99')}, "upgrade"),
        ({"report": GOOD.replace(b"64", b"9" * 30)}, "cannot be read"),
        ({}, "cannot be read"),
        ({"report": Report().to_document()}, "nothing was checked"),
        ({"error": {"code": "INTERNAL", "message": "CUDA error"}}, "CUDA error"),
        ({"error": {"code": "SOMETHING_NEW"}}, "SOMETHING_NEW"),
        ({"error": {}}, "INTERNAL"),
    ],
)
def test_one_rank_without_a_usable_answer_ends_a_pass(api, name, outcome, words):
    with ScriptedRank(api, name, world_size=2) as good, ScriptedRank(api, name, rank=1, world_size=2) as odd:
        call = api.later.Compare(engine=name)
        good.answer(report=GOOD)
        odd.answer(**outcome)
        report = call.result().report
    assert report.verdict == INCONCLUSIVE
    assert reasons(report).startswith("rank 1: ")
    assert words in reasons(report)


def test_rank_that_never_connected_ends_a_pass(api, name):
    with ScriptedRank(api, name, world_size=2) as only:
        call = api.later.Compare(engine=name, timeout=4)
        only.answer(report=GOOD)
        report = call.result().report
    assert (report.verdict, reasons(report)) == (INCONCLUSIVE, "rank 1: never connected")


def test_update_that_falls_between_two_ranks_is_checked_again(api, name):
    wrong = Report(findings=[Finding("w", Cause.CHANGED)], bytes_checked=64).to_document()
    with ScriptedRank(api, name, world_size=2) as first, ScriptedRank(api, name, rank=1, world_size=2) as second:
        call = api.later.Compare(engine=name)
        first.answer(report=GOOD)
        first.status.update_count = second.status.update_count = 1
        second.answer(report=wrong)
        first.send(status=first.status)
        for rank in (first, second):
            rank.answer(report=GOOD)
        assert call.result().report.verdict == PASS


@pytest.mark.parametrize("offset", [-DAY_NS, DAY_NS])
def test_deadlines_and_leases_are_on_the_agents_clock(api, name, offset):
    with ScriptedRank(api, name, clock_offset_ns=offset) as rank:
        call = api.later.Snapshot(engine=name, timeout=100)
        command = rank.command()
        assert 50e9 < command.deadline_ns - rank.clock() < 100e9
        assert -50e9 < command.lease_ns - rank.clock() <= 2.5e9
        renewal = next(rank.stream).renew
        assert (renewal.id, renewal.lease_ns > command.lease_ns) == (command.id, True)
        call.cancel()
        assert next(message for message in rank.stream if not message.HasField("renew")).cancel.id == command.id


def test_tens_of_thousands_of_findings_fit_a_small_message_and_keep_their_count(api, name):
    findings = [
        Finding(f"layers.{layer}.experts.{expert}.{tensor}", Cause.NEVER_WRITTEN, detail="x" * 200, layer=layer)
        for layer in range(61)
        for expert in range(128)
        for tensor in ("w13_weight", "w2_weight")
    ]
    findings.append(Finding("lm_head.weight", Cause.ZEROED))
    with ScriptedRank(api, name) as rank:
        call = api.later.Compare(engine=name)
        rank.answer(report=Report(findings=findings, bytes_checked=1).to_document())
        report = call.result().report
    assert (report.verdict, report.finding_count) == (FAIL, len(findings))
    assert report.ByteSize() < MUCH
    assert sum(group.count for group in report.groups) == len(findings)
    assert len(report.groups) == 3
    assert "zeroed" in {found.cause for found in report.findings}


def test_rank_that_redials_replaces_its_own_stream(api, name):
    with ScriptedRank(api, name, process_id="p") as old, ScriptedRank(api, name, process_id="p") as new:
        with refused("ALREADY_EXISTS", "took this stream's place"):
            next(old.stream)
        call = api.later.Compare(engine=name)
        new.answer(report=GOOD)
        assert call.result().report.verdict == PASS


@pytest.mark.parametrize(
    "hello, code, words",
    [
        ({"engine": ""}, "INVALID_ARGUMENT", "is empty"),
        ({"engine": "a\x1b[2J"}, "INVALID_ARGUMENT", "cannot be printed"),
        ({"engine": "a" * MUCH}, "INVALID_ARGUMENT", "the limit is 256"),
        ({"rank": 1}, "INVALID_ARGUMENT", "has no rank 1"),
        ({"rank": -1}, "INVALID_ARGUMENT", "has no rank -1"),
        ({"world_size": 0}, "INVALID_ARGUMENT", "of 0 ranks"),
        ({"world_size": MUCH}, "RESOURCE_EXHAUSTED", "ranks in one engine"),
        ({"process_id": ""}, "INVALID_ARGUMENT", "process id"),
        ({"labels": {str(key): "" for key in range(65)}}, "RESOURCE_EXHAUSTED", "labels"),
    ],
)
def test_malformed_hello_is_refused(api, name, hello, code, words):
    with refused(code, words):
        ScriptedRank(api, **{"engine": name} | hello)
    assert api.engine(name) is None


@pytest.mark.parametrize("messages", [[], [agent_pb2.AttachRequest()]])
def test_stream_must_begin_with_hello(api, messages):
    with refused("INVALID_ARGUMENT", "Hello"):
        next(agent_pb2_grpc.AgentServiceStub(api.channel).Attach(iter(messages), timeout=PATIENCE))


@pytest.mark.parametrize(
    "method, fields, code, words",
    [
        ("Compare", {"engine": "nobody"}, "NOT_FOUND", "no engine is named nobody"),
        ("Compare", {"engine": ""}, "INVALID_ARGUMENT", "is empty"),
        ("Compare", {"skip": [""]}, "INVALID_ARGUMENT", "`skip` is empty"),
        ("Compare", {"expect_changed": ["w"] * 1025}, "RESOURCE_EXHAUSTED", "the limit is 1,024"),
        ("Compare", {"snapshot": "a\nb"}, "INVALID_ARGUMENT", "cannot be printed"),
        ("Snapshot", {"keep_values": 9}, "INVALID_ARGUMENT", "keep_values"),
        ("ResetTensors", {"request_id": "r" * 257}, "INVALID_ARGUMENT", "request_id"),
        ("Verify", {}, "INVALID_ARGUMENT", "what to verify against"),
        ("Verify", {"manifest": b"\x80\x04K\x01."}, "INVALID_ARGUMENT", "manifest"),
        ("Verify", {"manifest": bytes(limits.MAX_MESSAGE_BYTES)}, "RESOURCE_EXHAUSTED", "larger than max"),
        ("Verify", {"published": {}}, "FAILED_PRECONDITION", "reports no weight version"),
        ("Verify", {"published": {"weight_version": "7", "run": "none"}}, "NOT_FOUND", "no manifest for version 7"),
        ("Verify", {"checkpoint": "org/model"}, "PERMISSION_DENIED", "--no-hub"),
        ("Verify", {"checkpoint": "/a\0b"}, "INVALID_ARGUMENT", "cannot be printed"),
        ("Watch", {"budget_ms": float("nan")}, "INVALID_ARGUMENT", "budget_ms"),
        ("ListHistory", {"kind": "compares"}, "INVALID_ARGUMENT", "the kinds are"),
        ("ListHistory", {"limit": -1}, "INVALID_ARGUMENT", "negative"),
        ("ListHistory", {"id": 1 << 62}, "NOT_FOUND", "no such record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_request_is_refused_with_its_cause(api, name, method, fields, code, words):
    with ScriptedRank(api, name), refused(code, words):
        reply = getattr(api, method)(**{"engine": name} | fields)
        next(reply)


@pytest.mark.parametrize(
    "fields, code, words",
    [
        ({"selector": "a=b"}, "INVALID_ARGUMENT", "no command"),
        ({"compare": {}}, "INVALID_ARGUMENT", "either"),
        ({"selector": "a=b", "compare": {"engine": "a"}}, "INVALID_ARGUMENT", "either"),
        ({"selector": "nothing=matches", "compare": {}}, "NOT_FOUND", "nothing=matches"),
        ({"selector": " ", "reset_tensors": {}}, "INVALID_ARGUMENT", "selector"),
    ],
)
def test_run_needs_one_command_and_one_way_to_find_engines(api, fields, code, words):
    with refused(code, words):
        list(api.Run(**fields))


def test_watches_snapshots_and_replicas_are_limited(api, name):
    held = [{"name": str(number)} for number in range(limits.MAX_SNAPSHOTS_PER_ENGINE)]
    with ScriptedRank(api, name, status={"state": "RANK_STATE_READY", "snapshots": held}):
        with refused("RESOURCE_EXHAUSTED", "too many snapshots"):
            api.Snapshot(engine=name)
        with refused("RESOURCE_EXHAUSTED", "too many replicas"):
            api.VerifyReplicas(engines=[name] * (limits.MAX_REPLICAS + 1))
        watches = [api.Watch(engine=name) for _ in range(limits.MAX_WATCHES_PER_ENGINE)]
        for watch in watches:
            watch.initial_metadata()
        with refused("RESOURCE_EXHAUSTED", "too many watches"):
            next(api.Watch(engine=name))


def test_ranks_scrub_within_the_smallest_budget_while_anyone_watches(api, name):
    with ScriptedRank(api, name, process_id="p") as rank:
        loose = api.Watch(engine=name, budget_ms=5)
        assert next(rank.stream).watch == agent_pb2.WatchSettings(enabled=True, budget_ms=5)
        tight = api.Watch(engine=name, budget_ms=1)
        assert next(rank.stream).watch.budget_ms == 1
    with ScriptedRank(api, name, process_id="p") as redialled:
        assert next(redialled.stream).watch == agent_pb2.WatchSettings(enabled=True, budget_ms=1)
        tight.cancel()
        assert next(redialled.stream).watch.budget_ms == 5
        loose.cancel()
        assert next(redialled.stream) == agent_pb2.AttachResponse(watch={"enabled": False})


def test_bytes_that_are_no_request_are_refused(api):
    with refused("INVALID_ARGUMENT", "cannot be read"):
        api.channel.unary_unary("/weighbridge.v1.WeightCheckerService/Compare")(b"\xff\xff", timeout=PATIENCE)
    with refused("UNIMPLEMENTED"):
        api.channel.unary_unary("/weighbridge.v1.WeightCheckerService/Nothing")(b"", timeout=PATIENCE)


def test_refusing_a_caller_that_has_gone_is_no_error_of_the_daemons(tmp_path):
    # On one core, the daemon's refusal often overtakes gRPC's word that the call has ended.
    one_core = ("taskset", "--cpu-list", min(os.sched_getaffinity(0)))
    too_large = bytes(limits.MAX_MESSAGE_BYTES + 1)
    with Daemon(tmp_path, prefix=one_core) as daemon, grpc.insecure_channel(daemon.address, OPTIONS) as channel:
        compare = channel.unary_unary("/weighbridge.v1.WeightCheckerService/Compare")
        for number in range(600):
            with pytest.raises(grpc.RpcError):
                compare(b"\xff\xff", timeout=number % 30 * 1e-4)
        for _ in range(20):
            with refused("RESOURCE_EXHAUSTED"):
                compare(too_large, timeout=PATIENCE)
    assert [line for line in daemon.log().splitlines() if '"level": "error"' in line] == []


def test_compressed_request_cannot_pass_the_size_limit(api):
    body = agent_pb2.SurveyCommand(plan=bytes(limits.MAX_MESSAGE_BYTES + 1)).SerializeToString()
    call = api.channel.unary_unary("/weighbridge.v1.WeightCheckerService/ListEngines")
    with refused("RESOURCE_EXHAUSTED"):
        call(body, timeout=PATIENCE, compression=grpc.Compression.Gzip)


def test_health_and_reflection_cover_every_service(api):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    (reply,) = reflection_pb2_grpc.ServerReflectionStub(api.channel).ServerReflectionInfo(iter([request]))
    ours = {service.name for service in reply.list_services_response.service if "weighbridge" in service.name}
    assert ours == {f"weighbridge.v1.{name}Service" for name in ("WeightChecker", "Agent", "Fleet", "TensorCast")}
    for service in ("", *ours):
        health = health_pb2_grpc.HealthStub(api.channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert health.status == health_pb2.HealthCheckResponse.SERVING
