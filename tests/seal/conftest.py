import functools

import pytest

from tests.support.pretend_gpu import checkpoints
from tests.support.pretend_gpu.process import PretendGpu
from tests.verify import engine
from weighbridge.checker.verify import manifest_of_checkpoint


@pytest.fixture
def manifest(tmp_path_factory):
    """Of a model's weights as they are now."""
    return lambda model: manifest_of_checkpoint(engine.saved(model.state_dict(), tmp_path_factory.mktemp("weights")))


@pytest.fixture(scope="module")
def gpus():
    """By compute capability. Each starts when it is first asked for."""
    started = []

    @functools.cache
    def gpu(sm):
        started.append(PretendGpu(sm))
        return started[-1]

    yield gpu
    for one in started:
        one.close()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda case, seed=0: checkpoints.make(case, tmp_path_factory.mktemp(case), seed))
