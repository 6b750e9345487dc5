"""The grammar of keys, `source/metric[/subject]`, and globs over keys and names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

Globs = str | Iterable[str]

SPECTRUM = "spectrum"
"""The metric whose keys hold many values at one step."""

SOURCES = frozenset(
    {"grad", "update", "update_no_decay", "param", "lr", "clip", "skip", "noise", "workers", "drift"}
)
"""The sources that gradmeter writes, besides optimizer state."""

STATS = ("norm", "rms", "mean", "min_abs", "max_abs", "zero_fraction", "nonfinite")
MATRIX_METRICS = (
    "rms_to_rms",
    "l1_to_rms",
    "rms_to_inf",
    "supremum",
    "condition_number",
    "frobenius_norm",
    "average_entry_size",
    "stable_rank",
    "rank",
    "effective_rank",
    "spectral_norm",
)


class Key(NamedTuple):
    source: str
    metric: str = ""
    subject: str = ""


def parse(key: str) -> Key:
    return Key(*key.split("/", 2))


def is_whole_model(key: str) -> bool:
    """False for a key about one parameter, expert or rank. Whatever a user records counts as whole."""
    source, metric, subject = parse(key)
    return not subject or (source not in SOURCES and metric not in STATS + MATRIX_METRICS)


def is_spectrum(key: str) -> bool:
    _, metric, subject = parse(key)
    return metric == SPECTRUM and bool(subject)


def is_due(step: int, every: int) -> bool:
    return step == 1 or step % every == 0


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
