"""The built wheel beside each framework's pins, and the checker at the lowest versions that the wheel admits."""

import ast
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from scripts.floors import floors
from tests.install.environments import ROOT, clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.sglang]

FLOORS = Path(sys.prefix) / "floors-site"
VERL = ["transformers==5.9.0", "grpcio==1.81.1", "protobuf==6.33.6"]
# For each: the folder of an engine whose own metadata has the other pins, and what the framework puts over those.
# slime's SGLang 0.5.15.post1 has the torch and transformers of 0.5.16.
FRAMEWORKS = {
    "slime": ("sglang-0.5.16-site", ["numpy==1.26.4"]),
    "miles": ("sglang-0.5.16-site", ["transformers==5.12.1", "safetensors>=0.8.0"]),
    "verl on SGLang": ("sglang-0.5.12-site", [*VERL, "numpy>=2"]),
    "verl on vLLM 0.24": (None, [*VERL, "numpy>=2", "torch==2.11.0", "numba==0.65.0"]),
}
OTHERS = {
    "verl's oldest": (None, ["transformers==5.3.0", "torch==2.11.0", "numba==0.65.0"]),
    "SGLang 1.0.1": ("sglang-site", []),
    "vLLM 0.33": ("vllm-site", []),
}


def pins_of(site, own):
    engines = metadata.distributions(path=[str(Path(sys.prefix) / site)]) if site else ()
    texts = [text for each in engines if each.name in ("sglang", "vllm") for text in each.requires]
    assert texts or not site, f"{site} holds no engine; `make test` installs it"
    needs = [
        need for need in map(Requirement, [*texts, *own]) if not need.marker or need.marker.evaluate({"extra": ""})
    ]
    return {canonicalize_name(need.name): need.specifier for need in needs}


def resolve(wheel, pins, folder):
    """What pip would install into an environment that holds the pinned torch and must keep every pin."""
    venv.create(folder / "venv", symlinks=True)
    (torch,) = (bound.version for bound in pins["torch"])
    # Only its metadata, since the wheels are gigabytes.
    held = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")})) / f"torch-{torch}.dist-info"
    held.mkdir()
    (held / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n")
    (folder / "pins.txt").write_text("\n".join(f"{name}{bounds}" for name, bounds in pins.items()))
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "--disable-pip-version-check"]
    options = ["--quiet", "--dry-run", "--only-binary", ":all:", "--report", "-", "--constraint", folder / "pins.txt"]
    ran = subprocess.run([*pip, "install", *options, wheel], env=clean_environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    chosen = [each["metadata"] for each in json.loads(ran.stdout)["install"]]
    return {canonicalize_name(each["name"]): each["version"] for each in chosen}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_wheel_resolves_with_a_frameworks_pins_and_no_pin_moves(framework, wheel, tmp_path):
    pins = pins_of(*FRAMEWORKS[framework])
    chosen = resolve(wheel, pins, tmp_path)
    assert {"weighbridge", "transformers", "numba", "numpy"} <= chosen.keys() and "torch" not in chosen
    assert not {name: version for name, version in chosen.items() if name in pins and version not in pins[name]}


@pytest.mark.parametrize("other", OTHERS)
def test_our_ranges_admit_every_version_that_an_engine_pins(other):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = [*project["dependencies"], *(text for extra in project["optional-dependencies"].values() for text in extra)]
    ours = {canonicalize_name(each.name): each.specifier for each in map(Requirement, texts)}
    shared = [(name, bound) for name, bounds in pins_of(*OTHERS[other]).items() if name in ours for bound in bounds]
    pinned = [(name, bound.version) for name, bound in shared if bound.operator == "=="]
    assert {"torch", "numba"} <= {name for name, _ in pinned}
    assert not [(name, version) for name, version in pinned if version not in ours[name]]
    assert not [name for name, bound in shared if bound.operator == "<" and bound.version not in ours[name]]


def test_the_wheel_asks_for_nothing_that_it_does_not_import(wheel):
    archive = zipfile.ZipFile(wheel)
    trees = [ast.parse(archive.read(name)) for name in archive.namelist() if name.endswith(".py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    owners = metadata.packages_distributions()
    imported = {canonicalize_name(owner) for name in modules for owner in owners.get(name.partition(".")[0], ())}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {canonicalize_name(Requirement(text).name) for text in declared} <= imported


@pytest.fixture(scope="module")
def at_floors(tmp_path_factory):
    """Runs Python with the lowest versions first on its path."""
    held = {canonicalize_name(each.name): each.version for each in metadata.distributions(path=[str(FLOORS)])}
    wrong = [name for name, floor in floors().items() if Version(held.get(name, "0")) != Version(floor)]
    assert not wrong, f"{FLOORS} does not hold the floors of {wrong}; `make test` installs them"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "PYTHONPATH": str(FLOORS),
        "NUMBA_CACHE_DIR": str(FLOORS / "numba-cache"),
        "WEIGHBRIDGE_CACHE_DIR": str(tmp_path_factory.mktemp("traces")),
    }

    def run(*arguments):
        ran = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
        return ran.returncode, ran.stdout + ran.stderr

    assert run("-c", "import numpy; print(numpy.__file__)")[1].startswith(str(FLOORS))
    return run


def test_the_checkers_tests_pass_at_the_declared_floors(at_floors, tmp_path):
    # The command line's tests bring in the daemon, gRPC and the agent.
    tests = [
        "tests/checker",
        "tests/kernels/test_decoding.py",
        "tests/kernels/test_fingerprint.py",
        "tests/verify/test_manifest.py",
        "tests/verify/test_judging.py",
        "tests/cli/test_commands.py",
    ]
    options = ["-q", "-m", "not sglang", "-p", "no:cacheprovider"]
    options += ["--basetemp", str(tmp_path / "t")]
    status, output = at_floors("-m", "pytest", *options, *tests)
    assert status == 0, output[-8000:]


def test_the_estimator_says_that_it_needs_a_newer_transformers(at_floors):
    load = ["--isl", "128", "--osl", "16", "--concurrency", "1"]
    status, output = at_floors("-m", "weighbridge.cli", "estimate", "Qwen/Qwen3-32B", "--device", "h200_sxm", *load)
    assert status == 2 and "needs transformers 5.19 or later, and this environment has 5.3.0" in output, output
