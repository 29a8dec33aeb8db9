import tomllib
import zipfile

import psutil
import pytest

from tests.client.scripted import ScriptedDaemon, report
from tests.install.environments import ROOT, Environment, run
from weighbridge.v1.checker_pb2 import CompareResponse

pytestmark = pytest.mark.slow

CLIENTS_NEEDS = ["grpcio", "protobuf", "typing_extensions"]
PROJECTS = [ROOT, ROOT / "clients/python"]
USE_THE_CLIENT = """
import importlib.util, weighbridge.client as api
assert not importlib.util.find_spec("torch") and all(getattr(api, name) for name in api.__all__)
print(api.Client().compare("policy").verdict)
"""


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def run_demo(environment, folder, **variables):
    """From an empty folder, with settings of the user's that the demo must not pick up."""
    for name in ("work", "tmp"):
        (folder / name).mkdir()
    users = {"WEIGHBRIDGE_ADDRESS": "unix:no-such.sock", "WEIGHBRIDGE_TLS_CA": "no-such.pem"}
    demo = [environment.folder / "bin/weighbridge", "demo"]
    out = run(*demo, cwd=folder / "work", TMPDIR=str(folder / "tmp"), **users, **variables)
    assert str(environment.site_packages) in environment.evaluate("import weighbridge.cli as m; print(m.__file__)")
    assert [text.split()[0] for text in out.splitlines() if text.startswith(("PASS", "FAIL"))] == ["PASS", "FAIL"] * 2
    assert "never written" in out and "Time to first token" in out and "Traceback" not in out
    assert not [*(folder / "work").iterdir(), *(folder / "tmp").glob("weighbridge*")]
    assert not [each for each in psutil.process_iter(["cwd"]) if str(folder) in (each.info["cwd"] or "")]
    return out


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel, repository):
    roots = [
        repository / "clients/python/weighbridge",
        repository / "daemon/weighbridge",
        repository / "tensorcast/tensor_cast",
    ]
    expected = {str(path.relative_to(root.parent)) for root in roots for path in root.rglob("*") if path.is_file()}
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert {name for name in names if "/_compiled/" not in name} == expected
    assert any(name.startswith("tensor_cast/") and not name.endswith(".py") for name in names)
    assert "weighbridge/__init__.py" not in names


SIMULATOR = "from tensor_cast.simulation import server; print(server.__file__)"


def test_the_wheel_runs_the_demo_on_the_real_model(wheel, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.pip("install", wheel)
    assert environment.evaluate(SIMULATOR).endswith(".so") and "-none-any" not in wheel.name
    out = run_demo(environment, tmp_path)
    assert "holds HuggingFaceTB/SmolLM2-135M-Instruct" in " ".join(out.split()) and "Paris" in out


def test_an_install_from_a_git_url_with_no_compiler_runs_the_demo_offline(repository, tmp_path, monkeypatch):
    environment = Environment(tmp_path / "venv")
    monkeypatch.setenv("CC", "no-such-compiler")
    environment.pip("install", f"git+{repository.as_uri()}")
    assert environment.evaluate(SIMULATOR).endswith(".py")
    empty_cache = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    out = " ".join(run_demo(environment, tmp_path, HF_HUB_OFFLINE="1", **empty_cache).split())
    assert "offline" in out and "random weights" in out


def test_the_client_works_alone_and_either_package_survives_the_others_removal(wheel, client_wheel, tmp_path):
    assert not set(zipfile.ZipFile(wheel).namelist()) & set(zipfile.ZipFile(client_wheel).namelist())
    environment = Environment(tmp_path / "venv", only=CLIENTS_NEEDS)
    steps = [
        ["install", client_wheel],
        ["install", "--no-deps", wheel],
        ["uninstall", "weighbridge"],
        ["install", "--no-deps", wheel],
        ["uninstall", "weighbridge-client"],
    ]
    with ScriptedDaemon() as daemon:
        daemon.script("Compare", CompareResponse(report=report("PASS")))
        for step in steps:
            environment.pip(*step)
            assert environment.evaluate(USE_THE_CLIENT, WEIGHBRIDGE_ADDRESS=daemon.address) == "PASS"


def test_both_packages_have_one_version_and_the_same_ranges():
    main, client = map(project, PROJECTS)
    assert client["version"] == main["version"] and set(client["dependencies"]) <= set(main["dependencies"])
