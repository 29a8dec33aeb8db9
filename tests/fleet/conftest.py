import tempfile

import pytest

from tests.fleet.helpers import Fleet
from tests.server.conftest import name, start_ranks  # noqa: F401
from tests.support.daemon import Daemon
from weighbridge.client import Client


@pytest.fixture(scope="session")
def allowed(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


@pytest.fixture(scope="session")
def shared_daemon(allowed):
    with Daemon(allowed, "--metrics-listen", "127.0.0.1:0", "--no-hub") as running:
        yield running
    assert '"level": "error"' not in running.log()
    assert "Traceback" not in running.log()


@pytest.fixture
def fleet_on(name, start_ranks, allowed, monkeypatch, tmp_path):  # noqa: F811
    """Flags go to a folder of the test's own, for the ranks and for `release --local` alike."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    clients = []

    def make(daemon):
        clients.append(Client(daemon.address))
        return Fleet(daemon, clients[-1], name, allowed / name, start_ranks, tmp_path)

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def fleet(shared_daemon, fleet_on):
    made = fleet_on(shared_daemon)
    yield made
    for guard in made.client.list_guards():
        made.client.remove_guard(guard.id)


@pytest.fixture
def own_fleet(allowed, fleet_on):
    """With a daemon to kill."""
    with Daemon(allowed, "--no-hub") as daemon:
        yield fleet_on(daemon)
    assert "Traceback" not in daemon.log()
