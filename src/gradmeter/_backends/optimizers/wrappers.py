"""Finds the optimizers that really update the weights, inside lists and wrappers.

Only the innermost is sure to see the gradients that the update uses: SAM makes them again, and Opacus
replaces them.
"""

from typing import Any, NamedTuple

from torch.optim import Optimizer

# Their wrappers leave weights and state to the optimizer within.
_PASSING_ON = ("accelerate", "gradmeter", "lightning", "lightning_fabric", "opacus", "pytorch_lightning")


class Unwrapped(NamedTuple):
    """What was given as `optimizer`, taken apart."""

    optimizers: list[Any]
    wrappers: list[Any]
    """Those that may change weights or state around the inner step, as Lookahead does."""
    scaler: Any
    """A wrapper's own."""


def unwrap(given: Any) -> Unwrapped:
    optimizers: dict[int, Any] = {}
    waiting, wrappers, scaler = [given], [], None
    while waiting:
        item = waiting.pop(0)
        members = item if isinstance(item, list | tuple) else getattr(item, "optimizers", None)
        if isinstance(members, list | tuple):
            waiting[:0] = members
        elif inner := _wrapped_by(item):
            scaler = scaler or getattr(item, "scaler", None)
            if _is_optimizer(item) and _library(item) not in _PASSING_ON:
                wrappers.append(item)
            waiting[:0] = inner
        elif _is_optimizer(item):
            optimizers[id(item)] = item
        else:
            raise TypeError(f"attach needs a torch optimizer or a list of them, not {type(item).__name__}")
    if not optimizers:
        raise ValueError("attach was given an empty list of optimizers")
    return Unwrapped(list(optimizers.values()), wrappers, scaler)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs(optimizer: Any) -> bool:
    """Whether its `step` is one of torch's own, whose ways are known."""
    return getattr(type(optimizer).step, "__module__", "").startswith("torch.optim.")


def _library(item: Any) -> str:
    return getattr(getattr(type(item), "step", item), "__module__", "").partition(".")[0]


def _is_optimizer(item: Any) -> bool:
    return isinstance(item, Optimizer) or (hasattr(item, "param_groups") and hasattr(item, "step"))


def _wrapped_by(item: Any) -> list[Any]:
    """The optimizers among its attributes, under whatever names, that hold its parameters between them."""
    for name in ("optimizer", "_optimizer"):
        if hasattr(inner := getattr(item, name, None), "param_groups"):
            return [inner]
    # ZeroRedundancyOptimizer's inner one has only this rank's parameters, even if that happens to be all.
    if not hasattr(item, "param_groups") or _library(item) == "torch":
        return []
    found = {id(x): x for x in vars(item).values() if isinstance(x, Optimizer) and x is not item}.values()
    inner_ids = [id(parameter) for inner in found for parameter in parameters_of(inner)]
    is_partition = sorted(inner_ids) == sorted(map(id, parameters_of(item)))
    return list(found) if is_partition and not hasattr(item, "consolidate_state_dict") else []
