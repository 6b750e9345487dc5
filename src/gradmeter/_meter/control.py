"""The part of a step that decides: one all-reduce, then the skip rule and the clip policies."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from .. import _state
from .._collectives import sum_over
from .._kernels import combine, move
from .._plan import Plan, Step
from ..clip._policy import Merged, Outcome, Policy, Share
from ..skip import NonFinite


class Control:
    def __init__(self, plan: Plan, policies: list[Policy], rule: NonFinite | None) -> None:
        self.policies, self.rule = policies, rule
        self.shares = [Share(plan, policy._select(plan.names)) for policy in policies]
        _require_disjoint(policies, self.shares)
        self.clip_states = [policy._start(share) for policy, share in zip(policies, self.shares)]
        self.skip_state = (
            {**rule._start(plan.device), **_state.zeros(plan.device, total_count=())} if rule else {}
        )
        self._norm_keys = plan.keys("grad/norm")

    def run(self, step: Step, loss: Tensor | float | None) -> Tensor | None:
        """Fills in the step's merged norms, clips its gradients, and returns whether to skip it."""
        plan = step.plan
        flags = plan.upload(
            [[piece is not None for piece in step.raw.tensors], [owner is not None for owner in step.owners]]
        )
        tables = [step.unscaled(step.local_norms()).square() * plan.pieces, flags, _loss_table(loss, plan)]
        parts = zip(self.policies, self.shares, self.clip_states)
        runs = [policy._run(step, share, state) for policy, share, state in parts]
        asked = [next(run) for run in runs]
        merged = iter(sum_over([*tables, *(table for some in asked for table in some)], plan.team))

        squares, (step.present, covered), (losses, givers) = next(merged), next(merged), next(merged)
        step.norms, step.covered = (squares / plan.copies(step.present)).sqrt(), covered > 0
        step.norm = combine(step.norms, 2)
        values, given = torch.stack([step.norm, losses / givers]), torch.stack([givers >= 0, givers > 0])
        step.readings.add(("grad/norm", "loss"), values, given)

        skip = self._decide_skip(step, values, given)
        accepted = given[0] if skip is None else ~skip
        step.applied = accepted if step.scales is None else accepted & step.norm.isfinite()
        replies = [Merged([next(merged) for _ in some], accepted) for some in asked]
        if outcomes := [_result(run, reply) for run, reply in zip(runs, replies)]:
            self.clip_states = [outcome.state for outcome in outcomes]
            self._report_clip(step, outcomes)
        step.readings.add(self._norm_keys, step.norms, step.covered)
        return skip

    def _decide_skip(self, step: Step, values: Tensor, given: Tensor) -> Tensor | None:
        if self.rule is None:
            return None
        skip, state = self.rule._decide(values, given, self.skip_state)
        self.skip_state = {**state, "total_count": self.skip_state["total_count"] + skip}
        step.readings.add(("skip/skipped", "skip/total"), torch.stack([skip, self.skip_state["total_count"]]))
        return skip

    def _report_clip(self, step: Step, outcomes: list[Outcome]) -> None:
        norms, scaled = step.norms.clone(), torch.zeros_like(step.covered)
        for share, outcome in zip(self.shares, outcomes):
            norms[share.index], scaled[share.index] = outcome.norms, outcome.scaled
        after, present = combine(norms, 2), step.present > 0
        factor = torch.where(step.norm == 0, 0.0, after / step.norm)
        fraction = (scaled & present).sum(dtype=torch.float64) / present.sum().clamp(min=1)
        step.readings.add(
            ("clip/norm_after", "clip/factor", "clip/fraction"), torch.stack([after, factor, fraction])
        )


def _result(run: Generator[Any, Merged, Outcome], reply: Merged) -> Outcome:
    try:
        run.send(reply)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A policy yields once")


def _loss_table(loss: Tensor | float | None, plan: Plan) -> Tensor:
    """This rank's loss, and 1 if it has one."""
    if isinstance(loss, Tensor):
        return torch.nn.functional.pad(move(loss, plan.device)[None], (0, 1), value=1.0)
    return plan.upload([0.0, 0.0] if loss is None else [loss, 1.0])


def _require_disjoint(policies: list[Policy], shares: list[Share]) -> None:
    taken: dict[str, Policy] = {}
    for policy, share in zip(policies, shares):
        for name in share.names:
            if name in taken:
                raise ValueError(
                    f"The policies {taken[name]!r} and {policy!r} overlap: both would clip {name}. "
                    "Keep them apart with match= and exclude=."
                )
            taken[name] = policy
