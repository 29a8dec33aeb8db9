import shutil
import subprocess

import pytest

from tests.install.environments import ROOT, build_wheel, clean_environment

SOURCES = ["pyproject.toml", "hatch_build.py", "README.md", ".gitignore", "clients", "daemon", "tensorcast"]


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "_compiled"))
        else:
            shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Sources"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True, env=clean_environment())
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    return build_wheel(repository, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def client_wheel(repository, tmp_path_factory):
    return build_wheel(repository / "clients/python", tmp_path_factory.mktemp("client-wheel"))


@pytest.fixture(autouse=True)
def shared_traces(tmp_path_factory, monkeypatch):
    """These tests all estimate one large model, and only the first needs to trace it."""
    monkeypatch.setenv("WEIGHBRIDGE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "install-traces"))
