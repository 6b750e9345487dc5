"""Undoes a step that can't be called off, because part of it may run before the gradients are complete."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from ..._layout import dtensor
from .wrappers import parameters_of


class Snapshot:
    """A copy of the weights and state of optimizers and their wrappers."""

    @torch.no_grad()
    def __init__(self, steppers: Sequence[Any]) -> None:
        parameters = {id(x): x for stepper in steppers for x in parameters_of(stepper)}
        self._weights = [(x, dtensor.local(x).detach().clone()) for x in parameters.values()]
        states = {id(x): x for stepper in steppers if isinstance(x := getattr(stepper, "state", None), dict)}
        groups = {id(group): group for stepper in steppers for group in stepper.param_groups}
        kept: dict[int, Any] = {**parameters, **groups, **{id(stepper): stepper for stepper in steppers}}
        self._states = [(state, copy.deepcopy(dict(state), kept)) for state in states.values()]
        self._groups = [(group, copy.deepcopy(_settings(group), kept)) for group in groups.values()]
        self._counters = [
            (stepper, name, value)
            for stepper in steppers
            for name, value in vars(stepper).items()
            if type(value) in (int, float)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, weights in self._weights:
            dtensor.local(parameter).copy_(weights)
        for state, saved in self._states:
            state.clear()
            state.update(saved)
        for group, saved in self._groups:
            for key in _settings(group):
                del group[key]
            group.update(saved)
        for stepper, name, value in self._counters:
            setattr(stepper, name, value)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """All but the rate, since a schedule goes on through a skipped step."""
    return {key: value for key, value in group.items() if key not in ("params", "lr")}
