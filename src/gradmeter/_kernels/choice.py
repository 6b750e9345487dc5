"""Which kernel takes which tensors."""

import functools
import os
import warnings
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from .reference import Reference

_MODULES = {"torch": None, "numba": ".numba_kernel", "triton": ".triton_kernel"}


class FastKernel(Protocol):
    """A kernel that reads plain, densely laid out, real tensors through their addresses."""

    def __call__(self, tensors: list[Tensor]) -> Reference: ...

    def handles(self, device: torch.device, dtype: torch.dtype) -> bool: ...


def fast_kernel(device: torch.device, dtype: torch.dtype) -> FastKernel | None:
    """The kernel to use in place of the reference, if there is one."""
    forced = os.environ.get("GRADMETER_KERNEL", "").strip().lower()
    if forced and forced not in _MODULES:
        raise ValueError(f"GRADMETER_KERNEL is {forced!r}; it can be {', '.join(_MODULES)} or unset")
    if forced == "torch":
        return None
    # Triton is no default until it has passed on a GPU. What a forced kernel can't take goes the usual way.
    for name in (forced, "numba" if device.type == "cpu" else ""):
        if name and (kernel := _load(name)) and kernel.handles(device, dtype):
            return kernel
    return None


@functools.cache
def _load(name: str) -> FastKernel | None:
    if (module := _MODULES[name]) is None:
        return None
    try:
        return import_module(module, __package__).Kernel
    except Exception as error:  # A broken install fails in many ways, and none should stop training.
        warnings.warn(
            f"gradmeter could not load its {name} kernel ({type(error).__name__}: {error}). "
            "It will use its torch kernel, which is as exact but slower.",
            stacklevel=2,
        )
        return None
