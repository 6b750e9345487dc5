"""Knows Megatron's objects by their classes' names, and numbers its modules as in the whole model."""

import functools
from typing import Any

from torch import nn


def kinds_of(item: object) -> frozenset[str]:
    """The names of Megatron-Core's classes that it is an instance of."""
    kind: Any = type(item)
    return _kinds(kind)


@functools.lru_cache(maxsize=1024)
def _kinds(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if base.__module__.startswith("megatron.core."))


def is_wrapper(module: nn.Module) -> bool:
    return not kinds_of(module).isdisjoint(("_BaseDataParallel", "Float16Module"))


def first_number(parent: Any, name: str, child: Any) -> int:
    """Where a list of layers or experts starts in the whole model. Each rank numbers its own from 0."""
    if not (isinstance(child, nn.ModuleList) and len(child) and kinds_of(parent)):
        return 0
    if name == "local_experts":
        return parent.ep_group.rank() * len(child)
    return getattr(child[0], "layer_number", 1) - 1 if name == "layers" else 0
