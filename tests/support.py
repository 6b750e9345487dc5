"""Float64 oracles, and small helpers that many tests share."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def with_grad(values, dtype=torch.float32):
    """A parameter of zeros whose gradient is `values`, which may be a DTensor."""
    gradient = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=dtype)
    parameter = nn.Parameter(torch.zeros_like(gradient, layout=torch.strided))
    parameter.grad = gradient
    return parameter


def holding(**parameters):
    module = nn.Module()
    for name, parameter in parameters.items():
        module.register_parameter(name, parameter)
    return module


class Idle(torch.optim.Optimizer):
    """Leaves weights and gradients alone, so that a test sees only what the meter did."""

    def __init__(self, parameters):
        super().__init__(parameters, {"betas": (0.9, 0.95)})

    def step(self):
        pass


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def wide(tensor):
    return tensor.to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def oracle_norm(tensors, p=2.0):
    sizes = [wide(tensor).abs().flatten() for tensor in tensors if tensor is not None]
    entries = torch.cat([torch.zeros(1, dtype=torch.float64), *sizes])
    largest = entries.max().item()
    if p == math.inf or not 0 < largest < math.inf:
        return largest
    return largest * (entries / largest).pow(p).sum().item() ** (1 / p)


def close(expected, rel=2e-7, abs=0.0):
    return pytest.approx(expected, rel=rel, abs=abs, nan_ok=True)


class _WaitingOperators(TorchDispatchMode):
    NAMES = frozenset(
        {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "unique_dim"}
        | {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "bincount", "segment_reduce"}
    )

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = function.overloadpacket.__name__
        is_masked = name.startswith("index") and isinstance(args[1], list | tuple)
        if name in self.NAMES or (
            is_masked and any(x is not None and x.dtype == torch.bool for x in args[1])
        ):
            self.reads.append(name)
        return function(*args, **(kwargs or {}))


class _ListIndexing(TorchFunctionMode):
    """A mode, because patching `__getitem__` would make torch take every tensor for a sequence ever after."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") == "__getitem__" and isinstance(args[1], list):
            self.reads.append("list index")
        return function(*args, **(kwargs or {}))


def _noting(name, reads):
    original = getattr(torch.Tensor, name)

    def method(self, *args, **kwargs):
        reads.append(name)
        return original(self, *args, **kwargs)

    return mock.patch.object(torch.Tensor, name, method)


@contextmanager
def host_reads():
    """Yields a list of the calls that would have waited for an accelerator."""
    reads = []
    with ExitStack() as patches, _ListIndexing(reads), _WaitingOperators(reads):
        for name in ("tolist", "numpy", "cpu", "__array__"):
            patches.enter_context(_noting(name, reads))
        yield reads
