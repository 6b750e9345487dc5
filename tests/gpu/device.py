"""The device under test, and what its tests share."""

import os
import unittest
import warnings
from contextlib import contextmanager
from unittest import mock

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")
needs_triton = unittest.skipUnless(ON_GPU or INTERPRETED, "test_triton.py runs this under the interpreter")


def forcing(kernel):
    return mock.patch.dict(os.environ, GRADMETER_KERNEL=kernel)


class Case(unittest.TestCase):
    kernel = "torch"

    def setUp(self):
        torch.manual_seed(0)
        environment = forcing(self.kernel)
        environment.start()
        self.addCleanup(environment.stop)


@contextmanager
def no_host_wait():
    """On a GPU, anything in the block that makes the host wait for it raises."""
    if not ON_GPU:
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """Queues a second or two of work on the GPU. The event that this returns passes when that is done."""
    torch.cuda._sleep(3_000_000_000)
    event = torch.cuda.Event()
    event.record()
    return event


def assert_close(found, expected, rel=2e-7):
    found, expected = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=rel, atol=0, equal_nan=True)


def parameter_with(gradient, device=DEVICE):
    parameter = torch.nn.Parameter(torch.ones_like(gradient, device=device))
    parameter.grad = gradient.to(device, copy=True)
    return parameter
