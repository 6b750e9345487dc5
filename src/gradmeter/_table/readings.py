"""Where a step's numbers gather before they are copied to the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MICRO_BATCH_NORMS = "micro-batch norms"
"""A name in `Readings.checks`: the norm of each of this worker's micro-batches' gradients."""

KeysOf = Callable[[np.ndarray], Mapping[str, float]]


class Block(NamedTuple):
    """Some keys and their values."""

    keys: tuple[str, ...]
    values: Tensor
    keep: Tensor | None
    """Which of the keys exist on this step. It is applied after the copy to the host."""


@dataclass
class Readings:
    """A step's numbers, most of them still on the device."""

    blocks: list[Block] = field(default_factory=list)
    spectra: dict[str, Tensor] = field(default_factory=dict)
    checks: dict[str, Tensor] = field(default_factory=dict)
    """What the meter itself wants to see on the host, and no sink gets."""

    derived: list[tuple[Tensor, KeysOf]] = field(default_factory=list)

    def derive(self, values: Tensor, keys_of: KeysOf) -> None:
        """Adds keys that are worked out from `values` once those are on the host."""
        self.derived.append((_flat(values), keys_of))

    def add(self, keys: tuple[str, ...], values: Tensor, keep: Tensor | None = None) -> None:
        self.blocks.append(Block(keys, _flat(values), None if keep is None else _flat(keep)))

    def add_scalars(self, scalars: Mapping[str, Tensor | float]) -> None:
        tensors = {key: value for key, value in scalars.items() if isinstance(value, Tensor)}
        for key, value in tensors.items():
            self.add((key,), value)
        if numbers := {key: value for key, value in scalars.items() if key not in tensors}:
            self.add(tuple(numbers), torch.tensor(list(numbers.values()), dtype=torch.float64, device="cpu"))


def _flat(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.reshape(-1)
