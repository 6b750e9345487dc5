"""The base of policies and trackers: options that are compared across ranks, and globs on names."""

import difflib
import inspect
from collections.abc import Sequence
from typing import Any

from .._format.keys import Globs, as_globs, matches


class Described:
    """Shows its constructor's arguments, which it keeps under their own names, the same on every rank."""

    def __repr__(self) -> str:
        arguments = inspect.signature(type(self)).parameters
        shown = {name: getattr(self, f"_{name}") for name in arguments}
        parts = (f"{name}={_show(value)}" for name, value in shown.items() if value not in ((), None))
        return f"{type(self).__name__}({', '.join(parts)})"


class Selector(Described):
    def __init__(self, match: Globs | None, exclude: Globs | None) -> None:
        self._match = None if match is None else as_globs(match, "match")
        self._exclude = as_globs(exclude, "exclude")

    def _select(self, names: Sequence[str]) -> list[int]:
        """The rows of the chosen parameters."""
        wanted = range(len(names)) if self._match is None else self._find(self._match, names, "match")
        unwanted = set(self._find(self._exclude, names, "exclude"))
        if rows := [row for row in wanted if row not in unwanted]:
            return rows
        raise ValueError(f"{self!r} is left with no parameter")

    def _find(self, globs: tuple[str, ...], names: Sequence[str], argument: str) -> list[int]:
        for glob in globs:
            if not any(matches(name, [glob]) for name in names):
                close = difflib.get_close_matches(glob, names, cutoff=0)
                raise ValueError(
                    f"{argument}={glob!r} of {type(self).__name__} matches no parameter. "
                    f"A glob covers a whole name, such as {', '.join(map(repr, close))}."
                )
        return [row for row, name in enumerate(names) if matches(name, globs)]


def is_expert_stack(name: str, shape: tuple[int, ...], experts: tuple[str, ...]) -> bool:
    return len(shape) == 3 and ("expert" in name or matches(name, experts))


def _show(value: Any) -> str:
    return f"<{getattr(value, '__name__', type(value).__name__)}>" if callable(value) else repr(value)
