"""Notices ranks that are at different steps or have loaded different states, from the step's all-reduce."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._reduce import Pending, Reducer
from .._table import ParamTable, Readings

CHECK = "lockstep"
_PRIME = 262_139  # Squares of numbers below it add up exactly in float64, over 131,072 ranks.


def digest_of(state: Any) -> int:
    """A number for a `state_dict`."""
    return int.from_bytes(hashlib.blake2b(_bytes_of(state), digest_size=8).digest(), "little")


def ask(reduce: Reducer, table: ParamTable, history: int) -> Pending | None:
    """`history` must be the same on all ranks. It is so if its variance over them is 0."""
    if table.world.size == 1:
        return None
    own = history % _PRIME
    return reduce.sum(table.upload([1, own, own**2]), over="ranks")


def check(moments: Pending | None, number: int, readings: Readings) -> None:
    """Raises now if that needs no wait, and otherwise has the numbers copied for `require` to see later."""
    if moments is not None and moments.value.device.type == "cpu":
        require(np.from_dlpack(moments.value), number)
    elif moments is not None:
        readings.checks[CHECK] = moments.value


def require(moments: np.ndarray, number: int) -> None:
    ranks, total, squares = map(int, moments)
    if ranks * squares != total**2:
        raise RuntimeError(
            f"The ranks' meters are out of step at what is step {number} on this one, so they would clip and "
            "skip differently. Call load_state_dict on every rank with the same state, and repeat or give up "
            "a failed step on every rank."
        )


def _bytes_of(state: Any) -> bytes:
    if isinstance(state, Mapping):
        return b"".join(repr(key).encode() + _bytes_of(state[key]) for key in sorted(state))
    return state.numpy().tobytes() if isinstance(state, Tensor) else repr(state).encode()
