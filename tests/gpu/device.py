"""The device under test, a GPU or else the stand-in for one, and what its tests share."""

import os
import unittest
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

from tests.gpu.stand_in import simulated_cuda

ON_GPU = torch.cuda.is_available()
# The stand-in's is not the current device, so that whatever goes to that by mistake shows.
DEVICE = torch.device("cuda", 0 if ON_GPU else 1)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")
needs_triton = unittest.skipUnless(ON_GPU or INTERPRETED, "test_triton.py runs this under the interpreter")
needs_stand_in = unittest.skipIf(ON_GPU, "asks the stand-in what a GPU does not tell")

_machines = []


@contextmanager
def gpu_or_stand_in(**options):
    """Yields the stand-in's `Machine`, or None on a GPU."""
    if ON_GPU:
        yield None
        return
    with simulated_cuda(**options) as machine:
        _machines.append(machine)
        try:
            yield machine
        finally:
            _machines.pop()


def forcing(kernel):
    return mock.patch.dict(os.environ, GRADMETER_KERNEL=kernel)


class Case(unittest.TestCase):
    kernel = "torch"
    """The value of GRADMETER_KERNEL. An empty one leaves the default."""

    def setUp(self):
        torch.manual_seed(0)
        self.enter(forcing(self.kernel))
        self.machine = self.enter(gpu_or_stand_in())

    def enter(self, context):
        value = context.__enter__()
        self.addCleanup(context.__exit__, None, None, None)
        return value


@contextmanager
def no_host_wait():
    """Anything in the block that makes the host wait for the device raises."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def counting_launches():
    """Yields a counter that ends up with the block's kernels and copies, by name."""
    launches = Counter()
    if not ON_GPU:
        before = _machines[-1].launches.copy()
        yield launches
        launches.update(_machines[-1].launches - before)
        return
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        yield launches
        torch.cuda.synchronize()
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    launches.update(event.name for event in on_device if not event.is_user_annotation)


def keep_busy():
    """Queues a second or two of work on the GPU. The event that this returns passes when that is done."""
    torch.cuda._sleep(3_000_000_000)
    event = torch.cuda.Event()
    event.record()
    return event


def assert_close(found, expected, rel=2e-7):
    found, expected = (torch.as_tensor(x, dtype=torch.float64).cpu() for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=rel, atol=0, equal_nan=True)


def parameter_with(gradient, device=DEVICE):
    parameter = torch.nn.Parameter(torch.ones_like(gradient, device=device))
    parameter.grad = gradient.to(device, copy=True)
    return parameter
