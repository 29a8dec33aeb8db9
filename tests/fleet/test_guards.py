"""Guards check with no client, and act within their limits."""

import os
import pty
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.fleet.helpers import WRONG, eventually, is_out
from tests.server.helpers import FAIL, INCONCLUSIVE, PASS, metrics
from tests.support.watching import Watcher
from weighbridge.client import InvalidArgument, PermissionDenied

pytestmark = pytest.mark.slow


def test_a_guard_takes_in_later_engines_and_goes_on_after_a_restart(own_fleet):
    fleet = own_fleet
    assert fleet.cli("status").returncode == 3
    status, added = fleet.json("guard", "add", "--selector", fleet.selector, "--run", fleet.name)
    assert (status, added["guard"]["on_fail"], added["guard"]["engines"]) == (0, "ON_FAIL_ALERT", [])
    ranks = fleet.start(world_size=2)
    fleet.start("-other", labels={"pool": "other"})
    fleet.publish("1")
    known = fleet.until_right()
    assert (known.coverage, known.lag_versions, known.guard_id) == (1.0, 0, added["guard"]["id"])
    assert [fleet.cli("status", *selector).returncode for selector in ([], ["-l", fleet.selector])] == [3, 0]

    fleet.restart()
    fleet.publish("2")
    fleet.update(ranks, "2")
    assert fleet.until_right().weight_version == "2"
    ranks[1].run("flip()")
    fleet.until_wrong()
    assert [(found.tensor, found.rank) for found in fleet.incident().findings] == [(WRONG, 1)]
    shown = fleet.cli("status")
    assert shown.returncode == 1 and shown.stdout.splitlines()[1].split()[:2] == [fleet.name, "FAIL"]
    assert not is_out(ranks[0])
    ranks[1].run("flip()")
    fleet.until_right()

    assert fleet.name in fleet.cli("guard", "list").stdout
    assert fleet.cli("guard", "remove", added["guard"]["id"]).returncode == 0
    eventually(lambda: ranks[0].run("agent._link.watch") is None)
    fleet.update(ranks, "3")
    assert "changed since" in eventually(lambda: (now := fleet.status()).weight_version == "3" and now).summary


def test_an_engine_that_lags_by_too_many_versions_or_seconds_fails_and_still_takes_updates(fleet):
    ranks, slow, asleep = fleet.start(), fleet.start("-slow"), fleet.start("-asleep")
    fleet.publish("1")
    fleet.client.add_guard(fleet.name, run=fleet.name, on_fail="quarantine", max_lag_versions=2)
    for suffix in ("-slow", "-asleep"):
        fleet.client.add_guard(fleet.name + suffix, run=fleet.name, max_lag_versions=9, max_lag_seconds=1)
        fleet.until_right(suffix)
    asleep[0].run("agent.sleep()")
    fleet.publish("2", "3")
    fleet.until_wrong("-slow")
    assert (fleet.until_right().lag_versions, fleet.status("-asleep").verdict) == (2, INCONCLUSIVE)
    fleet.publish("4")
    assert "3 behind" in fleet.until_wrong().summary
    eventually(lambda: is_out(ranks[0]))
    assert fleet.client.verify(fleet.name, run=fleet.name) and fleet.incident().open
    repair = fleet.client.repair(fleet.name)
    assert (repair.outcome, repair.resend_all) == ("RESEND", True)
    fleet.update(ranks + slow, "4")
    for suffix in ("", "-slow"):
        fleet.until_right(suffix)
    eventually(lambda: not is_out(ranks[0]))


def test_an_engine_that_never_got_the_runs_weights_is_not_green(fleet):
    fleet.start(version="")[0].run(f"agent._life.set_checkpoint({fleet.checkpoint(0)!r}); agent._rank.publish()")
    fleet.client.add_guard(fleet.name, run=fleet.name, max_lag_seconds=2)
    fleet.until_right()
    fleet.publish("1")
    assert fleet.status().verdict != PASS
    assert "none of its versions" in fleet.until_wrong().summary


def test_a_wrong_manifest_quarantines_no_more_than_the_guards_share(fleet):
    suffixes = ["-a", "-b", "-c"]
    ranks = [fleet.start(suffix)[0] for suffix in suffixes]
    client, name = fleet.client, fleet.name
    client.publish_manifest(fleet.manifest(9), "1", run=name)
    client.add_guard(selector=fleet.selector, run=name, on_fail="quarantine")
    client.add_guard(f"{name}-a", run="another")  # A weaker guard takes no engine from a stronger one.
    eventually(lambda: all(len(fleet.events(suffix)) > 1 for suffix in suffixes))
    assert sorted(fleet.events(suffix)[1] for suffix in suffixes) == ["not_quarantined"] * 2 + ["quarantined"]
    eventually(lambda: sum(map(is_out, ranks)) == 1)
    assert sum(metrics(fleet.daemon)["weighbridge_engine_quarantined", name + suffix] for suffix in suffixes) == 1

    client.publish_manifest(fleet.manifest(1), "1", run=name, replace=True)
    eventually(lambda: client.status(fleet.selector) and not any(map(is_out, ranks)))


def test_a_guard_does_not_act_on_another_callers_check_nor_without_consent(fleet):
    (rank,), (unwilling,) = fleet.start(), fleet.start("-unwilling", allow_quarantine=False)
    client, name = fleet.client, fleet.name
    fleet.publish("1")
    guard = client.add_guard(selector=fleet.selector, run=name, on_fail="quarantine", max_quarantined=1)
    assert f"{name}-unwilling" in guard.warnings[0]
    fleet.until_right()
    fleet.until_right("-unwilling")
    assert not client.verify(name, manifest=fleet.manifest(9))
    unwilling.run("flip()")
    eventually(lambda: "not_quarantined" in fleet.events("-unwilling"))
    with pytest.raises(PermissionDenied, match="WEIGHBRIDGE_ALLOW_QUARANTINE"):
        client.quarantine(f"{name}-unwilling")
    assert (fleet.events(), is_out(rank), is_out(unwilling)) == (["opened"], False, False)


def test_updates_that_outrun_the_verifies_are_sampled_and_the_rest_are_counted(fleet):
    (rank,), client, name = fleet.start(), fleet.client, fleet.name
    right, versions = fleet.manifest(1), range(2, 77)
    client.publish_manifest(right, 1, run=name)
    with Watcher(client, name, run=name) as watch:
        watch.until("START", "PASS")
        for version in versions:
            client.publish_manifest(right, version, run=name)
            rank.run(f"with agent.updating('{version}'): load(seed=2)")
            time.sleep(0.03)
        client.publish_manifest(right, 77, run=name)
        rank.run("with agent.updating('77'): load(seed=1)")
        watch.until("UPDATE", "PASS")
    verified = len(fleet.incident().bad_versions)
    assert watch.alarms and verified + fleet.status().unverified_updates == len(versions)


@pytest.mark.parametrize(
    "options, words",
    [
        ({}, "either an engine or a selector"),
        ({"selector": "a=b=c"}, "cannot read"),
        ({"engine": "e", "max_quarantined": 1.5}, "from 0 to 1"),
        ({"engine": "e", "max_lag_seconds": float("nan")}, "zero or more"),
        ({"engine": "e", "max_lag_versions": -1}, "zero or more"),
    ],
)
def test_a_malformed_guard_is_refused(fleet, options, words):
    with pytest.raises(InvalidArgument, match=words):
        fleet.client.add_guard(**options)


def test_status_is_live_in_a_terminal_and_exits_with_the_last_verdict(fleet):
    (rank,) = fleet.start()
    fleet.publish("1")
    fleet.client.add_guard(fleet.name, run=fleet.name)
    fleet.until_right()
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "weighbridge.cli",
        "status",
        "--address",
        fleet.daemon.address,
        "-l",
        fleet.selector,
    ]
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    )
    os.close(theirs)
    screen = bytearray()

    def shows(text):
        screen.extend(os.read(ours, 1 << 16))
        return text in re.sub(rb"\x1b\[\d[\d;]*m", b"", screen)

    try:
        eventually(lambda: shows(b"1 PASS"))
        rank.run("flip()")
        eventually(lambda: shows(b"1 FAIL"))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1
    finally:
        process.kill()
        os.close(ours)
    assert fleet.status().verdict == FAIL
