"""torch optimizers as a meter's source: which parameters they hold, and under what loss scale."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._kernels import move
from .._layout.entries import Entry, Model, find_entries
from .._plan import Plan
from .._plan.step import Owner
from . import loss_scale
from .hooks import StepHooks
from .source import Events, wrapped_by


class Optimizers:
    def __init__(self, model: Model, given: Any, scaler: Any) -> None:
        self.model = model
        self._optimizers, wrapped_scaler = _unwrap(given)
        self.scaler = loss_scale.checked(scaler if scaler is not None else wrapped_scaler)
        self._hooks: StepHooks | None = None

    def entries(self) -> list[Entry]:
        entries = find_entries(self.model)
        known = {id(entry.parameter) for entry in entries}
        held = self._by_parameter()
        if held and known.isdisjoint(held):
            raise ValueError(
                "None of the optimizer's parameters is in the model. Create the optimizer after the model is "
                "parallelised, and give attach that same model."
            )
        for number, group in enumerate(self._groups()):
            names = group.get("param_names") or [
                f"optimizer.{number}.{i}" for i in range(len(group["params"]))
            ]
            outside = ((name, found) for name, found in zip(names, group["params"]) if id(found) not in known)
            entries += [Entry.of(name, None, "", found) for name, found in outside]
        return entries

    def owners(self, plan: Plan) -> list[Owner | None] | None:
        held = self._by_parameter()
        if not all(entry.is_in_place() for entry in plan.known):
            _require_not_replaced(plan.known, self.model)
        if not held.keys() <= {id(entry.parameter) for entry in plan.known}:
            return None
        return [held.get(id(entry.parameter)) if entry else None for entry in plan.entries]

    def scales(self, plan: Plan, owners: list[Owner | None]) -> Tensor | None:
        handed = self._hooks.handed_to_scaler if self._hooks else {}
        found = [loss_scale.carried_by(handed.get(own, own), self.scaler) for own in self._optimizers]
        if self.scaler is None and all(scale is None for scale in found):
            return None
        one = torch.ones((), device=plan.device)
        scales = torch.stack([one if x is None else move(x, plan.device).reshape(()) for x in found]).double()
        numbers = {id(optimizer): number for number, optimizer in enumerate(self._optimizers)}
        return scales[
            plan.upload([numbers[id(owner.optimizer)] if owner else 0 for owner in owners], torch.int64)
        ]

    def learning_rates(self) -> list[Tensor | float | None]:
        return [group.get("lr") for group in self._groups()]

    def connect(self, events: Events) -> None:
        self._hooks = StepHooks(self._optimizers, self.scaler, events)

    def disconnect(self) -> None:
        if self._hooks:
            self._hooks.remove()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _by_parameter(self) -> dict[int, Owner]:
        held: dict[int, Owner] = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                held.update(dict.fromkeys(map(id, group["params"]), Owner(optimizer, group)))
        return held


def _unwrap(given: Any) -> tuple[list[Optimizer], Any]:
    """The optimizers inside lists and wrappers, and a wrapper's own scaler."""
    found: dict[int, Optimizer] = {}
    waiting, scaler = [given], None
    while waiting:
        item = waiting.pop(0)
        inner = item if isinstance(item, list | tuple) else getattr(item, "optimizers", None)
        if isinstance(inner, list | tuple):
            waiting[:0] = inner
        elif (inner := wrapped_by(item)) is not None:
            scaler = scaler or getattr(item, "scaler", None)
            waiting.insert(0, inner)
        elif isinstance(item, Optimizer):
            found[id(item)] = item
        else:
            raise TypeError(f"attach needs a torch optimizer or a list of them, not {type(item).__name__}")
    if not found:
        raise ValueError("attach was given an empty list of optimizers")
    return list(found.values()), scaler


def _require_not_replaced(entries: list[Entry], model: Model) -> None:
    current = {id(entry.parameter) for entry in find_entries(model)}
    for entry in entries:
        if entry.module is not None and id(entry.parameter) not in current:
            raise RuntimeError(
                f"The parameter {entry.name} was replaced after attach, so the meter would measure the old "
                "one. Call attach after parallelising, materialising and loading the model."
            )
