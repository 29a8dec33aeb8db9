"""Quarantine and repair, on toy engines."""

import json
import os
import signal

import pytest

from tests.fleet.helpers import WRONG, eventually, forget_repairs, holds, is_out
from tests.server.helpers import PASS
from tests.server.test_access import write_access
from tests.support.daemon import Daemon
from tests.support.repair_stages import STAGES
from weighbridge.client import Client, FailedPrecondition, PermissionDenied, Unavailable

pytestmark = pytest.mark.slow


def test_a_quarantine_outlasts_the_daemon_and_the_engine_and_can_always_be_ended(own_fleet):
    fleet, name = own_fleet, own_fleet.name
    ranks = fleet.start(world_size=2)
    for rank in ranks:
        rank.stall()
    assert fleet.cli("quarantine", name, "--reason", "a noisy fan").returncode == 0
    assert all(map(is_out, ranks))
    fleet.restart()
    assert all(map(is_out, ranks)) and fleet.status().quarantined

    for rank in ranks:
        rank.kill()
    ranks = fleet.start(world_size=2)
    eventually(lambda: all(map(is_out, ranks)))
    os.kill(ranks[1].pid, signal.SIGSTOP)
    assert fleet.client.release(name).unconfirmed_ranks == [1]
    assert not is_out(ranks[0])
    os.kill(ranks[1].pid, signal.SIGCONT)

    fleet.client.quarantine(name)
    fleet.daemon.kill()
    assert fleet.cli("release", name, "--local").returncode == 0 and not any(map(is_out, ranks))
    fleet.daemon.start()
    eventually(lambda: not fleet.status().quarantined)
    assert not any(map(is_out, ranks))
    assert [record.summary.partition(":")[0] for record in fleet.client.list_history(kind="quarantine")] == [
        *("released", "quarantined") * 2
    ]


def test_the_engines_log_says_why_it_is_in_quarantine_and_when_that_ends(fleet):
    (rank,) = fleet.start(world_size=1)
    rank.run("import io, logging; log = io.StringIO(); logging.root.addHandler(logging.StreamHandler(log))")
    assert fleet.cli("quarantine", fleet.name, "--reason", "a noisy fan").returncode == 0
    fleet.client.release(fleet.name)
    assert rank.run("log.getvalue()").splitlines() == [
        "Weighbridge has put this engine in quarantine: a noisy fan",
        "Weighbridge has released this engine from quarantine",
    ]


def test_a_release_overrules_the_guard_for_that_incident_only(fleet):
    ranks = fleet.start()
    fleet.publish("1")
    fleet.client.add_guard(fleet.name, run=fleet.name, on_fail="quarantine")
    fleet.until_right()
    ranks[0].run("flip()")
    eventually(lambda: is_out(ranks[0]))
    released = fleet.cli("release", fleet.name)
    assert released.returncode == 0 and "still open" in released.stderr
    ranks[0].run("model.layers[0].bias.zero_()")
    eventually(lambda: "failed" in fleet.events())
    assert not fleet.status().quarantined
    fleet.update(ranks, "1")
    fleet.until_right()
    ranks[0].run("flip()")
    eventually(lambda: is_out(ranks[0]))


def test_each_action_needs_its_own_right(allowed, fleet_on, tmp_path):
    rights = {
        "reader": [],
        "writer": ["write"],
        "warden": ["write", "quarantine"],
        "all": ["write", "quarantine", "reset"],
    }
    callers = {who: {"token": f"{who}-0123456789abcdef", "rights": ["read", *own]} for who, own in rights.items()}
    with Daemon(allowed, "--access", write_access(tmp_path / "access.toml", **callers)) as daemon:

        def may(act):
            admitted = []
            for who, caller in callers.items():
                with Client(daemon.address, token=caller["token"]) as client:
                    try:
                        act(client)
                        admitted.append(who)
                    except PermissionDenied:
                        pass
            return admitted

        assert may(lambda client: client.add_guard("a")) == ["writer", "warden", "all"]
        assert may(lambda client: client.add_guard("b", on_fail="quarantine")) == ["warden", "all"]
        assert may(lambda client: client.add_guard("c", on_fail="repair")) == ["all"]
        assert may(lambda client: client.add_guard("b")) == ["warden", "all"]
        assert may(lambda client: client.remove_guard("c")) == ["all"]


def test_repair_writes_only_the_wrong_tensor_on_the_wrong_rank_and_drops_the_cache(fleet):
    ranks, client, name = fleet.start(world_size=2, from_disk=True, allow_quarantine=False), fleet.client, fleet.name
    assert client.repair(name).outcome == "NOT_NEEDED"
    for rank in ranks:
        rank.run("seen = []; agent._program._on_overwrite = lambda: seen.append(agent.quarantined)")
    ranks[1].run("flip()")
    status, done = fleet.json("repair", name)
    assert (status, done["outcome"], done["tensors"], done["bytes"]) == (0, "REPAIR_OUTCOME_REPAIRED", 1, 64 * 64 * 2)
    assert [(holds(rank, 1), rank.run("seen"), is_out(rank)) for rank in ranks] == [(True, [True], False)] * 2
    assert sorted(fleet.events()) == ["closed", "opened", "quarantined", "released", "repaired", "repairing"]
    assert fleet.status().verdict == PASS


def test_kept_values_repair_an_engine_that_has_no_reference_at_all(fleet):
    (rank,), client, name = fleet.start(version=""), fleet.client, fleet.name
    client.snapshot(name, values=True)
    rank.run("flip()")
    repair = client.repair(name)
    assert (repair.outcome, repair.message.source, holds(rank, 0)) == ("REPAIRED", "snapshot default", True)

    client.add_guard(name, on_fail="repair")
    eventually(lambda: any("after the last update" in record.summary for record in client.list_history(name)))
    rank.run("flip()")
    eventually(lambda: len(client.list_incidents(name)) == 2 and "repaired" in fleet.events())
    eventually(lambda: not is_out(rank))
    assert holds(rank, 0)


def test_a_source_of_another_version_is_refused_and_the_names_to_resend_are_given(fleet):
    ranks, client, name = fleet.start(from_disk=True), fleet.client, fleet.name
    client.snapshot(name, values=True)
    fleet.publish("2")
    fleet.update(ranks, "2")
    ranks[0].run("flip()")
    for source in ({"snapshot": "default"}, {"checkpoint": fleet.checkpoint(1)}):
        with pytest.raises(FailedPrecondition, match="another version"):
            client.repair(name, run=name, **source)
    ran = fleet.cli("repair", name)
    assert (ran.returncode, ran.stdout.split()[0], ran.stdout.split()[-1]) == (1, "RESEND", WRONG)
    assert fleet.incident().resend == [WRONG] and not is_out(ranks[0])
    ranks[0].run("flip()")
    assert holds(ranks[0], 2)

    ranks[0].run("flip()")
    assert client.repair(name, checkpoint=fleet.checkpoint(2)) and holds(ranks[0], 2)


def test_without_a_reference_a_named_checkpoint_serves_only_if_most_tensors_agree(fleet):
    (rank,), client, name = fleet.start(version=""), fleet.client, fleet.name
    rank.run("flip()")
    with pytest.raises(FailedPrecondition, match="not known to be wrong"):
        client.repair(name)
    with pytest.raises(FailedPrecondition, match="another version"):
        client.repair(name, checkpoint=fleet.checkpoint(5))
    assert client.repair(name, checkpoint=fleet.checkpoint(0)) and holds(rank, 0)


def test_repair_needs_the_consent_to_resets(fleet):
    fleet.start(from_disk=True, allow_reset=False)[0].run("flip()")
    with pytest.raises(PermissionDenied, match="WEIGHBRIDGE_ALLOW_RESET"):
        fleet.client.repair(fleet.name)


def test_repairs_stop_after_three_failures_and_the_engine_stays_out(fleet):
    (rank,), client, name = fleet.start(from_disk=True), fleet.client, fleet.name
    rank.run("flip(); agent._program._on_overwrite = flip")  # A stuck bit.
    assert [client.repair(name).outcome for _ in range(3)] == ["FAILED"] * 3
    with pytest.raises(FailedPrecondition, match="3 times"):
        client.repair(name)
    assert is_out(rank)
    rank.run("agent._program._on_overwrite = None")
    assert client.repair(name, force=True) and not is_out(rank)


def test_an_update_that_lands_during_a_repair_is_not_overwritten(fleet):
    ranks, client, name = fleet.start(from_disk=True), fleet.client, fleet.name
    # The trainer's update comes just as the engine is taken out of service.
    ranks[0].run(
        "flip(); poll = agent.poll\n"
        "def update_then_poll(timeout):\n"
        "    if agent.quarantined and agent._life.weight_version == '1':\n"
        "        with agent.updating('2'): load(seed=2)\n"
        "    agent._link.inbox.wait(timeout)\n"
        "    return poll() if not agent.quarantined or agent._life.weight_version == '2' else 0\n"
        "agent.poll = update_then_poll"
    )
    try:
        assert not client.repair(name)
    except Unavailable as refusal:
        assert "update" in str(refusal)
    assert holds(ranks[0], 2)


def test_kill_9_at_each_stage_loses_no_incident_and_serves_no_half_repaired_engine(own_fleet):
    """Each stage is held by the ranks themselves: one stops at the moment when the stage has been reached."""
    fleet, client, name = own_fleet, own_fleet.client, own_fleet.name
    ranks = fleet.start(world_size=2, from_disk=True)
    client.add_guard(name, on_fail="repair")
    fleet.until_right()
    pid = json.dumps(str(fleet.folder / "pid"))
    for rank in ranks:
        # Until it writes, the daemon does not wait for the quarantine to be stored and to reach every rank.
        rank.run(
            "import os, pathlib, time; written_while_out = []; stage = None; run = agent._rank.commands.run\n"
            "flags = lambda: list(agent._rank.controls.flag.folder.glob('[0-9]*'))\n"
            "def reached(now):\n"
            "    global stage\n"
            "    if stage != now: return\n"
            "    while now in ('quarantined', 'planning') and len(flags()) < 2: time.sleep(0.01)\n"
            f"    stage = None; os.kill(int(pathlib.Path({pid}).read_text()), 9)\n"
            "def staged(command):\n"
            "    writes = command.HasField('repair') and not command.repair.dry_run\n"
            "    if command.HasField('survey'): reached('verifying' if written_while_out else 'quarantined')\n"
            "    if command.repair.dry_run: reached('planning')\n"
            "    if writes: reached('about to write'); written_while_out.append(agent.quarantined)\n"
            "    result = run(command)\n"
            "    if writes: reached('written')\n"
            "    return result\n"
            "agent._rank.commands.run = staged"
        )
    for number, stage in enumerate(STAGES, 1):
        (fleet.folder / "pid").write_text(str(fleet.daemon.pid))
        fleet.until_right()
        ranks[0].run(f"stage = {stage!r}")
        for rank in ranks:
            rank.run("written_while_out.clear(); flip()")
        eventually(lambda: fleet.daemon.process.poll() is not None)
        assert all(map(is_out, ranks)), stage
        forget_repairs(fleet.daemon)
        fleet.daemon.start()
        assert len(client.list_incidents(name)) == number, stage
        fleet.until_right()
        eventually(lambda: not any(map(is_out, ranks)))
        assert all(holds(rank, 1) and all(rank.run("written_while_out")) for rank in ranks), stage
        assert [incident.open for incident in client.list_incidents(name)] == [False] * number, stage
