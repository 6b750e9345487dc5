"""Triton is the default on a GPU only once it has passed its trial there."""

import sys
import warnings

import pytest
import torch

import gradmeter
from gradmeter._kernels import TensorBatch, choice, constant, trial, triton_kernel
from gradmeter._kernels.reference import Reference
from tests.gpu.device import ON_GPU
from tests.gpu.stand_in import simulated_cuda

pytestmark = pytest.mark.skipif(ON_GPU, reason="for the stand-in")
GPU = torch.device("cuda", 1)


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.delenv("GRADMETER_KERNEL", raising=False)
    with simulated_cuda(tried=False) as machine:
        yield machine


def chosen(dtype=torch.float32, device=GPU):
    ((_, kernel),) = TensorBatch([torch.ones(2, dtype=dtype, device=device)], device)._parts
    return type(kernel)


def test_each_device_and_dtype_is_tried_once(untried, monkeypatch):
    tried = []
    monkeypatch.setattr(trial, "run", lambda kernel, device, dtype: tried.append((device.index, dtype)))
    found = {chosen(), chosen(), chosen(torch.bfloat16), chosen(device=torch.device("cuda", 2))}
    assert found == {triton_kernel.Kernel}
    assert tried == [(1, torch.float32), (1, torch.bfloat16), (2, torch.float32)]
    assert chosen(torch.complex64) is Reference


def fails_to_compile(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    "fault", ["differs from the torch kernel", "C compiler", "could not load its triton"]
)
def test_a_kernel_that_fails_warns_once_and_gives_way(untried, monkeypatch, fault):
    # Outside Triton's interpreter, the stand-in's launches give wrong numbers.
    if "compiler" in fault:
        monkeypatch.setattr(triton_kernel, "launch", fails_to_compile)
    if "load" in fault:
        monkeypatch.setitem(sys.modules, triton_kernel.__name__, None)
    state = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float32, torch.bfloat16, torch.float32):
            assert gradmeter.get_total_norm(torch.tensor([3, 4], dtype=dtype, device=GPU)).item() == 5
    assert [fault in str(warning.message) for warning in caught] == [True]
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.undo()


@pytest.mark.parametrize("operation", ["scale_", "clamp_", "scale_rows_"])
def test_the_trial_sees_a_write_past_a_tensors_end(operation):
    def overrun(self, values):
        getattr(Reference, operation)(self, values)
        self.tensors[2].as_strided((2,), (1,))[1] += 1

    trial.run(Reference, torch.device("cpu"), torch.bfloat16)
    with pytest.raises(ArithmeticError, match=f"its {operation} differs"):
        trial.run(
            type("Overrunning", (Reference,), {operation: overrun}), torch.device("cpu"), torch.bfloat16
        )


def test_a_capture_or_a_full_device_puts_the_trial_off(untried, monkeypatch):
    outcomes = [torch.OutOfMemoryError(), None]

    def run(*_):
        if error := outcomes.pop(0):
            raise error

    monkeypatch.setattr(trial, "run", run)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert chosen() is Reference
    assert [chosen(), chosen()] == [Reference, triton_kernel.Kernel]


def test_the_torch_kernel_can_be_forced_and_then_nothing_is_tried(untried, monkeypatch):
    monkeypatch.setenv("GRADMETER_KERNEL", "torch")
    assert chosen() is Reference and not choice._loaded


def test_each_stream_uploads_a_table_once_and_a_graph_uploads_none(untried):
    first = constant([1, 2], GPU)
    with torch.cuda.stream(torch.cuda.Stream()):
        other = constant([1, 2], GPU)
    assert constant([1, 2], GPU) is first is not other and untried.uploads == 2
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert constant([1, 2], GPU) is first
        with pytest.raises(RuntimeError, match="once before the capture"):
            constant([1, 3], GPU)
