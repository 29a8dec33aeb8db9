import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests.sglang.servers import server_group

REAL_SERVERS = Path(__file__).parent / "sglang"
VLLM_SERVERS = Path(__file__).parent / "vllm"


def pytest_configure():
    # A developer's own daemon, token or engine name must not reach the tests.
    for name in [name for name in os.environ if name.startswith("WEIGHBRIDGE")]:
        del os.environ[name]
    settings.register_profile("seeded", derandomize=True, database=None)
    settings.load_profile("seeded")
    # Hypothesis also draws the literals of loaded modules, so its examples would depend on which tests ran before.
    no_literals = providers.Constants()
    providers._get_local_constants = lambda: no_literals


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of lasting objects, which each full garbage collection would go through again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        group = item.nodeid.partition("::")[0]
        if REAL_SERVERS in item.path.parents:
            group = server_group(item)
            item.add_marker(pytest.mark.sglang)
            item.add_marker(pytest.mark.slow)
        if VLLM_SERVERS in item.path.parents:
            item.add_marker(pytest.mark.vllm)
            item.add_marker(pytest.mark.slow)
        # Under xdist a file's tests stay with its fixtures, and a server's tests with the server.
        item.add_marker(pytest.mark.xdist_group(group.replace("/", ".")))


@pytest.fixture
def threads():
    """Sets torch's thread count, which the kernels follow, for one test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
