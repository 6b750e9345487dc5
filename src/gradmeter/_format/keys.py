"""The grammar of keys, `source/metric[/subject]`, and globs over keys and names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

Globs = str | Iterable[str]

SPECTRUM = "spectrum"
"""The metric whose keys hold many values at one step."""


class Key(NamedTuple):
    source: str
    metric: str = ""
    subject: str = ""


def parse(key: str) -> Key:
    return Key(*key.split("/", 2))


def rank_subject(rank: int) -> str:
    return f"rank:{rank}"


def as_globs(globs: Globs | None, argument: str) -> tuple[str, ...]:
    """One glob or several, as a tuple. `argument` names them in the error."""
    if globs is None:
        return ()
    found = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    if not all(isinstance(glob, str) for glob in found):
        raise TypeError(
            f"{argument} takes a glob such as 'blocks.*.weight', or a list of them; got {globs!r}"
        )
    return found


def matches(text: str, globs: Iterable[str]) -> bool:
    # Equality comes first because an expert's `name[3]` would read as a character class.
    return any(text == glob or fnmatchcase(text, glob) for glob in globs)
