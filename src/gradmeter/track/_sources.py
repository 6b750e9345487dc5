"""The tensors that trackers can measure: gradients, updates, weights and optimizer state."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import TensorBatch, constant, move, upload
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

    def resolve(self) -> Tensor:
        if self.old is None and self.scale is None:
            return self.new
        found = self.new.to(torch.promote_types(self.new.dtype, torch.float32), copy=True)
        if self.old is not None:
            found -= self.old
            if self.decay is not None:
                found.addcmul_(self.old, move(self.decay, found.device))
        return found if self.scale is None else found.div_(move(self.scale, found.device))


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

    def stats_on_update(self, view: UpdateView) -> Iterator[tuple[str, Tensor, list[bool]]]:
        """For each source of `on_update`, its shards' statistics and which of them exist.

        One read of the old and the new weights gives those of the weights and of both kinds of update.
        """
        self._check.after_update(view._step.groups)
        step, chosen, device = view._step, view._selection, view._step.table.device
        names = [name for name in self._names if name != "grad"]
        together: dict[str, Tensor] = {}
        if any(name in UPDATES for name in names):
            weights = _weights(view)
            decays = _decays(view) if "update_no_decay" in names else None
            tables = TensorBatch(weights, device).update_stats(_old_weights(view), decays)
            together = dict(zip(("param", "update", "update_no_decay"), tables))
        for name in names:
            if name in together:
                yield name, together[name], [shard is not None for shard in weights]
            else:
                shards = _weights(view) if name == "param" else step.optimizer_state(name, chosen)
                yield name, TensorBatch(shards, device).stats(), [shard is not None for shard in shards]


def _at(values: Tensor | None, row: int) -> Tensor | None:
    return None if values is None else values[row]


def _read(view: UpdateView, name: str) -> list[Lazy | None]:
    if name not in UPDATES:
        shards = _weights(view) if name == "param" else view._step.optimizer_state(name, view._selection)
        return [None if shard is None else Lazy(shard) for shard in shards]
    decays = _decays(view) if name == "update_no_decay" else None
    return [
        None if new is None else Lazy(new, old, _at(decays, position))
        for position, (new, old) in enumerate(zip(_weights(view), _old_weights(view)))
    ]


def _weights(view: UpdateView) -> list[Tensor | None]:
    return [param.weights() if param else None for param in view._step.trained(view._selection)]


def _old_weights(view: UpdateView) -> list[Tensor | None]:
    return list(map((view._old or {}).get, view._selection.rows))


def _decays(view: UpdateView) -> Tensor:
    """For each chosen parameter, the share of its weights that this step's decoupled decay took off."""
    step, device = view._step, view._step.table.device
    groups = [step.groups[row] if step.has_gradient[row] else None for row in view._selection.rows]
    distinct = {id(group): group for group in groups}
    rates = {key: decoupled_decay(group) if group else None for key, group in distinct.items()}
    # A capturable optimizer's learning rate is a tensor on the device.
    tensors = {key: rate for key, rate in rates.items() if isinstance(rate, Tensor)}
    numbers = {key: rate or 0.0 for key, rate in rates.items() if key not in tensors}
    parts = [move(rate, device).double().reshape(1) for rate in tensors.values()]
    table = torch.cat([*parts, upload(list(numbers.values()), device)])
    places = {key: place for place, key in enumerate([*tensors, *numbers])}
    index = constant([places[id(group)] for group in groups], device, torch.int64)
    return table[index] * view._totals.is_applied


def decoupled_decay(held: OptimizerGroup) -> Any:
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
