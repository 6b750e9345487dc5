"""Warnings from deep inside a step, where no fixed `stacklevel` leads to the user's line."""

import inspect
import warnings

_LIBRARIES = ("gradmeter", "torch", "contextlib")


def warn(message: str) -> None:
    """Warns at the innermost line that is neither gradmeter's nor torch's."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
