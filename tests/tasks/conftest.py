import pytest


@pytest.fixture
def one_torch_thread():
    """torch's threads spin while they wait for each other, which on a busy machine makes a test many times slower."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
