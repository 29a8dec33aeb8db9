"""The demo's own checks. tests/install runs the whole of it."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.cli.test_check import is_alive, wait_until
from tests.client.scripted import compared
from weighbridge.cli.children import Child
from weighbridge.cli.common import CliError, Status
from weighbridge.cli.demo import tour
from weighbridge.cli.demo.stage import Stage
from weighbridge.cli.signals import Signals
from weighbridge.cli.status import Interrupted
from weighbridge.v1.checker_pb2 import ListHistoryResponse

pytestmark = pytest.mark.slow


@pytest.fixture
def stage(scripted, tmp_path):
    (tmp_path / "engine.log").touch()
    with ExitStack() as cleanup:
        stage = Stage(tmp_path, cleanup, Signals())
        stage.environment["WEIGHBRIDGE_ADDRESS"] = scripted.address
        yield stage


def test_a_pass_where_a_fail_is_due_fails_the_demo(scripted, stage):
    scripted.script("Run", [compared("PASS")])
    with pytest.raises(CliError, match="exited with 1, not 0") as raised:
        stage.run("weighbridge", "compare", "policy", expect=Status.FAIL)
    assert raised.value.status == Status.INCONCLUSIVE


def test_a_fail_that_blames_another_tensor_fails_the_demo(scripted, stage):
    findings = [{"tensor": "innocent", "severity": "SEVERITY_ERROR"}]
    page = ListHistoryResponse(records=[{"id": 1, "verdict": "VERDICT_FAIL", "report": {"findings": findings}}])
    scripted.script("ListHistory", page, ListHistoryResponse(), page)
    with pytest.raises(CliError, match="should have named guilty"):
        tour._require_blamed(stage, "guilty")


def test_an_interrupted_demo_leaves_no_process_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([sys.executable, "-m", "weighbridge.cli", "demo", "--offline"]) as demo:
        wait_until(lambda: list(tmp_path.glob("*/tracing.log")) or demo.poll() is not None)
        started = psutil.Process(demo.pid).children(recursive=True)
        demo.terminate()
    assert demo.returncode == 128 + signal.SIGTERM
    assert len(started) >= 2 and not any(is_alive(process.pid) for process in started)
    assert not list(tmp_path.glob("weighbridge*"))


def test_a_signal_that_comes_as_a_process_starts_still_stops_that_process(tmp_path, monkeypatch):
    class Signalled(Child):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)
            signal.raise_signal(signal.SIGTERM)

    started = []
    monkeypatch.setattr("weighbridge.cli.demo.stage.Child", Signalled)
    (tmp_path / "sleeper.py").write_text("import time; time.sleep(30)")
    with pytest.raises(Interrupted), Signals() as signals, ExitStack() as cleanup, signals.interruptible():
        Stage(tmp_path, cleanup, signals).start("sleeper", "sleeper")
    assert started[0].poll() == -signal.SIGTERM
