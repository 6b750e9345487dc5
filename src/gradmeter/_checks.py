"""Checks of the numbers that users pass. Each error names the argument and what it should be."""

import math
import operator
from typing import Any


def number(value: Any, name: str) -> float:
    try:
        if not isinstance(value, (bool, str, bytes)):  # torch 2.7 can't compile a union.
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name} must be a number, not {value!r}")


def limit(value: Any, name: str) -> float:
    found = number(value, name)
    if not found >= 0:
        raise ValueError(f"{name} must be zero or more, not {found}")
    return found


def positive(value: Any, name: str) -> float:
    found = number(value, name)
    if not 0 < found < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {found}")
    return found


def decay(value: Any, name: str) -> float:
    found = number(value, name)
    if not 0 <= found < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {found}")
    return found


def count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def norm_order(value: Any) -> float:
    try:
        found = float(value)
    except (TypeError, ValueError):
        found = math.nan
    if not found > 0:
        raise ValueError(f"norm_type must be a positive number or 'inf', not {value!r}")
    return found
