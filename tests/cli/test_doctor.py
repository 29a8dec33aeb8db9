import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.test_fingerprint import by_definition
from tests.server.test_access import write_access
from tests.support.child_call import ROOT
from tests.support.daemon import Daemon
from tests.support.sglang_process import sglang_environment
from weighbridge.checker.fingerprint import tensors
from weighbridge.cli.doctor import devices, environment

pytestmark = pytest.mark.slow


def problems(ran):
    """Those of a run with --json, whose status must agree."""
    found = [check for check in ran.json["checks"] if check["status"] == "problem"]
    assert (ran.status, ran.json["ok"]) == ((2, False) if found else (0, True))
    return [f"{check['subject']}: {check['found']} {check['mend']}" for check in found]


@pytest.fixture
def sglang_of(tmp_path, monkeypatch):
    """Installs a package named sglang that holds only the given files."""

    def install(files):
        for name, text in files.items():
            path = tmp_path / "site/sglang" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        monkeypatch.setenv("WEIGHBRIDGE", "1")

    return install


def test_a_healthy_environment_has_nothing_to_mend(cli, daemon):
    ran = cli("doctor")
    assert ran.status == 0, ran.out
    assert f"{daemon.address} answers, with 0 engines" in ran.out
    assert re.search(r"ok +cpu +the fingerprint kernel gives the known answers", ran.out)
    rates = re.findall(r"([\d,.]+)\s+GB/s", ran.out)[:3]
    assert len(rates) == 3 and all(float(rate.replace(",", "")) > 0 for rate in rates)
    assert ran.out.endswith("\n\nNothing to mend.\n")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("WEIGHBRIDGE", "enabled", "set it to 1 or 0"),
        ("WEIGHBRIDGE_SNAPSHOT", "ram", "one of: memory, disk, fingerprints"),
        ("WEIGHBRIDGE_LABELS", "rollout", "pool=rollout"),
        ("WEIGHBRIDGE_ON_FAIL", "halt", "one of: stop, warn"),
        ("WEIGHBRIDGE_ATTACH_SECONDS", "1m", "a number of seconds"),
        ("WEIGHBRIDGE_ADRESS", "127.0.0.1:1", "Did you mean WEIGHBRIDGE_ADDRESS?"),
        ("weighbridge_allow_reset", "1", "Did you mean WEIGHBRIDGE_ALLOW_RESET?"),
        ("WEIGHBRIDGE_VALUES_DIR", f"{__file__}/values", "no folder that can be written"),
        ("WEIGHBRIDGE_ADDRESS", "http://localhost", "none of HOST:PORT"),
        ("WEIGHBRIDGE_ADDRESS", "unix:no-such.sock", "weighbridge serve"),
    ],
)
def test_a_wrong_variable_is_named_with_its_remedy(cli, monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    (problem,) = problems(cli("doctor", "--json"))
    assert words in problem


def test_it_knows_every_variable_that_the_source_names():
    sources = [path for folder in ("daemon", "clients", "tensorcast") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r'"(WEIGHBRIDGE_[A-Z_]*[A-Z])"', path.read_text())}
    assert "WEIGHBRIDGE_SKIP" in named and named <= set(environment.VARIABLES)


def test_a_token_is_judged_by_whether_an_engine_can_attach_with_it(cli, monkeypatch, tmp_path, sglang_of):
    callers = {right: {"token": f"secret-{right}-0123456789", "rights": [right]} for right in ("read", "attach")}
    sglang_of({"__init__.py": ""})

    def with_token(token):
        monkeypatch.setenv("WEIGHBRIDGE_TOKEN", token)
        ran = cli("doctor", "--json", "--address", daemon.address)
        assert "secret-" not in ran.out
        return " ".join(problem for problem in problems(ran) if problem.startswith("daemon"))

    with Daemon(tmp_path, "--access", write_access(tmp_path / "access.toml", **callers), "--no-hub") as daemon:
        assert with_token(callers["attach"]["token"]) == ""
        assert "may not attach" in with_token(callers["read"]["token"])
        assert "a token that the daemon knows" in with_token("secret-unknown-0123456789")


def test_a_package_below_its_floor_is_named(cli, tmp_path, monkeypatch):
    (tmp_path / "old/msgspec-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/msgspec-0.1.dist-info/METADATA").write_text("Name: msgspec\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path / "old")
    (problem,) = problems(cli("doctor", "--json"))
    assert "msgspec is 0.1 Install 'msgspec>=" in problem


@pytest.mark.parametrize("dtype", devices.KNOWN_ANSWERS)
def test_the_known_answers_follow_the_definition(dtype):
    assert devices.KNOWN_ANSWERS[dtype] == by_definition(devices.known_case(dtype), devices.ROW, devices.COLUMN)


def test_a_kernel_that_misses_the_last_column_is_a_problem(cli, monkeypatch):
    right = tensors.fingerprint
    monkeypatch.setattr(tensors, "fingerprint", lambda tensor, *corner: right(tensor[:, :-1], *corner))
    (problem,) = problems(cli("doctor", "--json"))
    assert problem.startswith("cpu: the fingerprint kernel gives wrong answers")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"__init__.py": "__version__ = '0.5.9'"}, "0.5.9 loads no plugins"),
        (
            {"__init__.py": "import sgl_missing"},
            "cannot be imported: ModuleNotFoundError: No module named 'sgl_missing'",
        ),
        ({"__init__.py": "import os; os._exit(9)"}, "it ended with status 9"),
    ],
)
def test_an_engine_that_cannot_be_hooked_is_a_problem(cli, sglang_of, files, words):
    sglang_of(files)
    (problem,) = problems(cli("doctor", "--json"))
    assert problem.startswith("SGLang") and words in problem


def test_an_engine_that_would_run_without_the_plugin_is_a_problem(cli, sglang_of, monkeypatch):
    sglang_of({"__init__.py": "", "srt/plugins.py": "def load_plugins(): pass"})
    monkeypatch.delenv("WEIGHBRIDGE")
    monkeypatch.setenv("SGLANG_PLUGINS", "other")
    unset, left_out = problems(cli("doctor", "--json"))
    assert "Set WEIGHBRIDGE_ADDRESS" in unset and "Add weighbridge to SGLANG_PLUGINS" in left_out


@pytest.mark.sglang
def test_a_real_sglang_passes_with_its_release_and_hooks_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import cpu_shims; cpu_shims.allow_torchvision()")
    variables = sglang_environment("0.5.16") | {"WEIGHBRIDGE": "1"}
    variables["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    doctor = [Path(sys.executable), "-m", "weighbridge.cli", "doctor"]
    ran = subprocess.run(doctor, env=variables, capture_output=True, text=True)
    assert re.search(r"ok +SGLang +0\.5\.16: all \d+ hooks apply.* disk, distributed, ipc, tensor", ran.stdout), ran
    assert re.search(r"note +estimator +tracing a model needs transformers", ran.stdout)
    assert ran.returncode == 0, ran.stdout
