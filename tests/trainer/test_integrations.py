"""What the integrations share: finding a job's engines, the settings, and the refusals."""

import json
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

from tests.support.daemon import Daemon
from tests.support.own_network import in_own_network
from tests.support.sglang_server import can_unshare
from tests.support.trainer_process import trainer_environment
from tests.trainer import toy_framework
from tests.trainer.plain_engine import PlainEngine
from tests.verify.engine import saved, weights
from weighbridge.checker.errors import BadInput
from weighbridge.integrations import SetupError, SyncFailed, hooking, settings, slime
from weighbridge.integrations.frozen import frozen_parts
from weighbridge.integrations.settings import Settings
from weighbridge.integrations.verifier import Verifier
from weighbridge.trainer import manifest_of


@pytest.fixture(scope="module")
def folder():
    """A Unix socket's path must be short, and pytest's own folders are not."""
    with tempfile.TemporaryDirectory(prefix="wb") as folder:
        yield folder


@pytest.fixture(scope="module")
def daemon(folder):
    with Daemon(folder, "--listen", f"unix:{folder}/daemon.sock") as daemon:
        yield daemon


@pytest.fixture
def engines(daemon, monkeypatch, request):
    """Makes engines that hold `weights(seed)` under a version, labelled as this test's."""
    monkeypatch.setenv("WEIGHBRIDGE_ADDRESS", daemon.address)
    monkeypatch.setenv("WEIGHBRIDGE_LABELS", f"job={request.node.name}")
    monkeypatch.setenv("WEIGHBRIDGE_SELECTOR", f"job={request.node.name}")
    made = []

    def start(seed, version):
        made.append(engine := PlainEngine(f"{request.node.name[-40:]}-{len(made)}"))
        engine.send(weights(seed=seed), weight_version=version)
        engine.wait_until_attached()
        return engine

    yield start
    for engine in made:
        engine.stop()


def checked(expected, seed=1, version="1"):
    return Verifier(Settings.from_environment()).check(manifest_of(weights(seed=seed)), version, expected)


@pytest.mark.slow
def test_a_frozen_model_is_left_out_and_an_engine_that_missed_the_update_is_not(engines):
    engines(1, "1"), engines(7, "")
    assert checked(1).verdicts == ["PASS"]
    engines(0, "0")
    assert "FAIL" in checked(1).verdicts
    with pytest.raises(SyncFailed, match="FAIL for weight version 1"):
        checked(2).enforce(Settings.from_environment())


@pytest.mark.slow
def test_an_engine_that_is_lost_later_is_inconclusive_and_has_a_setting_of_its_own(engines, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_ATTACH_SECONDS", "0")
    _, lost = engines(1, "1"), engines(1, "1")
    job, manifest = Verifier(Settings.from_environment()), manifest_of(weights(seed=1))
    assert job.check(manifest, "1", 2).metrics["weighbridge/pass"] == 1
    lost.stop()
    outcome = job.check(manifest, "1", 2)
    assert (outcome.verdict, outcome.metrics["weighbridge/engines_inconclusive"]) == ("INCONCLUSIVE", 1)
    with pytest.raises(SyncFailed):
        outcome.enforce(Settings.from_environment())
    monkeypatch.setenv("WEIGHBRIDGE_ON_INCONCLUSIVE", "warn")
    outcome.enforce(Settings.from_environment())
    assert job.check(BadInput("it is on the meta device"), "2", 2).verdict == "INCONCLUSIVE"


@pytest.mark.slow
def test_an_absent_daemon_is_named(monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_ADDRESS", "unix:/nonexistent/daemon.sock")
    monkeypatch.setattr(settings, "REACH_SECONDS", 0.3)
    with pytest.raises(SetupError, match=r"nonexistent/daemon\.sock.*weighbridge serve"):
        Verifier(Settings.from_environment())


@pytest.mark.parametrize("name", ["ON_FAIL", "ON_INCONCLUSIVE", "REFERENCE", "ATTACH_SECONDS", "ALLOW_UNMAPPED"])
def test_a_mistyped_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(f"WEIGHBRIDGE_{name}", "-1")
    with pytest.raises(SetupError, match=f"WEIGHBRIDGE_{name} is '-1'"):
        Settings.from_environment()


def test_a_hook_that_has_moved_is_named(monkeypatch):
    with pytest.raises(SetupError, match=r"hooks slime\.backends\.megatron_utils\.actor\.MegatronTrainRayActor"):
        slime.install(SimpleNamespace())
    for module in toy_framework.MODULES:
        monkeypatch.setitem(sys.modules, f"slime.{module}", toy_framework)
    monkeypatch.setattr(toy_framework.MegatronTrainRayActor, "update_weights", toy_framework.get_gloo_group)
    with pytest.raises(SetupError, match=r"hooks MegatronTrainRayActor\.weight_updater"):
        slime.install(SimpleNamespace())
    with pytest.raises(SetupError, match=r"quantize_params\(named_tensors\)"):
        hooking.require(toy_framework, "quantize_params", "named_tensors")
    with pytest.raises(SetupError, match=r"hooks json\.writer"):
        hooking.require_modules("json", ["json.decoder", "json.writer"])


def test_a_sync_through_disk_is_refused():
    with pytest.raises(SetupError, match="transport disk"):
        slime.install(SimpleNamespace(update_weight_transport="disk", update_weight_mode="full"))


def test_only_what_no_trainer_holds_is_taken_from_the_checkpoint(tmp_path):
    frozen = {"model.visual.blocks.0.weight", "model.layers.9.eh_proj.weight", "model.layers.0.self_attn.k_scale"}
    folder = saved(weights() | dict.fromkeys(frozen, weights()["model.norm.weight"]), tmp_path)
    assert set(frozen_parts(str(folder), {"text_config": {"num_hidden_layers": 9}}).catalogue.names) == frozen


# Ray's dashboard asks cloud metadata addresses at its start, so it is left out.
RAY_WITHOUT_A_DASHBOARD = """
import functools, sys
import ray, ray._private.node
ray._private.node.Node.start_api_server = lambda *_, **__: None
small = {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False, "_temp_dir": sys.argv.pop(1)}
ray.init = functools.partial(ray.init, _node_ip_address="127.0.0.1", **small)
from weighbridge.integrations.launcher import launch
launch("weighbridge.integrations.slime")
"""
TRAIN = """
import json, os, sys
import ray

@ray.remote
class Engine:
    def variables(self):
        return {name: value for name, value in os.environ.items() if name.startswith(("WEIGHBRIDGE", "OWN"))}

engine = Engine.options(runtime_env={"env_vars": {"OWN": "1"}}).remote()
print("SEEN", json.dumps([sys.argv[1:], ray.get(engine.variables.remote())]))
"""


@pytest.mark.slow
def test_the_launcher_gets_the_settings_into_real_actors_and_its_hook_into_the_arguments(daemon, folder, tmp_path):
    if not can_unshare():
        pytest.skip("Ray is started only in a network namespace")
    (tmp_path / "train.py").write_text(TRAIN)
    options = ["--address", daemon.address, "--run", "grpo-7", "--on-fail", "warn", tmp_path / "train.py"]
    options += ["--run-name", "x", "--custom-megatron-init-path", "mine.init", "--lr", "1e-6"]
    command = in_own_network([sys.executable, "-c", RAY_WITHOUT_A_DASHBOARD, folder, *options])
    environment = trainer_environment() | {"HOME": str(tmp_path), "WEIGHBRIDGE_ENGINE": "policy"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    arguments, seen = json.loads(done.stdout.partition("SEEN")[2].splitlines()[0])
    assert (
        " ".join(arguments)
        == "--run-name x --lr 1e-6 --custom-megatron-init-path weighbridge.integrations.slime.install"
    )
    assert seen["WEIGHBRIDGE_LABELS"] == f"run=grpo-7,{seen['WEIGHBRIDGE_SELECTOR']}"
    wanted = {"ADDRESS": daemon.address, "ON_FAIL": "warn", "ENGINE": "", "MEGATRON_INIT": "mine.init"}
    assert {name: seen[f"WEIGHBRIDGE_{name}"] for name in wanted} == wanted
    assert seen["OWN"] == "1"
