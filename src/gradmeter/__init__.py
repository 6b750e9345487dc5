"""Exact gradient norms, clipping and diagnostics for PyTorch, on every parallel layout."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from ._format.run import load as load
    from .analysis._findings import diagnose as diagnose

# Names load on first use, so that reading a run does not import torch.
_HOMES = {
    "load": "._format.run",
    "diagnose": ".analysis._findings",
}
_SUBMODULES = ()

__all__ = [*_HOMES, *_SUBMODULES]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return _import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'gradmeter' has no attribute {name!r}")
    globals()[name] = found = getattr(_import_module(_HOMES[name], __name__), name)
    return found


def __dir__() -> list[str]:
    return sorted(__all__)
