"""The tensors that trackers can measure: gradients, updates, weights and optimizer state."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._collectives import distinct
from .._kernels import blocks_of
from .._layout.entries import holder_of_state
from .._plan import Plan, Step
from .._plan.step import Owner

UPDATES = ("update", "update_no_decay")
_BUILT_IN = ("grad", *UPDATES, "param")
_SLIPS = {
    "grads",
    "gradient",
    "gradients",
    "updates",
    "params",
    "parameter",
    "parameters",
    "weight",
    "weights",
}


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


def checked_sources(of: str | Iterable[str]) -> tuple[str, ...]:
    sources = tuple(dict.fromkeys(of)) if isinstance(of, Iterable) and not isinstance(of, str) else (of,)
    for source in sources or ("",):
        if not isinstance(source, str) or not source or "/" in source or source.lower() in _SLIPS:
            raise ValueError(_unknown(source, "an optimizer's state, such as exp_avg"))
    return sources


class StateCheck:
    """Raises on every rank if a source is neither built in nor a key of any optimizer's state.

    torch's own optimizers are tried out at set-up. Others show their keys only once they have stepped.
    """

    def __init__(self, sources: Sequence[str], plan: Plan, owners: Sequence[Owner | None]) -> None:
        self._plan, self._unseen = plan, [source for source in sources if source not in _BUILT_IN]
        self._check(owners, _keys_in_advance)

    def after_step(self, step: Step) -> None:
        self._check(step.owners, lambda owner: _keys_of(holder_of_state(owner.optimizer)) or None)

    def _check(self, owners: Sequence[Owner | None], find: Callable[[Owner], set[str] | None]) -> None:
        if not self._unseen:
            return
        own = [find(owner) for owner in {id(owner.group): owner for owner in owners if owner}.values()]
        answers = distinct((sorted(set().union(*filter(None, own))), None in own), self._plan.team)
        known = sorted({key for (keys, _), _ in answers for key in keys})
        self._unseen = [source for source in self._unseen if source not in known]
        if self._unseen and not any(is_unsure for (_, is_unsure), _ in answers):
            raise ValueError(
                _unknown(self._unseen[0], f"the optimizers' state: {', '.join(known) or 'none'}")
            )


def keep_old_weights(step: Step, rows: Sequence[int]) -> None:
    for row in rows:
        if row not in step.old_weights and (entry := step.trained(row)):
            step.old_weights[row] = entry.weights().clone()


def read(step: Step, source: str, row: int, had_gradient: bool) -> Lazy | None:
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
    if source not in UPDATES:
        state = entry.state(owner.optimizer, source)
        return None if state is None else Lazy(state)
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


def _keys_of(optimizer: Any) -> set[str]:
    states = ((own, state) for own, state in optimizer.state.items() if isinstance(own, Tensor))
    return {
        key
        for own, state in states
        for key, x in state.items()
        if getattr(x, "shape", None) == own.shape != ()
    }


def _keys_in_advance(owner: Owner) -> set[str] | None:
    kind = type(holder_of_state(owner.optimizer))
    if not kind.__module__.startswith("torch.optim.") or kind in (torch.optim.LBFGS, torch.optim.SparseAdam):
        return None
    trial = torch.ones(2, 2, device="cpu", requires_grad=True)
    trial.grad = torch.ones_like(trial)
    shaping = {key: owner.group[key] for key in ("momentum", "amsgrad", "centered") if key in owner.group}
    optimizer: Any = kind([trial], **shaping)
    optimizer.step()
    return _keys_of(optimizer)


def _unknown(source: object, others: str) -> str:
    return f"Unknown source {source!r}. The sources are {', '.join(_BUILT_IN)}, and {others}."
