import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def memory_given_back():
    """Many processes share the GPU, and a float64 reference can take gigabytes."""
    yield
    torch.cuda.empty_cache()
