"""Runs every operation of a fast kernel on a few small tensors, and compares it with the reference."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .reference import Reference
from .uploads import upload

# The start and shape of each tensor in one buffer. The first is aligned and fills its blocks. The others
# start at odd places and have ragged tails. What lies between them must be neither read nor written.
_PLACES = [(0, (2, 1024)), (2053, (3, 347)), (3099, (1, 1)), (3103, (1, 4))]
_ROWS = sum(shape[0] for _, shape in _PLACES)
_LENGTH = 65_544  # More than one chunk.

Kernel = Callable[[list[Tensor], list[int]], Reference]


@torch.no_grad()
def run(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """Raises if the kernel does not compile, launch or agree. It waits for the device."""
    found, expected = _results(kernel, device, dtype), _results(Reference, torch.device("cpu"), dtype)
    for name, values in expected.items():
        # What is written or copied must have the very same bits. Sums depend on their order.
        tolerance = 0.0 if name.endswith("_") or name in ("clone", "entries") else 1e-9
        if not torch.allclose(found[name].cpu(), values, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise ArithmeticError(f"its {name} differs from the torch kernel's")


def _results(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    def views(buffer: Tensor) -> list[Tensor]:
        return [buffer[start : start + math.prod(shape)].view(shape) for start, shape in _PLACES]

    values = np.random.default_rng(0).normal(size=(2, _LENGTH))  # Torch's generators are the user's.
    values[:, ::7] = 0
    values[0, _PLACES[-1][0] :][:2] = math.nan, -math.inf
    new, old = upload(values, device, dtype)
    tensors = views(new)
    own = kernel(tensors, [tensor.numel() for tensor in tensors])
    indices = upload([[2047, 1], [1040, 0], [0, 0], [3, 2]], device, torch.int64)
    limits, decays = upload([[0.3, 1, 2, 0.7], [0.5, 0.25, 0, 2]], device)
    results = {f"{p}-norm": own.norms(p) for p in (1, 2, 3, math.inf)} | {
        "clamped_norms": own.clamped_norms(limits),
        "stats": own.stats(),
        "update_stats": own.update_stats(views(old), None),
        "update_stats with decay": own.update_stats(views(old), decays),
        "row_norms": own.row_norms(),
        "entries": own.entries(indices),
        "norms_and_entries": own.norms_and_entries(indices),
        "clone": torch.cat([copy.flatten() for copy in own.clone()]),
    }
    long = kernel([old], [_LENGTH])
    results |= {"2-norm of two chunks": long.norms(2), "stats of two chunks": long.stats()}
    own.scale_(limits)
    results["scale_"] = new.clone()
    own.scale_rows_(upload(np.linspace(0.1, 1, _ROWS), device))
    results["scale_rows_"] = new.clone()
    own.clamp_(limits / 4)
    return results | {"clamp_": new}
