"""Real SGLang servers, shared by the tests in this folder.

Each takes half a minute to start and 2 GB or more to keep. So the tests run in the order of their servers, and a
server runs from its first test to its last. A test names its servers in its body or in its parameters.
"""

import functools
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from tests.sglang.helpers import eventually
from tests.sglang.servers import SERVERS, servers_of
from tests.support import sglang_checkpoints as checkpoints
from tests.support.daemon import Daemon
from tests.support.sglang_server import SGLangServer
from weighbridge.client import Client
from weighbridge.v1 import checker_pb2


def is_here(item):
    return Path(__file__).parent in item.path.parents


def pytest_collection_modifyitems(items):
    places = [place for place, item in enumerate(items) if is_here(item)]
    in_order = sorted(
        (items[place] for place in places), key=lambda item: max(map(list(SERVERS).index, servers_of(item)), default=-1)
    )
    for place, item in zip(places, in_order, strict=True):
        items[place] = item


class Servers:
    def __init__(self, folder, daemon, client):
        self._folder, self._daemon, self._client = folder, daemon, client
        self._started = {}
        self.checkpoint = functools.cache(self._make_checkpoint)

    def start(self, name):
        if name not in self._started:
            self._started[name] = self._start(name, **SERVERS[name])
        return self._started[name]

    def __getitem__(self, name):
        server = self.start(name).wait_until_ready()
        if name != "no_daemon":
            eventually(lambda: self._is_attached(server.name))
        return server

    def _start(self, name, checkpoint, ranks=1, args=(), env=None, release=None):
        checkpoint = self.checkpoint(checkpoint)
        attach = {"WEIGHBRIDGE_ADDRESS": self._daemon.address, "WEIGHBRIDGE_ENGINE": name}
        env = attach | {"WEIGHBRIDGE_ALLOW_RESET": "1", "WEIGHBRIDGE_LABELS": f"server={name}"} | (env or {})
        args = [arg.replace("{checkpoint}", str(checkpoint)) for arg in args]
        folder = self._folder / name
        server = SGLangServer.start(name, checkpoint, folder, ranks=ranks, args=args, env=env, release=release)
        if not env["WEIGHBRIDGE_ENGINE"]:
            server.name = f"{checkpoint.name}@{socket.gethostname()}:{server.url.rpartition(':')[2]}"
        return server

    def stop(self, keep=()):
        for name in self._started.keys() - keep:
            self._started.pop(name).stop()

    def _is_attached(self, name):
        ranks = [rank for engine in self._client.list_engines() if engine.name == name for rank in engine.ranks]
        return ranks and all(rank.state == checker_pb2.RANK_STATE_READY for rank in ranks)

    def _make_checkpoint(self, name):
        folder = self._folder / "checkpoints" / name
        if name == "smollm":
            return Path(shutil.copytree(checkpoints.smollm(), folder))
        if name == "fp8":
            return checkpoints.block_fp8(self.checkpoint("qwen3"), folder)
        return checkpoints.tiny(name, folder)


@pytest.fixture(scope="session")
def short_folder():
    """A Unix socket's path must be short, and pytest's own folders are not."""
    with tempfile.TemporaryDirectory(prefix="wb") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def daemon(short_folder, tmp_path_factory):
    options = ["--listen", f"unix:{short_folder}/daemon.sock", "--allow-path", str(tmp_path_factory.getbasetemp())]
    with Daemon(short_folder, *options) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def client(daemon):
    with Client(daemon.address) as client:
        yield client


@pytest.fixture(scope="session")
def all_servers(short_folder, daemon, client):
    servers = Servers(short_folder, daemon, client)
    yield servers
    servers.stop()


@pytest.fixture
def servers(all_servers, request):
    yield all_servers
    items = request.session.items
    later = [item for item in items[items.index(request.node) + 1 :] if is_here(item)]
    all_servers.stop(keep={name for item in later for name in servers_of(item)})
