"""Adapters to trainers. Each is imported, and may import its trainer, when it is first used."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from . import lightning as lightning
    from . import torchtitan as torchtitan
    from . import transformers as transformers


def __getattr__(name: str) -> object:
    if name not in ("lightning", "torchtitan", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f".{name}", __name__)
