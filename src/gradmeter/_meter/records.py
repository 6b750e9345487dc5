"""Merges the keys of `reduce=`, and the loss, over ranks in the step's all-reduce."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .._kernels import move
from .._reduce import Reducer
from .._table import ParamTable
from .recorder import Recorded

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


class MergedRecords:
    """One step's recorded values on their way. Ranks that did not record a key have no say in it."""

    def __init__(
        self,
        recorded: Recorded,
        reductions: Mapping[str, str],
        table: ParamTable,
        reduce: Reducer,
        squares: Tensor,
    ) -> None:
        self.keys, self._reductions = tuple(reductions), list(reductions.values())
        self.local = {key: value for key, value in recorded.values.items() if key not in reductions}
        """The other keys, which stay as this rank recorded them."""
        values = [
            _on(table.device, recorded.values.get(key, _NEUTRAL[how])) for key, how in reductions.items()
        ]
        given = table.flags([key in recorded.values for key in self.keys])
        if recorded.is_loss_in_doubt:
            # A loss that is not finite, then `zero_grad`, then a finite gradient: that batch was abandoned.
            is_kept = values[0].isfinite() | ~squares.sum().isfinite()
            values[0] = values[0].where(is_kept, _NEUTRAL[self._reductions[0]])
            given = torch.cat([is_kept[None], given[1:]])
        merges = {"mean": reduce.sum, "sum": reduce.sum, "max": reduce.max, "min": reduce.min}
        self._values = [merges[how](value, "ranks") for value, how in zip(values, self._reductions)]
        self._givers = reduce.sum(given, over="ranks")

    def read(self) -> tuple[list[Tensor], Tensor]:
        """Each key's value, with the loss first, and whether any rank gave it."""
        givers = self._givers.value
        values = [
            own.value / givers[position] if how == "mean" else own.value
            for position, (own, how) in enumerate(zip(self._values, self._reductions))
        ]
        return values, givers > 0


def _on(device: torch.device, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return move(value, device)
    return torch.full((), value, dtype=torch.float64, device=device)
