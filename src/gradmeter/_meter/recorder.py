"""The numbers that the user adds to the coming step."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _checks
from .._format.keys import SOURCES, parse


class Recorder:
    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, scalars: dict[str, Any]) -> None:
        checked = {key: _scalar(key, value) for key, value in scalars.items()}
        for key, value in checked.items():
            total, count = self._totals.get(key, (0.0, 0))
            self._totals[key] = total + value, count + 1

    def means(self) -> dict[str, Tensor | float]:
        return {key: total / count if count > 1 else total for key, (total, count) in self._totals.items()}

    def clear(self) -> None:
        self._totals.clear()


def _scalar(key: str, value: Any) -> Tensor | float:
    if "/" in key and parse(key).source in SOURCES:
        raise ValueError(
            f"{key!r} can't be recorded: keys that start with {parse(key).source}/ are gradmeter's"
        )
    if not isinstance(value, Tensor):
        return float(value) if isinstance(value, bool) else _checks.number(value, f"The recorded {key}")
    if value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"The recorded {key} must be one real number, not {value.dtype} of {tuple(value.shape)}"
        )
    value = value.detach()
    return (value.full_tensor() if isinstance(value, DTensor) else value).reshape(()).to(torch.float64)
