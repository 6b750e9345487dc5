"""Clipping by value."""

import math

from .._format.keys import Globs
from .._plan import Step
from .._state import State
from ._policy import Limit, Policy, Run, Share, changed_in_place, checked_limit, limit_at


class Value(Policy):
    """Clamps each entry to plus or minus `limit`."""

    def __init__(self, limit: Limit, *, match: Globs | None = None, exclude: Globs | None = None) -> None:
        super().__init__(match, exclude)
        self._limit = checked_limit(limit, "limit")

    def _run(self, step: Step, share: Share, state: State) -> Run:
        plan, index, pieces = step.plan, share.index, step.settled(share.rows)
        limits = plan.upload([limit_at(self._limit, step, "limit")] * len(share.rows))
        if step.scales is not None:
            limits = limits * step.scales[index]
        # The norms to come are measured first, so that they travel in the step's one all-reduce.
        squares = step.unscaled(pieces.clamped_norms(limits), index).square() * plan.pieces[index]
        (squares, exceeding), accepted = yield [squares, (pieces.norms(math.inf) > limits).double()]
        scaled = accepted & step.norms[index].isfinite().all() & (exceeding > 0)
        pieces.clamp_(limits.where(scaled, math.inf))
        return changed_in_place(step, share, squares, scaled, state)
