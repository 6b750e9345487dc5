"""The interface of all policies, and the plain one."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._collectives import from_lanes, to_lanes
from .._format.keys import Globs
from .._kernels import combine
from .._norms import clip_factor
from .._plan import Plan, Selector, Step
from .._state import State, choose

Limit = float | Callable[[int], float]


class Share:
    """The rows of a plan that one policy clips."""

    def __init__(self, plan: Plan, rows: list[int]) -> None:
        self.plan, self.rows = plan, rows
        self.names = [plan.names[row] for row in rows]
        self.prepared: Any = None
        """Whatever the policy works out once for this plan."""
        self.index: Tensor | slice = (
            slice(None) if len(rows) == len(plan.names) else plan.upload(rows, torch.int64)
        )


class Merged(NamedTuple):
    tables: list[Tensor]
    accepted: Tensor
    """False on a step that is skipped."""


class Outcome(NamedTuple):
    norms: Tensor
    """Each tensor's 2-norm after clipping."""
    scaled: Tensor
    state: State


Run = Generator[list[Tensor], Merged, Outcome]


class Policy(Selector):
    """A rule and its constants. State is passed in and out, so one object can serve many meters."""

    def _start(self, share: Share) -> State:
        return {}

    def _run(self, step: Step, share: Share, state: State) -> Run:
        """Yields, once, the tables to be summed in the step's all-reduce. Gradients change only after it."""
        raise NotImplementedError


class Rescaling(Policy):
    """A policy that multiplies whole tensors."""

    def _rescale(
        self, step: Step, share: Share, accepted: Tensor, factors: Tensor, new: State, old: State
    ) -> Outcome:
        norms = step.norms[share.index]
        accepted = accepted & norms.isfinite().all()
        factors = torch.where(accepted, factors, 1.0)
        step.stored(share.rows).scale_(factors)
        return Outcome(norms * factors, (factors < 1).expand_as(norms), choose(accepted, new, old))


class Fixed(Rescaling):
    """Scales gradients so that their joint norm is at most `max_norm`, as `clip_grad_norm_` does."""

    def __init__(
        self,
        max_norm: Limit,
        norm_type: float | str = 2.0,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(match, exclude)
        self._max_norm = checked_limit(max_norm, "max_norm")
        self._norm_type = _checks.norm_order(norm_type)

    def _run(self, step: Step, share: Share, state: State) -> Run:
        limit, p, plan = limit_at(self._max_norm, step, "max_norm"), self._norm_type, step.plan
        if p == 2:
            _, accepted = yield []
            norm = combine(step.norms[share.index], 2)
        else:
            own = step.unscaled(step.settled(share.rows).norms(p), share.index)
            weights = (plan.pieces / plan.holders)[share.index].pow(1 / p)
            (lanes,), accepted = yield [to_lanes(combine(own * weights, p), p, plan.team)]
            norm = from_lanes(lanes, p)
        return self._rescale(step, share, accepted, clip_factor(norm, limit), state, state)


def changed_in_place(step: Step, share: Share, squares: Tensor, scaled: Tensor, state: State) -> Outcome:
    """The outcome for a policy that changed the settled gradients, and summed their coming squares."""
    step.gradients.write_back(share.rows, scaled)
    after = (squares / step.plan.copies(step.present)[share.index]).sqrt()
    return Outcome(torch.where(scaled, after, step.norms[share.index]), scaled, state)


def checked_limit(limit: Limit, name: str) -> Limit:
    return limit if callable(limit) else _checks.limit(limit, name)


def limit_at(limit: Limit, step: Step, name: str) -> float:
    return _checks.limit(limit(step.number), f"{name} at step {step.number}") if callable(limit) else limit
