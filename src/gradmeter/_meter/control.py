"""The skip rule and the clip policies of a meter, with their state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import combine
from .._plugins.state import State, zeros
from .._plugins.views import GradientsView, Setup, Totals
from .._reduce import AllReduces
from .._table import Gradients, ParamTable, Selection, Step
from ..clip._policy import ClipView, Policy
from ..skip import NonFinite

_CLIP_KEYS = ("clip/norm_after", "clip/factor", "clip/fraction")


class Clipper(NamedTuple):
    """A policy at work on one table."""

    policy: Policy
    selection: Selection
    state: State


class Control:
    """Decides, on the device and alike on every rank, whether a step is taken and how it is clipped."""

    def __init__(self, table: ParamTable, policies: list[Policy], rule: NonFinite | None) -> None:
        self.rule = rule
        selections = [policy._select(table) for policy in policies]
        _require_disjoint(policies, selections)
        self.clippers = [_start(policy, selection) for policy, selection in zip(policies, selections)]
        made = {**rule._setup(), **zeros(total_count=())} if rule else {}
        self.skip_state = State(made, (), table.device, repr(rule), least=-torch.inf)
        self.states = [*(clipper.state for clipper in self.clippers), self.skip_state]

    def measure(self, step: Step, gradients: Gradients, all_reduces: AllReduces) -> None:
        """Lets the policies add to the step's all-reduce."""
        for policy, selection, _ in self.clippers:
            policy.measure(view := GradientsView(step, selection, all_reduces, gradients))
            view._require_unchanged(policy)

    @contextmanager
    def changing_state(self) -> Iterator[None]:
        """A block whose changes to the state `swap_state` can undo, and an error in which does."""
        for state in self.states:
            state.begin()
        try:
            yield
        except BaseException:
            self.swap_state()
            raise

    def swap_state(self) -> None:
        for state in self.states:
            state.swap()

    def decide_skip(self, step: Step, values: Tensor, given: Tensor) -> Tensor | None:
        """`values` are the norm and the loss, where `given` says so."""
        if self.rule is None:
            return None
        skip = self.rule._decide(values, given, self.skip_state.tensors)
        total = self.skip_state.tensors["total_count"].add_(skip)
        step.readings.add(("skip/skipped", "skip/total"), torch.stack([skip, total]))
        return skip

    def clip(self, step: Step, gradients: Gradients, totals: Totals, is_taken: Tensor | None) -> None:
        views = []
        for policy, selection, state in self.clippers:
            policy.apply(view := ClipView(step, selection, gradients, totals, is_taken, state.tensors))
            state.commit(view._is_accepted)
            views.append(view)
        if views:
            step.readings.add(_CLIP_KEYS, _summary(views, totals))


def _start(policy: Policy, selection: Selection) -> Clipper:
    policy = copy.copy(policy)
    made = policy.setup(Setup(selection))
    state = State(made, selection.names, selection.table.device, repr(policy), policy._least_state)
    return Clipper(policy, selection, state)


def _summary(views: list[ClipView], totals: Totals) -> Tensor:
    """The values of `_CLIP_KEYS`."""
    first = views[0]
    if first._selection.is_everything and first._is_changed is not None:
        norms, is_changed = first._norms_after, first._is_changed
    else:
        norms, is_changed = totals.norms.clone(), torch.zeros_like(totals.has_gradient)
        for view in views:
            if view._is_changed is not None:
                norms[view._selection.index] = view._norms_after
                is_changed[view._selection.index] = view._is_changed
    norm_after = combine(norms, 2)
    factor = (norm_after / totals.norm).where(totals.norm != 0, 1.0)
    changed_count = (is_changed & totals.has_gradient).sum(dtype=torch.float64)
    return torch.stack([norm_after, factor, changed_count / totals.has_gradient.sum().clamp(min=1)])


def _require_disjoint(policies: list[Policy], selections: list[Selection]) -> None:
    taken: dict[str, Policy] = {}
    for policy, selection in zip(policies, selections):
        for name in selection.names:
            if name in taken:
                raise ValueError(
                    f"The policies {taken[name]!r} and {policy!r} overlap: both would clip {name}. "
                    "Keep them apart with match= and exclude=."
                )
            taken[name] = policy
