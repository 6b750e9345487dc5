"""Compiles loops, and keeps them in Numba's cache in a way that many ranks can share.

Numba numbers the cached versions of a function in order of arrival, with no lock. Two processes that compile
it for different dtypes or CPUs at once can take the same number, and each then runs the other's code, for
good. So every version gets a name of its own, made from all that its code depends on.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from numba.core.registry import cpu_target

from . import numba_bits, numba_lanes

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def inner(*fastmath: str) -> Callable[[Any], Any]:
    """Decorates a function that only loops call. It is cached as a part of them."""
    return numba.njit(fastmath=set(fastmath), **_OPTIONS)


def outer(*fastmath: str) -> Callable[[Any], "Loop"]:
    """Decorates a function that Python calls."""
    return lambda function: Loop(function, {"fastmath": set(fastmath), **_OPTIONS})


class Loop:
    """Each of its array arguments must always have the same dtype and rank. Its scalars may vary in type."""

    def __init__(self, function: FunctionType, options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self._versions: dict[tuple[type, ...], Callable[..., Any]] = {}

    def bind(self, *arguments: object) -> Callable[[], Any]:
        """The call with these arguments, compiled and ready for any thread to make."""
        if (kinds := tuple(map(type, arguments))) not in self._versions:
            self._versions[kinds] = self._compile(tuple(map(numba.typeof, arguments)))
        return functools.partial(self._versions[kinds], *arguments)

    def _compile(self, signature: tuple[Any, ...]) -> Callable[..., Any]:
        own = FunctionType(self._function.__code__, self._function.__globals__)
        try:
            own.__qualname__ += f"_{self._digest(signature)}"
            return numba.njit(signature, cache=True, **self._options)(own)
        except Exception:  # There is nowhere to write the cache, its disk is full, or it is damaged.
            return numba.njit(signature, **self._options)(own)

    def _digest(self, signature: tuple[Any, ...]) -> str:
        modules = [inspect.getmodule(self._function), numba_bits, numba_lanes]
        sources = [inspect.getsource(module) for module in filter(None, modules)]
        machine = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
        facts = repr([sources, machine, signature, _OPTIONS])
        return hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()
