"""The tensors that trackers can measure: gradients, updates, weights and optimizer state."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import blocks_of
from .._layout.params import holder_of_state
from .._plugins.views import GradientsView
from .._table import OptimizerGroup
from ._source_names import UPDATES, StateCheck
from ._views import TrackerSetup, UpdateView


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


class Source(NamedTuple):
    """This rank's shards of one source, for each chosen parameter."""

    name: str
    shards: list[Lazy | None]
    counted: list[bool]
    """A missing gradient is counted, as zeros. Missing optimizer state is not."""


class Sources:
    """Reads the sources that a tracker's `of=` names, each in the phase that has it."""

    def __init__(self, names: Sequence[str], setup: TrackerSetup) -> None:
        self._names, self._check = names, StateCheck(names, setup)
        if any(name in UPDATES for name in names):
            setup.keep_old_weights()

    def on_gradients(self, view: GradientsView) -> Iterator[Source]:
        if "grad" in self._names:
            step, chosen, reduced = view._step, view._selection, view._gradients.shards.reduced
            shards = [
                None if (x := reduced[row]) is None else Lazy(x, scale=_at(step.scales, row))
                for row in chosen.rows
            ]
            yield Source("grad", shards, step.is_trained[chosen.host_index].tolist())

    def on_update(self, view: UpdateView) -> Iterator[Source]:
        self._check.after_update(view._step.groups)
        for name in self._names:
            if name != "grad":
                shards = _read(view, name)
                yield Source(name, shards, [shard is not None for shard in shards])


def _at(values: Tensor | None, row: int) -> Tensor | None:
    return None if values is None else values[row]


def _read(view: UpdateView, name: str) -> list[Lazy | None]:
    step, chosen, old = view._step, view._selection, view._old or {}
    if name not in ("param", *UPDATES):
        return [None if state is None else Lazy(state) for state in step.optimizer_state(name, chosen)]
    decays: dict[int, Tensor | None] = {}  # By parameter group.
    shards: list[Lazy | None] = []
    for row, param in zip(chosen.rows, step.trained(chosen)):
        held = step.groups[row]
        if param is None or held is None:
            shards.append(None)
        elif name == "param":
            shards.append(Lazy(param.weights()))
        elif name == "update" or not step.has_gradient[row]:
            shards.append(Lazy(param.weights(), old[row]))
        else:
            if id(held) not in decays:
                decay = _decoupled_decay(held)
                decays[id(held)] = None if decay is None else view._totals.is_applied.double() * decay
            shards.append(Lazy(param.weights(), old[row], decays[id(held)]))
    return shards


def _decoupled_decay(held: OptimizerGroup) -> Any:
    """`lr * weight_decay`, if the optimizer takes that share straight off the weights."""
    optimizer, group = holder_of_state(held.optimizer), held.group
    if not group.get("weight_decay") or group.get("lr") is None:
        return None
    settings = {**vars(optimizer), **getattr(optimizer, "defaults", {}), **group}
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
