"""Metrics, logs, memory, and the examples and figures that operators are given."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from tests.server.checkpoints import manifest_of
from tests.server.helpers import PATIENCE, Api, eventually, metrics
from tests.server.scripted import ScriptedRank
from tests.server.soak import resident_bytes, run_checks
from tests.support.daemon import SERVE, Daemon
from weighbridge.server import limits

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/operations.md").read_text()
AGE = "weighbridge_last_good_check_age_seconds"


@pytest.mark.slow
def test_metrics_and_the_log_follow_verdicts_bytes_and_poison(daemon, api, name, pair):
    api.keep(name)
    before = metrics(daemon)
    assert before["weighbridge_checks_total", name, "compare", "fail"] == 0
    passed = api.compare(name)
    api.ResetTensors(engine=name)
    failed = api.compare(name)

    now = metrics(daemon)
    assert [now["weighbridge_checks_total", name, "compare", verdict] for verdict in ("pass", "fail")] == [1, 1]
    assert now["weighbridge_checked_bytes_total", name] == passed.bytes_checked + failed.bytes_checked
    assert (now["weighbridge_engine_poisoned", name], now["weighbridge_engine_failing", name]) == (1, 1)
    since_pass = time.time() - passed.time.ToNanoseconds() / 1e9
    assert (failed.time.ToNanoseconds() - passed.time.ToNanoseconds()) / 1e9 < now[AGE, name] < since_pass
    api.Restore(engine=name)
    api.compare(name)
    now = metrics(daemon)
    assert (now["weighbridge_engine_poisoned", name], now["weighbridge_engine_failing", name]) == (0, 0)

    def verdicts_logged():
        events = map(json.loads, daemon.log().rpartition("\n")[0].splitlines())
        return [event["verdict"] for event in events if (event["event"], event.get("engine")) == ("check", name)]

    eventually(lambda: verdicts_logged() == ["PASS", "FAIL", "PASS"])


@pytest.mark.slow
def test_alert_rules_and_the_manual_name_the_metrics_that_are_served(daemon, api, name):
    awkward = name + ' "\\{}'
    with ScriptedRank(api, awkward):
        samples = metrics(daemon)
    assert samples["weighbridge_engine_ranks_connected", awkward] == 1
    api.ListEngines()
    served = {key[0] for key in metrics(daemon) if key[0].startswith("weighbridge_")}
    served |= {"weighbridge_engine_coverage_ratio", "weighbridge_engine_lag_versions"}  # No sample until a verify.
    rules = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]
    assert set(re.findall(r"weighbridge_\w+", " ".join(rule["expr"] for rule in rules))) < served
    assert set(re.findall(r"weighbridge_\w+", (ROOT / "deploy/dashboard.json").read_text())) < served
    assert set(re.findall(r"weighbridge_\w+", MANUAL)) == served


@pytest.mark.slow
def test_manual_and_examples_use_the_options_that_serve_has():
    usage = subprocess.run([*SERVE, "--help"], capture_output=True, text=True, check=True).stdout
    options = set(
        re.findall(r"--[a-z][a-z-]+", " ".join(re.findall(r"^  (--\S+(?: / \S+)?)", usage, re.MULTILINE)))
    ) - {"--help", "--hub"}
    assert set(re.findall(r"--[a-z][a-z-]+", MANUAL)) == options
    _, workload = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    assert {argument.partition("=")[0] for argument in container["args"]} < options


@pytest.mark.parametrize(
    "row, limit",
    {
        "Bytes in a message": limits.MAX_MESSAGE_BYTES >> 20,
        "Tensors in a manifest": limits.MAX_MANIFEST_TENSORS,
        "Calls at once": limits.MAX_CONCURRENT_CALLS,
        "Commands queued for an engine": limits.MAX_QUEUE_DEPTH,
        "Ranks in all": limits.MAX_STREAMS,
    }.items(),
)
def test_manual_states_the_limits(row, limit):
    assert f"| {row} | {limit:,} " in MANUAL


@pytest.mark.slow
def test_log_that_nobody_reads_holds_up_no_call(tmp_path):
    command = [*SERVE, "--listen", "127.0.0.1:0", "--state-dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            with Api(process.stdout.readline().split()[-1]) as api:
                for _ in range(400):  # Over twice what a pipe holds.
                    assert api.later.Compare(engine="x" * 256).code().name == "NOT_FOUND"
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_checks_leave_memory_flat_and_the_history_within_its_limit(tmp_path, start_ranks):
    with Daemon(tmp_path, "--keep-records", "20") as daemon, Api(daemon.address) as api:
        (rank,) = start_ranks(daemon.address, "policy")
        manifest = manifest_of(rank, tmp_path, seed=0)
        run_checks(api, "policy", rank, manifest, 200)
        before = [resident_bytes(pid) for pid in (daemon.pid, rank.pid)]
        run_checks(api, "policy", rank, manifest, 600)
        for pid, earlier in zip((daemon.pid, rank.pid), before, strict=True):
            assert resident_bytes(pid) - earlier < 3 << 20
        assert len(api.ListHistory(kind="compare", limit=1000).records) == 2 * 20
