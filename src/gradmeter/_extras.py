"""Imports the libraries that only some users need."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise  # It is installed, and something that it needs is not.
        raise ModuleNotFoundError(
            f"This part of gradmeter needs {module}. Install it with: pip install 'gradmeter[{extra}]'",
            name=error.name,
        ) from None
