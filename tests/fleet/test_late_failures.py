"""A failure may be judged after the weights have been rewritten, and after the new ones have passed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.helpers import WRONG, eventually, holds, is_out
from tests.server.helpers import FAIL, PASS
from tests.support.daemon import Daemon
from tests.support.late_verdicts import LateVerdicts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    return LateVerdicts(tmp_path_factory.mktemp("late"))


@pytest.fixture(scope="module")
def daemon(allowed, late):
    with Daemon(allowed, "--no-hub", prefix=late.prefix) as running:
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture
def fleet(daemon, fleet_on):
    return fleet_on(daemon)


@pytest.fixture
def verify_aside(fleet):
    with ThreadPoolExecutor(1) as pool:
        yield lambda: pool.submit(fleet.client.verify, fleet.name, run=fleet.name)


def test_a_guards_failure_from_before_a_repair_does_not_quarantine_the_repaired_engine(fleet, late):
    (rank,), client, name = fleet.start(from_disk=True), fleet.client, fleet.name
    rank.run("flip()")
    with late.held(lambda: client.add_guard(name, on_fail="quarantine")):
        assert client.repair(name).message.tensors == 1
    assert [incident.open for incident in client.list_incidents(name)] == [False]
    assert "failed" not in fleet.events() and holds(rank, 1) and not is_out(rank)


def test_so_it_is_with_a_scrubs(fleet, late):
    (rank,), client, name = fleet.start(from_disk=True), fleet.client, fleet.name
    client.add_guard(name, on_fail="quarantine")
    fleet.until_right()
    with late.held(lambda: rank.run("flip()")):
        assert client.repair(name).message.tensors == 1
    assert [incident.open for incident in client.list_incidents(name)] == [False] and not is_out(rank)


def test_a_late_failure_adds_its_findings_to_the_incident_that_was_open_then(fleet, late, verify_aside):
    (rank,), client, name = fleet.start(), fleet.client, fleet.name
    fleet.publish("1", "2")
    rank.run("flip()")
    assert not client.verify(name, run=name)
    rank.run("model.layers[0].bias.zero_()")
    with late.held(verify_aside) as asked:
        fleet.update([rank], "2")
        assert client.verify(name, run=name)
    report, incident = asked.result(), fleet.incident()
    assert not report and f"see incident {incident.id}" in report.notes[-1]
    assert {found.tensor for found in incident.findings} == {WRONG, "layers.0.bias"}
    assert (len(client.list_incidents(name)), fleet.events(), fleet.status().verdict) == (1, ["opened", "closed"], PASS)


def test_with_none_open_it_gets_a_closed_incident_with_the_requests_that_were_served_wrongly(fleet, late, verify_aside):
    (rank,), client, name = fleet.start(), fleet.client, fleet.name
    fleet.publish("1", "2")
    rank.run("agent.served('before')")
    assert client.verify(name, run=name)
    rank.run("flip(); agent.served('wrongly')")
    with late.held(verify_aside) as asked:
        fleet.update([rank], "2")
        assert client.verify(name, run=name)
    record_id, incident = asked.result().message.record_id, fleet.incident()
    assert (fleet.events(), fleet.status().verdict) == (["opened", "closed"], PASS)
    assert (incident.request_ids, incident.last_good_version, incident.bad_versions) == (["wrongly"], "1", ["1"])
    eventually(lambda: fleet.incident().record_id == record_id)


@pytest.mark.parametrize("between", ["a pass that skips it", "a pass of the same weights", "an update alone"])
def test_nothing_less_excuses_a_late_failure(fleet, late, verify_aside, between):
    (rank,), client, name = fleet.start(), fleet.client, fleet.name
    fleet.publish("1", "2")
    assert client.verify(name, run=name)
    rank.run("flip()")
    with late.held(verify_aside):
        if between == "a pass of the same weights":
            rank.run("flip()")
        else:
            fleet.update([rank], "2")
        if between != "an update alone":
            assert client.verify(name, run=name, skip=[WRONG] if between == "a pass that skips it" else [])
    assert fleet.incident().open and fleet.status().verdict == FAIL
