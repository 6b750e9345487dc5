import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Tests run side by side, and OpenMP's idle threads spin. A test that wants more threads asks for them.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support", "tests.layouts", "tests.oracles", "tests.run.support")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["numba", "torch"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("GRADMETER_KERNEL", request.param)
    return request.param


@pytest.fixture
def torch_kernel(monkeypatch):
    monkeypatch.setenv("GRADMETER_KERNEL", "torch")
