"""The names that `of=` takes, and the errors for others."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._collectives import distinct
from .._layout.entries import holder_of_state
from .._plan import Plan, Step
from .._plan.step import Owner

UPDATES = ("update", "update_no_decay")
BUILT_IN = ("grad", *UPDATES, "param")
_SLIPS = (
    "grads",
    "gradient",
    "gradients",
    "updates",
    "params",
    "parameter",
    "parameters",
    "weight",
    "weights",
)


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
        self._plan, self._unseen = plan, [source for source in sources if source not in BUILT_IN]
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
    return f"Unknown source {source!r}. The sources are {', '.join(BUILT_IN)}, and {others}."
