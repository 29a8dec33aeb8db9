import pytest
import torch


@pytest.fixture
def threads():
    """Sets torch's thread count, which the kernels follow, for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
