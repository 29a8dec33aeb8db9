import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.checker.quantisers import holder
from weighbridge.checker import NoSuchSnapshot, WeightChecker
from weighbridge.checker.gc_pause import collector_paused

pytestmark = pytest.mark.slow


@pytest.fixture
def checker():
    yield WeightChecker(nn.ModuleList(holder(weight=torch.ones(2, 2)) for _ in range(2000)))
    gc.enable()


def test_a_check_of_many_tensors_sets_off_no_run_of_collections(checker):
    phases = []
    gc.callbacks.append(callback := lambda phase, _: phases.append(phase))
    try:
        checker.snapshot()
        assert checker.compare().ok
    finally:
        gc.callbacks.remove(callback)
    # One may follow each command, as the collector starts again.
    assert phases.count("start") <= 3


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_after_an_error(checker, enabled):
    (gc.enable if enabled else gc.disable)()
    with pytest.raises(NoSuchSnapshot):
        checker.compare()
    assert gc.isenabled() == enabled
    checker.snapshot()
    assert gc.isenabled() == enabled


@pytest.mark.parametrize("check", ["snapshot", "compare", "verify"])
def test_a_weight_that_is_replaced_after_a_check_is_freed_without_a_collection(check, tmp_path):
    model = holder(weight=torch.ones(4, 4))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    checker, memory = WeightChecker(model), weakref.ref(model.weight.untyped_storage())
    checker.snapshot()
    with collector_paused():
        checker.verify(tmp_path) if check == "verify" else getattr(checker, check)()
        model.weight = nn.Parameter(torch.zeros(4, 4))
        assert memory() is None
