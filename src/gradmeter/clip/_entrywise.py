"""Clipping by value."""

import math

import torch

from .._format.keys import Globs
from .._plugins.views import GradientsView
from ._policy import ClipView, Limit, Policy, checked_limit, limit_at


class Value(Policy):
    """Clamps each entry to plus or minus `limit`."""

    def __init__(self, limit: Limit, *, match: Globs | None = None, exclude: Globs | None = None) -> None:
        super().__init__(match=match, exclude=exclude)
        self._limit = checked_limit(limit, "limit")

    def measure(self, step: GradientsView) -> None:
        chosen, scales = step._selection, step._step.scales
        limit = limit_at(self._limit, step.number, "limit")
        limits = torch.full((len(chosen.rows),), limit, dtype=torch.float64, device=chosen.table.device)
        self._limits = limits if scales is None else limits * chosen.of(scales)
        # The norms to come are measured first, so that they travel in the step's one all-reduce.
        gradients = step._gradients.reduced(chosen)
        squares = step._step.unscaled(gradients.clamped_norms(self._limits), chosen).square()
        self._sums = step.reduce.sum(torch.stack([squares, gradients.norms(math.inf) > self._limits]))

    def apply(self, step: ClipView) -> None:
        squares, exceeding = self._sums.value
        is_changed = step._is_accepted & (exceeding > 0)
        step._gradients.reduced(step._selection).clamp_(self._limits.where(is_changed, math.inf))
        step._changed_entries(squares, is_changed)
