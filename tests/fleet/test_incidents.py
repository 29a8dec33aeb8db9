"""A failure opens an incident, and only a check that covers the fault closes it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.fleet.helpers import WRONG, eventually
from tests.server.helpers import FAIL, INCONCLUSIVE, PASS, metrics, serve
from tests.support.daemon import Daemon
from weighbridge.client import InvalidArgument, NotFound

pytestmark = pytest.mark.slow


def test_no_weaker_check_closes_an_incident_and_the_same_check_does(fleet):
    (rank,), (twin,) = fleet.start(), fleet.start("-twin")
    client, name = fleet.client, fleet.name
    fleet.publish("1")
    assert fleet.status().summary == "never verified"
    assert client.verify(name, run=name) and fleet.status().verdict == PASS
    for each in (rank, twin):
        each.run("flip()")
    assert not client.verify(name, run=name)
    rank.run("from weighbridge.trainer import manifest_of")
    as_it_is = rank.run("manifest_of(model).to_document()")
    client.snapshot(name)
    weaker = {
        "skip": lambda: client.verify(name, run=name, skip=["weight"]),
        "skip by pattern": lambda: client.verify(name, run=name, skip=["layers.[1].w*"]),
        "a snapshot of the fault": lambda: client.compare(name),
        "a manifest of the fault": lambda: client.verify(name, manifest=as_it_is),
        "a replica with the same fault": lambda: client.verify_replicas([name, f"{name}-twin"]),
    }
    for what, check in weaker.items():
        assert check(), what
        assert fleet.status().verdict == FAIL, what
    assert metrics(fleet.daemon)["weighbridge_engine_failing", name] == 1
    assert client.list_engines(fleet.selector)[0].verdict == FAIL

    rank.run("flip()")
    assert client.verify(name, run=name, skip=["bias"])  # It covers the fault, and not the engine.
    assert fleet.events() == ["opened", "closed"]
    assert metrics(fleet.daemon)["weighbridge_engine_failing", name] == 0


def test_a_failed_compare_is_covered_by_no_other_snapshot_and_no_expectation(fleet):
    (rank,), client, name = fleet.start(), fleet.client, fleet.name
    client.snapshot(name)
    rank.run("flip()")
    assert not client.compare(name)
    client.snapshot(name, "later")
    assert client.compare(name, "later") and client.compare(name, expect_changed=[WRONG])
    assert client.compare(name, skip=["layers.1"])
    assert fleet.incident().open
    rank.run("flip()")
    assert client.compare(name)
    assert not fleet.incident().open
    assert fleet.status().verdict == INCONCLUSIVE  # Unchanged is not yet right.


def test_a_lagging_engine_fails_against_the_latest_until_it_has_caught_up(fleet):
    ranks, client, name = fleet.start(), fleet.client, fleet.name
    fleet.publish("1", "2", "3")
    own = client.verify(name, run=name)
    assert own and "has published 3 since" in own.notes[-1]
    assert (fleet.status().verdict, fleet.status().lag_versions) == (INCONCLUSIVE, 2)
    assert {found.other for found in client.verify(name, run=name, weight_version="latest").findings} == {"1"}
    assert client.verify(name, run=name) and client.verify(name, checkpoint=fleet.checkpoint(1))
    fleet.update(ranks, "2")
    assert client.verify(name, run=name) and client.verify(name, checkpoint=fleet.checkpoint(2))
    listed = fleet.cli("engines", "-l", fleet.selector).stdout
    assert "FAIL (incident" in listed and "ready" not in listed
    fleet.update(ranks, "3")
    assert client.verify(name, run=name)
    assert fleet.status().verdict == PASS

    client.publish_manifest(fleet.manifest(3), "latest", run=name)
    fleet.publish("4")
    assert client.verify(name, run=name, weight_version="latest")


def test_an_incident_has_its_moments_versions_findings_and_the_requests_in_between(fleet):
    ranks, client, name = fleet.start(world_size=2), fleet.client, fleet.name
    fleet.publish("1", "2")

    def serve_on_both(*ids):
        for rank in ranks:
            rank.run(f"agent.served(*{ids})")

    serve_on_both("before")
    ranks[0].run("long = agent.busy('long'); long.__enter__()")
    good = client.verify(name, run=name)
    fleet.update(ranks[:1], "2")
    fleet.update(ranks[1:], "2", seed=1)
    serve_on_both("a", "b")
    bad = client.verify(name, run=name)
    serve_on_both("b", "c")
    fleet.update(ranks, "2")
    assert client.verify(name, run=name)
    serve_on_both("after")

    incident = fleet.incident()
    assert (sorted(incident.request_ids), incident.request_count) == (["a", "b", "c", "long"], 4)
    assert (incident.last_good_version, incident.bad_versions, incident.requests_missing) == ("1", ["2"], "")
    assert incident.last_good.ToNanoseconds() < good.message.time.ToNanoseconds()
    assert (incident.first_bad, incident.record_id) == (bad.message.time, bad.message.record_id)
    assert {(found.cause, found.rank) for found in incident.findings} == {("stale", 1)}
    assert sorted(fleet.cli("incidents", "--id", incident.id, "--requests").stdout.split()) == ["a", "b", "c", "long"]
    assert "layers.1.weight: stale" in fleet.cli("incidents", "--id", incident.id).stdout


def test_requests_past_the_limit_are_counted(fleet):
    (rank,) = fleet.start()
    fleet.publish("1")
    rank.run("flip()\nfor batch in range(130): agent.served(*(f'{batch}-{at}' for at in range(1000)))")
    assert not fleet.client.verify(fleet.name, run=fleet.name)
    incident = fleet.incident()
    assert (len(incident.request_ids), incident.request_count) == (10_000, 130_000)


def test_a_check_against_the_wrong_reference_is_dismissed_by_a_person(fleet):
    fleet.start()
    client, name = fleet.client, fleet.name
    assert not client.verify(name, checkpoint=fleet.checkpoint(2))
    assert client.verify(name, checkpoint=fleet.checkpoint(1))
    incident = fleet.incident()
    assert incident.open
    with pytest.raises(InvalidArgument, match="reason"):
        client.dismiss_incident(incident.id, " ")
    assert fleet.json("incidents", "--id", incident.id, "--dismiss", "a typo")[1]["incident"]["open"] is False
    with pytest.raises(NotFound):
        client.dismiss_incident(incident.id, "again")


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.tries.append((self.path, self.server.status, body))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


def test_the_webhook_gets_each_change_in_order_across_its_own_outage_and_the_daemons(allowed, fleet_on):
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.tries, receiver.status = [], 302
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{receiver.server_port}/secret-path"
        with Daemon(allowed, "--webhook", url, env={"no_proxy": "127.0.0.1"}) as daemon:
            fleet = fleet_on(daemon)
            (rank,), client, name = fleet.start("<!here>"), fleet.client, f"{fleet.name}<!here>"
            client.snapshot(name)
            rank.run("flip()")
            assert not client.compare(name)
            client.quarantine(name)
            eventually(lambda: receiver.tries)
            daemon.kill()
            receiver.status = 200
            daemon.start()
            rank.run("flip()")
            assert client.compare(name)
            eventually(lambda: receiver.tries[-1][2]["event"]["kind"] == "closed")
        receiver.shutdown()
    taken = [body for _, status, body in receiver.tries if status == 200]
    assert [(body["event"]["kind"], body["incident"]["open"]) for body in taken] == [
        ("opened", True),
        ("quarantined", True),
        ("closed", False),
    ]
    assert taken[0]["incident"]["findings"][0]["tensor"] == WRONG and "<" not in taken[0]["text"]
    assert {path for path, _, _ in receiver.tries} == {"/secret-path"} and "secret-path" not in daemon.log()


def test_a_webhook_that_is_no_http_url_is_refused_at_the_start(tmp_path):
    assert "--webhook needs a URL" in serve("--state-dir", tmp_path, "--listen", "127.0.0.1:0", "--webhook", "hooks")
