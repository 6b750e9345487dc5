"""The metrics' formulas, and what each needs to be computed from."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .. import _checks
from .._format.keys import MATRIX_METRICS

_SETS = {"all": MATRIX_METRICS, "default": MATRIX_METRICS[:5]}
_NEEDS = {
    "all_values": {"condition_number", "rank", "effective_rank"},
    "top_value": {"rms_to_rms", "stable_rank", "spectral_norm"},
    "row": {"rms_to_inf"},
    "column": {"l1_to_rms"},
    "entry": {"supremum"},
}


class Request(NamedTuple):
    """What the user wants to know of each matrix."""

    metrics: tuple[str, ...]
    rank_rtol: float | None
    spectrum: bool

    @classmethod
    def of(cls, metrics: str | Iterable[str], rank_rtol: float | None, spectrum: bool = False) -> "Request":
        names = list(metrics) if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
        unknown = [name for name in names if name not in (*MATRIX_METRICS, *_SETS)]
        if unknown or not names:
            problem = f"Unknown metric {unknown[0]!r}" if unknown else "No metric was given"
            raise ValueError(f"{problem}. Use 'all', 'default' or any of: {', '.join(MATRIX_METRICS)}")
        chosen = dict.fromkeys(metric for name in names for metric in _SETS.get(name, (name,)))
        return cls(
            tuple(chosen), None if rank_rtol is None else _checks.decay(rank_rtol, "rank_rtol"), spectrum
        )

    def needs(self, what: str) -> bool:
        return not _NEEDS[what].isdisjoint(self.metrics) or (what == "all_values" and self.spectrum)


class Facts(NamedTuple):
    """What was measured of a matrix [outputs, inputs]. Anything that no chosen metric needs is 0."""

    outputs: int
    inputs: int
    frobenius: float
    largest_entry: float
    largest_row: float
    largest_column: float
    singular_values: np.ndarray
    """Largest first: all of them, the largest alone, or none."""


def evaluate(facts: Facts, request: Request) -> list[float]:
    if not math.isfinite(facts.frobenius):
        return [math.nan] * len(request.metrics)
    if facts.frobenius == 0:
        return [math.inf if name == "condition_number" else 0.0 for name in request.metrics]
    outputs, inputs, frobenius, entry, row, column, sigma = facts
    rtol = max(outputs, inputs) * 2.0**-23 if request.rank_rtol is None else request.rank_rtol
    formulas = {
        "rms_to_rms": lambda: sigma[0] * math.sqrt(inputs / outputs),
        "l1_to_rms": lambda: column / math.sqrt(outputs),
        "rms_to_inf": lambda: row * math.sqrt(inputs),
        "supremum": lambda: entry,
        "condition_number": lambda: sigma[0] / sigma[-1] if sigma[-1] > 1e-7 * sigma[0] else math.inf,
        "frobenius_norm": lambda: frobenius,
        "average_entry_size": lambda: frobenius / math.sqrt(outputs * inputs),
        "stable_rank": lambda: (frobenius / sigma[0]) ** 2,
        "rank": lambda: np.count_nonzero(sigma > rtol * sigma[0]),
        "effective_rank": lambda: _perplexity(sigma[sigma > 0] / sigma.sum()),
        "spectral_norm": lambda: sigma[0],
    }
    return [float(formulas[name]()) for name in request.metrics]


def _perplexity(shares: np.ndarray) -> float:
    return math.exp(-np.sum(shares * np.log(shares)))
