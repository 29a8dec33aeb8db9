import asyncio
import inspect
import math
import pickle
import threading

import pytest

import weighbridge.client as api
from tests.client.scripted import HANG, SERVICES, WAIT_SECONDS, Refuse, compared, report
from weighbridge.client import AsyncClient, Client
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1 import fleet_pb2 as fleet
from weighbridge.v1 import tensorcast_pb2 as estimator

WORKLOAD = {"isl": 128, "osl": 16}
CALLS = {
    "ListEngines": (lambda c: c.list_engines("pool=a"), pb.ListEnginesRequest(selector="pool=a")),
    "DescribeEngine": (lambda c: c.describe_engine("e"), pb.DescribeEngineRequest(engine="e")),
    "Snapshot": (
        lambda c: c.snapshot("e", "s", values="disk", skip="kv_cache"),
        pb.SnapshotRequest(engine="e", snapshot="s", keep_values=pb.KEEP_VALUES_DISK, skip=["kv_cache"]),
    ),
    "DropSnapshot": (lambda c: c.drop_snapshot("e", "s"), pb.DropSnapshotRequest(engine="e", snapshot="s")),
    "ResetTensors": (
        lambda c: c.reset_tensors("e", "s", no_undo=True, request_id="r"),
        pb.ResetTensorsRequest(engine="e", snapshot="s", no_undo=True, request_id="r"),
    ),
    "Restore": (lambda c: c.restore("e", "s"), pb.RestoreRequest(engine="e", snapshot="s")),
    "Compare": (
        lambda c: c.compare("e", "s", allow_quant_error=True, skip=["a", "b"], expect_changed="head"),
        pb.CompareRequest(engine="e", snapshot="s", allow_quant_error=True, skip=["a", "b"], expect_changed=["head"]),
    ),
    "Verify": (
        lambda c: c.verify("e", weight_version=0, run="r", allow_unmapped=True),
        pb.VerifyRequest(engine="e", published=pb.ManifestKey(run="r", weight_version="0"), allow_unmapped=True),
    ),
    "VerifyReplicas": (
        lambda c: c.verify_replicas("one", selector="a=b", skip="x"),
        pb.VerifyReplicasRequest(engines=["one"], selector="a=b", skip=["x"]),
    ),
    "Run": (
        lambda c: list(c.run(pb.RestoreRequest(snapshot="s"), selector="a=b")),
        pb.RunRequest(selector="a=b", restore=pb.RestoreRequest(snapshot="s")),
    ),
    "Watch": (lambda c: list(c.watch("e", run="r", budget_ms=2)), pb.WatchRequest(engine="e", run="r", budget_ms=2)),
    "PublishManifest": (
        lambda c: c.publish_manifest(b"m", 7, run="r", replace=True),
        pb.PublishManifestRequest(key=pb.ManifestKey(run="r", weight_version="7"), manifest=b"m", replace=True),
    ),
    "ListHistory": (
        lambda c: c.list_history("e", kind="reset", limit=3, before_id=9),
        pb.ListHistoryRequest(engine="e", kind="reset", limit=3, before_id=9),
    ),
    "AddGuard": (
        lambda c: c.add_guard(selector="a=b", run="r", on_fail="repair", max_lag_versions=0),
        fleet.AddGuardRequest(
            guard={"selector": "a=b", "run": "r", "on_fail": "ON_FAIL_REPAIR", "max_lag_versions": 0}
        ),
    ),
    "ListGuards": (lambda c: c.list_guards(), fleet.ListGuardsRequest()),
    "RemoveGuard": (lambda c: c.remove_guard("e"), fleet.RemoveGuardRequest(engine="e")),
    "GetStatus": (lambda c: c.status("a=b"), fleet.GetStatusRequest(selector="a=b")),
    "ListIncidents": (lambda c: c.list_incidents("e", open=True), fleet.ListIncidentsRequest(engine="e", open=True)),
    "DismissIncident": (lambda c: c.dismiss_incident(3, "why"), fleet.DismissIncidentRequest(id=3, reason="why")),
    "Quarantine": (lambda c: c.quarantine("e", "why"), fleet.QuarantineRequest(engine="e", reason="why")),
    "Release": (lambda c: c.release("e"), fleet.ReleaseRequest(engine="e")),
    "Repair": (lambda c: c.repair("e", snapshot="s"), fleet.RepairRequest(engine="e", snapshot="s")),
    "Estimate": (
        lambda c: c.estimate(model="m", device="d", workload=WORKLOAD),
        estimator.EstimateRequest(model="m", device="d", workload=estimator.Workload(isl=128, osl=16)),
    ),
    "EstimateCases": (
        lambda c: list(c.estimate_cases([{"model": "a"}, estimator.EstimateRequest(model="b")])),
        estimator.EstimateCasesRequest(cases=[estimator.EstimateRequest(model=name) for name in "ab"]),
    ),
    "EstimateDiffusion": (lambda c: c.estimate_diffusion(steps=4), estimator.EstimateDiffusionRequest(steps=4)),
    "ListDevices": (lambda c: c.list_devices("h200"), estimator.ListDevicesRequest(names=["h200"])),
    "Plan": (lambda c: list(c.plan(estimator.PlanRequest(gpus=8))), estimator.PlanRequest(gpus=8)),
    "Rollout": (lambda c: list(c.rollout(prompts=64)), estimator.RolloutRequest(prompts=64)),
    "Calibrate": (
        lambda c: list(c.calibrate(measurements=[{"ttft_ms": 3}])),
        estimator.CalibrateRequest(measurements=[estimator.Measurement(ttft_ms=3)]),
    ),
}


def test_every_rpc_has_a_method_that_sends_its_arguments(scripted, connect):
    client = connect(scripted.address)
    for method in (method.name for service in SERVICES for method in service.methods):
        call, expected = CALLS[method]
        call(client)
        assert scripted.requests(method) == [expected]


def test_methods_show_their_parameters_and_only_the_async_ones_are_awaited():
    with Client() as client:
        assert list(inspect.signature(client.restore).parameters) == ["engine", "name", "timeout"]
        assert not inspect.iscoroutinefunction(client.restore)
    assert inspect.iscoroutinefunction(AsyncClient().restore)


def test_every_public_name_exists():
    assert all(getattr(api, name) for name in api.__all__)


def test_each_status_becomes_its_own_error_with_the_daemons_message(scripted, connect):
    client = connect(scripted.address, retries=0)
    codes = ["INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "PERMISSION_DENIED", "ABORTED"]
    for code in [*codes, "UNAUTHENTICATED", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "DEADLINE_EXCEEDED"]:
        name = code.title().replace("_", "")
        scripted.script("Compare", Refuse(code, "rank 1 is gone"))
        with pytest.raises(api.WeighbridgeError) as raised:
            client.compare("e")
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.code, str(copy)) == (getattr(api, name), code, "rank 1 is gone")


@pytest.mark.parametrize(
    ("verdict", "error"),
    [
        ("FAIL", api.WeightsWrong),
        ("INCONCLUSIVE", api.Inconclusive),
        ("UNSPECIFIED", api.Inconclusive),
        (9, api.Inconclusive),
    ],
)
def test_only_an_explicit_pass_is_true(scripted, verdict, error):
    scripted.script("Compare", pb.CompareResponse(report=report(verdict)), pb.CompareResponse(report=report("PASS")))
    with Client(scripted.address) as client:
        bad, good = client.compare("e"), client.compare("e")
    assert not bad and not bad.ok and not bad.verdict
    with pytest.raises(error) as raised:
        bad.require_pass()
    assert raised.value.report is bad
    assert good and good.verdict == "PASS" and good.require_pass() is good


def test_replicas_pass_only_if_there_are_some_and_each_passed():
    def replicas(*verdicts):
        return api.ReplicasReport(pb.VerifyReplicasResponse(verdict="VERDICT_PASS", reports=map(report, verdicts)))

    assert replicas("PASS", "PASS").ok
    assert replicas().verdict == replicas("PASS", "INCONCLUSIVE").verdict == "INCONCLUSIVE"
    assert replicas("INCONCLUSIVE", "FAIL").verdict == "FAIL"


def test_a_retried_reset_keeps_its_request_id_and_the_next_reset_has_another(scripted, connect):
    scripted.script("ResetTensors", Refuse("UNAVAILABLE"), Refuse("UNAVAILABLE"), pb.ResetTensorsResponse(tensors=4))
    client = connect(scripted.address)
    assert client.reset_tensors("e").tensors == 4
    client.reset_tensors("e")
    first, second, third, fourth = (request.request_id for request in scripted.requests("ResetTensors"))
    assert first == second == third != fourth and first and fourth


@pytest.mark.parametrize("request_", [pb.ResetTensorsRequest(engine="e"), pb.DropSnapshotRequest(engine="e")])
def test_what_is_unsafe_to_repeat_is_sent_once(scripted, connect, request_):
    scripted.script(type(request_).__name__.removesuffix("Request"), Refuse("UNAVAILABLE"))
    with pytest.raises(api.Unavailable):
        connect(scripted.address).call(request_)
    assert len(scripted.seen) == 1


@pytest.mark.parametrize(("code", "tries"), [("UNAVAILABLE", 3), ("ABORTED", 1), ("INTERNAL", 1)])
def test_only_unavailable_is_retried_and_only_so_often(scripted, connect, code, tries):
    scripted.script("Compare", Refuse(code))
    with pytest.raises(api.WeighbridgeError):
        connect(scripted.address, retries=2).compare("e")
    assert len(scripted.seen) == tries


def test_a_stream_is_retried_until_its_first_event_and_never_after(scripted, connect):
    scripted.script("Run", [Refuse("UNAVAILABLE")], [compared(), Refuse("UNAVAILABLE")])
    events = connect(scripted.address).run(pb.ResetTensorsRequest(engine="e"))
    assert next(events) == compared()
    with pytest.raises(api.Unavailable):
        next(events)
    first, second = (request.reset_tensors.request_id for request in scripted.requests("Run"))
    assert first == second != ""


def test_every_call_but_a_watch_has_a_deadline(scripted, connect):
    client, hasty = connect(scripted.address), connect(scripted.address, timeout=70)
    client.compare("e")
    client.verify("e", checkpoint="org/model")
    client.snapshot("e", values=True)
    hasty.compare("e")
    hasty.compare("e", timeout=500)
    hasty.compare("e", timeout=math.inf)
    list(hasty.watch("e"))
    *limited, unlimited, watch = (seen.seconds_left for seen in scripted.seen)
    assert limited == pytest.approx([120, 1800, 1800, 70, 500], abs=20)
    assert min(unlimited, watch) > 1e9


def test_a_silent_daemon_is_an_error_that_names_it(scripted, connect):
    scripted.script("Compare", HANG)
    with pytest.raises(api.DeadlineExceeded, match=f"{scripted.address} did not answer within 0.05 s"):
        connect(scripted.address).compare("e", timeout=0.05)


def test_a_stream_cancelled_from_another_thread_ends_quietly_and_the_daemon_learns_it(scripted):
    scripted.script("Watch", [pb.WatchResponse(), HANG])
    with Client(scripted.address) as client, client.watch("e") as stream:
        next(stream)
        threading.Thread(target=lambda: scripted.hanging.wait(WAIT_SECONDS) and stream.cancel()).start()
        assert list(stream) == []
        assert scripted.cancelled.wait(WAIT_SECONDS)


@pytest.mark.parametrize("cancel_task", [False, True])
def test_cancelling_an_async_stream_or_its_task_ends_the_rpc(scripted, cancel_task):
    scripted.script("Watch", [HANG])

    async def scenario():
        async with AsyncClient(scripted.address) as client:
            stream = client.watch("e")
            task = asyncio.ensure_future(anext(stream, "ended"))
            await asyncio.to_thread(scripted.hanging.wait, WAIT_SECONDS)
            (task if cancel_task else stream).cancel()
            await asyncio.wait([task])
            assert await asyncio.to_thread(scripted.cancelled.wait, WAIT_SECONDS)
            return task.cancelled() or task.result()

    assert asyncio.run(scenario()) == (cancel_task or "ended")


def test_a_manifest_may_be_bytes_a_file_or_an_object(scripted, tmp_path):
    class Manifest:
        def to_document(self):
            return b"document"

    (tmp_path / "m").write_bytes(b"document")
    with Client(scripted.address) as client:
        for manifest in (b"document", tmp_path / "m", str(tmp_path / "m"), Manifest()):
            client.verify("e", manifest=manifest)
        client.verify("e")
    *given, none = scripted.requests("Verify")
    assert [request.manifest for request in given] == [b"document"] * 4
    assert none.WhichOneof("reference") == "published"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.snapshot("e", values="tape"), "values must be"),
        (lambda c: c.verify("e", checkpoint="a", manifest=b""), "only one of"),
        (lambda c: c.verify("e", manifest="no-such.manifest"), "no-such.manifest: No such file"),
        (lambda c: c.compare("e", timeout=0), "positive"),
        (lambda c: c.compare("e", timeout=math.nan), "positive"),
        (lambda c: c.get_record(0), "no record 0"),
        (lambda c: c.estimate(modle="m"), "modle"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(scripted, call, cause):
    with Client(scripted.address) as client, pytest.raises(api.InvalidArgument, match=cause):
        call(client)
    assert not scripted.seen


def test_a_closed_client_says_so(scripted, connect):
    client = connect(scripted.address)
    client.close()
    with pytest.raises(api.FailedPrecondition, match="closed"):
        client.list_engines()
