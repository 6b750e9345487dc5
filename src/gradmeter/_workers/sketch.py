"""A seeded linear map from any number of entries to a fixed few, which keeps inner products nearly true."""

import copy
import functools
import random

import torch
from torch import Tensor

from .._kernels import blocks_of, move

SIZE = 65_521
"""The error of a cosine is about 1/√SIZE. It is prime so that no tensor's rows line up with it."""

_ROWS = 32
_ROW_SHIFT = 1009
_CHOICES = 1 << 18


@functools.cache
def _signs(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    count = _CHOICES + _ROWS * _ROW_SHIFT + SIZE
    return move(torch.randint(2, (count,), generator=generator, device="cpu") * 2.0 - 1, device).float()


class Sketch:
    """Adds entry i to slot i mod SIZE with a random sign. Up to SIZE entries, it is exact."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each tensor is added on its own device. Under CPU offload, a copy to `device` would stall backward.
        self._slots: dict[torch.device, Tensor] = {}

    def add(self, tensor: Tensor, start: int, weight: Tensor | float) -> None:
        """Adds `weight` times the tensor, as the entries from `start` on."""
        signs, draw = _signs(tensor.device), random.Random(start)
        if tensor.device not in self._slots:
            # Twice as long, so that a stretch which wraps round is still one slice.
            self._slots[tensor.device] = torch.zeros(2 * SIZE, dtype=torch.float64, device=tensor.device)
        slots = self._slots[tensor.device]
        weight = move(weight, tensor.device) if isinstance(weight, Tensor) else weight
        for block in blocks_of(tensor, _ROWS * SIZE):
            flat = block.reshape(-1)
            whole = len(flat) - len(flat) % SIZE
            for rows in (flat[:whole].view(-1, SIZE), flat[whole:][None]):
                if rows.numel():
                    own = signs.as_strided(rows.shape, (_ROW_SHIFT, 1), draw.randrange(_CHOICES))
                    total = (rows * own).sum(0).double() * weight
                    slots[start % SIZE :][: len(total)] += total
            start += len(flat)

    def copy(self) -> "Sketch":
        other = copy.copy(self)
        other._slots = {device: slots.clone() for device, slots in self._slots.items()}
        return other

    def vector(self) -> Tensor:
        parts = (move(slots.view(2, SIZE).sum(0), self._device) for slots in self._slots.values())
        return sum(parts, torch.zeros(SIZE, dtype=torch.float64, device=self._device))


def as_real(tensor: Tensor) -> Tensor:
    dense = tensor.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
