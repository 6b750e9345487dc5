"""The tensors that trackers can measure: gradients, updates, weights and optimizer state."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._kernels import blocks_of
from .._layout.entries import holder_of_state
from .._plan import Step
from .._plan.step import Owner
from ._source_names import BUILT_IN, UPDATES, StateCheck
from ._tracker import Setup

T = TypeVar("T")


class Lazy(NamedTuple):
    """`(new - old + decay * old) / scale`, worked out a part at a time so that no whole copy is made."""

    new: Tensor
    old: Tensor | None = None
    decay: Tensor | None = None
    scale: Tensor | None = None

    def at(self, index: Any) -> "Lazy":
        return self._replace(new=self.new[index], old=None if self.old is None else self.old[index])

    def blocks(self, size: int) -> Iterator["Lazy"]:
        olds = itertools.repeat(None) if self.old is None else blocks_of(self.old, size)
        return (self._replace(new=new, old=old) for new, old in zip(blocks_of(self.new, size), olds))

    def resolve(self) -> Tensor:
        if self.old is None and self.scale is None:
            return self.new
        found = self.new.to(torch.promote_types(self.new.dtype, torch.float32), copy=True)
        if self.old is not None:
            found -= self.old
            if self.decay is not None:
                found.addcmul_(self.old, self.decay.to(found.device))
        return found if self.scale is None else found.div_(self.scale.to(found.device))


class Sources:
    """Shows a tracker each source of its parameters, at the moment of the step at which that is right."""

    def __init__(self, names: Sequence[str], setup: Setup, rows: Sequence[int]) -> None:
        self._names, self._rows = names, rows
        self._check = StateCheck(names, setup.plan, setup.owners)

    def visit(
        self, step: Step, measure: Callable[[str, list[Lazy | None], list[bool]], T]
    ) -> Generator[None, Any, dict[str, T]]:
        """What `measure(source, pieces, counted)` gives for each. It yields while the optimizers step.

        A missing gradient is counted, as zeros. Missing optimizer state is not.
        """
        rows = [row if step.trained(row) else None for row in self._rows]
        had_gradient = [step.gradients.stored[row] is not None for row in self._rows]

        def take(source: str) -> T:
            if source in BUILT_IN:
                pairs = zip(rows, had_gradient)
                pieces = [None if row is None else _read(step, source, row, had) for row, had in pairs]
            else:
                pieces = [None if x is None else Lazy(x) for x in step.optimizer_state(source, rows)]
            counted = [x is not None for x in (rows if source == "grad" else pieces)]
            return measure(source, pieces, counted)

        found = {"grad": take("grad")} if "grad" in self._names else {}
        if any(name in UPDATES for name in self._names):
            _keep_old_weights(step, self._rows)
        yield None
        self._check.after_step(step)
        return found | {name: take(name) for name in self._names if name != "grad"}


def _keep_old_weights(step: Step, rows: Sequence[int]) -> None:
    for row in rows:
        if row not in step.old_weights and (entry := step.trained(row)):
            step.old_weights[row] = entry.weights().clone()


def _read(step: Step, source: str, row: int, had_gradient: bool) -> Lazy | None:
    """This rank's piece, if any, of a parameter that is being trained. `grad` comes before the step."""
    entry, owner = step.plan.entries[row], step.owners[row]
    assert entry and owner
    if source == "grad":
        gradient = step.gradients.settled[row]
        return (
            None
            if gradient is None
            else Lazy(gradient, scale=None if step.scales is None else step.scales[row])
        )
    if source == "param":
        return Lazy(entry.weights())
    decay = _decoupled_decay(owner) if source == "update_no_decay" and had_gradient else None
    return Lazy(
        entry.weights(), step.old_weights[row], None if decay is None else step.applied.double() * decay
    )


def _decoupled_decay(owner: Owner) -> Any:
    """`lr * weight_decay`, if the optimizer takes that share straight off the weights."""
    optimizer, group = holder_of_state(owner.optimizer), owner.group
    if not group.get("weight_decay") or group.get("lr") is None:
        return None
    settings = {**vars(optimizer), **optimizer.defaults, **group}
    switches = [
        settings[key] for key in ("decoupled_weight_decay", "adam_w_mode", "adamw_mode") if key in settings
    ]
    if switches:
        is_decoupled = switches[0]
    elif isinstance(optimizer, torch.optim.SGD):
        is_decoupled = not group["momentum"]
    else:  # These add the decay to the gradient. Muon, Scion, Lion, Adafactor and their like do not.
        kinds = (
            torch.optim.Adagrad,
            torch.optim.Adadelta,
            torch.optim.Adamax,
            torch.optim.RMSprop,
            torch.optim.ASGD,
        )
        is_decoupled = not isinstance(optimizer, kinds)
    return group["lr"] * group["weight_decay"] if is_decoupled else None
