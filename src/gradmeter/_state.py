"""The explicit state of policies, skip rules and trackers, and its form in a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._kernels import move

State = dict[str, Tensor]

PER_PARAMETER = "each_"
"""A tensor whose key starts with this has a row for each parameter, and is saved under their names."""


def zeros(device: torch.device, **shapes: tuple[int, ...]) -> State:
    return {key: torch.zeros(shape, dtype=torch.float64, device=device) for key, shape in shapes.items()}


def choose(condition: Tensor, new: State, old: State) -> State:
    return {key: torch.where(condition, new[key], value) for key, value in old.items()}


def push(window: Tensor, value: Tensor) -> Tensor:
    """The window with `value` in front and its oldest value gone."""
    return torch.cat([value[..., None], window[..., :-1]], -1)


def export(state: State, names: Sequence[str]) -> dict[str, Any]:
    saved: dict[str, Any] = {key: value.to("cpu", copy=True) for key, value in state.items()}
    for key in state:
        if key.startswith(PER_PARAMETER):
            saved[key] = {name: row.clone() for name, row in zip(names, saved[key])}
    return saved


def restore(saved: Any, like: State, names: Sequence[str], owner: str, signed: bool = True) -> State:
    """A checked copy of what `export` gave, in the form of `like`. Only if `signed` may it be negative."""
    _require_keys(saved, list(like), f"The saved state of {owner}")
    state = {}
    for key, template in like.items():
        if key.startswith(PER_PARAMETER):
            _require_keys(saved[key], names, f"The saved {key!r} of {owner}")
            value = torch.stack([_tensor(saved[key][name], template[0], key, owner) for name in names])
        else:
            value = _tensor(saved[key], template, key, owner)
        if not _is_possible(value, key, signed):
            raise ValueError(f"The saved {key!r} of {owner} is damaged: it holds an impossible value")
        state[key] = move(value, template.device)
    return state


def carry_over(old: State, old_names: Sequence[str], new: State, new_names: Sequence[str]) -> State:
    """The old state for a longer list of parameters, of which the new ones start afresh."""
    saved, fresh = export(old, old_names), export(new, new_names)
    for key in old:
        if key.startswith(PER_PARAMETER):
            saved[key] = {name: saved[key].get(name, start) for name, start in fresh[key].items()}
    return restore(saved, new, new_names, "the meter")


def _require_keys(saved: Any, keys: Sequence[str], what: str) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{what} should be a dict, not a {type(saved).__name__}")
    for problem, found in (("lacks", set(keys) - set(saved)), ("has the unexpected", set(saved) - set(keys))):
        if found:
            raise ValueError(f"{what} {problem} {sorted(map(str, found))[:3]}")


def _tensor(value: Any, like: Tensor, key: str, owner: str) -> Tensor:
    if type(value) not in (Tensor, torch.nn.Parameter):
        found = f"a {type(value).__name__}"
    elif value.layout is not torch.strided or value.is_nested or value.is_meta:
        found = "a tensor without dense values"
    elif value.shape != like.shape or not value.is_floating_point():
        found = f"{value.dtype} of shape {tuple(value.shape)}"
    else:
        return value.detach().to("cpu", torch.float64, copy=True)
    raise ValueError(
        f"The saved {key!r} of {owner} should be floats of shape {tuple(like.shape)}, not {found}"
    )


def _is_possible(value: Tensor, key: str, signed: bool) -> bool:
    possible = value.isfinite()
    if key.endswith("count"):
        possible &= (value >= 0) & (value == value.round())
    return bool((possible if signed else possible & (value >= 0)).all())
