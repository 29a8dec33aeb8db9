"""Odd but honest input: it harms no engine, hides no failure, and stays within the limits."""

import asyncio
import json
import struct
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.fleet.helpers import eventually, holds
from tests.server.helpers import FAIL, PASS, Api
from tests.server.test_store import on_store
from tests.support.toy_engine import ToyRank
from weighbridge.agent.revision import pinned
from weighbridge.client import InvalidArgument
from weighbridge.server.commands import verify
from weighbridge.server.commands.base import Call
from weighbridge.server.store import Entry, StoredManifest
from weighbridge.v1.report_pb2 import Report

slow = pytest.mark.slow


@slow
def test_a_path_that_is_not_utf8_and_a_huge_version_harm_nothing(fleet):
    (rank,) = fleet.start()
    rank.run(r"with agent.updating('v' * 34_000_000, checkpoint=b'/caf\xe9'.decode(errors='surrogateescape')): pass")
    assert fleet.client.verify(fleet.name, manifest=fleet.manifest(1)).ok
    assert 0 < len(fleet.status().weight_version) <= 256
    with pytest.raises(InvalidArgument):
        fleet.client.publish_manifest(fleet.manifest(1), "v" * 257)


@slow
def test_a_forked_child_can_close_the_agent_and_the_parent_stays_attached(fleet):
    (rank,) = fleet.start()
    rank.run("import os\nif not (child := os.fork()):\n    agent.close(); os._exit(0)")
    child = psutil.Process(rank.run("child"))
    try:
        eventually(lambda: child.status() == psutil.STATUS_ZOMBIE, seconds=30)
    finally:
        child.kill()
    assert fleet.client.verify(fleet.name, manifest=fleet.manifest(1)).ok


@slow
def test_ranks_that_restarted_in_turn_pass(fleet):
    def start(rank, version):
        options = {"world_size": 2, "group_id": "g", "weight_version": version, "seed": int(version)}
        return ToyRank(fleet.daemon.address, fleet.name, rank=rank, **options)

    with start(0, "1") as first:
        start(1, "1").kill()
        with start(1, "1") as second:
            fleet.update([first, second], "2")
            first.kill()
            with start(0, "2") as third:
                fleet.update([third, second], "3")
                fleet._writer = third
                assert fleet.client.verify(fleet.name, manifest=fleet.manifest(3)).ok


@slow
def test_a_verify_waits_for_the_news_of_an_update_that_has_just_ended(fleet):
    (rank,) = fleet.start(version="0")
    fleet.publish("1")
    with Api(fleet.daemon.address) as api:
        call = api.later.Verify(engine=fleet.name, published={"run": fleet.name})
        time.sleep(0.1)
        fleet.update([rank], "1")
        assert call.result().report.verdict == PASS


@slow
def test_a_check_says_that_it_restored_when_only_the_store_was_full(own_fleet):
    fleet, daemon = own_fleet, own_fleet.daemon
    (rank,) = fleet.start()
    fill = f"prlimit --pid {daemon.pid} --fsize=$(stat -c %s {daemon.state_dir}/weighbridge.db-wal):; exit 9"
    ran = fleet.cli("check", fleet.name, "--", "sh", "-c", fill)
    assert "could not record the restore" in ran.stderr and "as they were" in ran.stderr + ran.stdout
    assert holds(rank, 1)


@slow
def test_replicas_with_equal_surveys_each_have_a_vote(fleet):
    engines = [fleet.start(suffix) for suffix in "abcde"]
    assert fleet.client.verify_replicas(selector=fleet.selector).ok
    for (rank,) in engines[:2]:
        rank.run("flip()")
    result = fleet.client.verify_replicas(selector=fleet.selector)
    assert list(result.odd_ones_out) == [fleet.name + "a", fleet.name + "b"]


@slow
def test_json_has_the_error(fleet):
    for words in (["compare", "nobody"], ["repair", "nobody"], ["guard", "remove", "nobody"]):
        status, printed = fleet.json(*words)
        assert (status, printed["error"]["code"]) == (2, "NOT_FOUND")
    assert fleet.json("verify", "--no-such-option")[1]["error"]["message"]


@slow
def test_a_tensor_of_20001_dimensions_is_refused(fleet, allowed):
    fleet.start()
    header = json.dumps({"a": {"dtype": "U8", "shape": [1] * 20_001, "data_offsets": [0, 1]}}).encode()
    (allowed / "deep.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with pytest.raises(InvalidArgument):
        fleet.client.verify(fleet.name, checkpoint=allowed / "deep.safetensors")


def test_a_failure_stands_when_the_search_of_earlier_versions_runs_out_of_time(monkeypatch):
    async def slow_search(*_):
        await asyncio.sleep(60)

    monkeypatch.setattr(verify, "_earlier", slow_search)
    reference = SimpleNamespace(run="run", version="2", changed_since_loaded=lambda _: False)
    round_, call = SimpleNamespace(weight_version="2", statuses={}), Call("ci", 0, time.monotonic() + 0.05)
    report = asyncio.run(verify._explained(None, call, reference, round_, Report(verdict=FAIL), None))
    assert report.verdict == FAIL and "earlier version is not known" in report.notes[0]


def test_finished_runs_leave_the_store(tmp_path):
    async def work(store):
        for run in range(102):
            entry, manifest = Entry("manifest", "", "ci", ""), StoredManifest("1", "digest", b"")
            await store.add_manifest(entry, f"run-{run}", manifest, replace=False)
        return [await store.manifest_digest(f"run-{run}", "1") for run in (0, 1, 2, 101)]

    assert on_store(tmp_path, work) == [None, None, "digest", "digest"]


def test_a_hub_id_is_pinned_to_the_commit_that_was_loaded(tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--org--model", "c" * 40
    for name, text in (("refs/step-7", commit), (f"snapshots/{commit}/config.json", "{}")):
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert pinned("org/model", "step-7") == f"org/model@{commit}"
    assert pinned("org/other", "step-7") == "org/other@step-7"
    assert pinned(str(tmp_path), "step-7") == str(tmp_path)
