"""What the slow kinds of finding read: a few whole-model series in full, and trends of the rest."""

import numpy as np

from .._bins import Means
from .._recording import AGREEMENT, LAYER_NORMS, NORM, WORKER_NORMS, Recording
from .._tables import Block, Table, empty, join

ZERO = 1e-30
"""What a zero becomes in a geometric mean."""
RANK_SOURCES = ("param", "update_no_decay", "update", "grad")
RANK_METRICS = ("effective_rank", "rank", "stable_rank", "condition_number")

_SERIES = (NORM, "loss", "clip/factor", "skip/skipped")
_ARITHMETIC = ("update/zero_fraction/*", "grad/zero_fraction/*", AGREEMENT)
_GEOMETRIC = (
    LAYER_NORMS,
    WORKER_NORMS,
    "update/ratio/*",
    "param/norm/*",
    *(f"{source}/{metric}/*" for source in RANK_SOURCES for metric in RANK_METRICS),
)
_MOST_BINS = 2048
_MOST_CELLS = 1 << 21


class History:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._series = {key: [empty(1)] for key in _SERIES}
        self._rates = [key for key in recording.whole_keys if key.startswith("lr/")]
        self._means = {
            family: Means(recording, min(_MOST_BINS, 16 + _MOST_CELLS // len(recording.subjects(family))))
            for family in (*_ARITHMETIC, *_GEOMETRIC)
            if family in recording
        }
        self.families = [*_SERIES, *self._rates, *self._means]

    def add(self, block: Block) -> None:
        for key, parts in self._series.items():
            # A copy, since a view would keep the whole block alive.
            parts.append(Table(block[key].steps, block[key].values.copy()))
        for family, means in self._means.items():
            table = block[family]
            if (unusable := self._unusable(block, family)).any():
                table = table.select(~unusable)
            if family in _GEOMETRIC:
                # A singular matrix's condition number is infinite, and that is a measurement.
                ceiling = 1 / ZERO if "condition_number" in family else np.inf
                table = Table(table.steps, np.log(table.values.clip(ZERO, ceiling)))
            means.add(table)

    def series(self, key: str) -> Table:
        return join(self._series[key])

    def trend(self, family: str) -> Table | None:
        """The family's typical values over bins of steps; in a run of up to 2,048 steps, each value."""
        table = self._means[family].table() if family in self._means else None
        if table is not None and family in _GEOMETRIC:
            return Table(table.steps, np.exp(table.values))
        return table

    def aligned(self, family: str, subjects: list[str], steps: np.ndarray) -> np.ndarray:
        """Another family's trend at or before each of `steps`, a row for each subject. NaN if unknown."""
        found = np.full((len(subjects), len(steps)), np.nan)
        if (table := self.trend(family)) is not None:
            rows = {subject: row for row, subject in enumerate(self.recording.subjects(family))}
            columns = (np.searchsorted(table.steps, steps, side="right") - 1).clip(min=0)
            for place, subject in enumerate(subjects):
                if subject in rows:
                    found[place] = table.values[rows[subject], columns]
        return found

    def _unusable(self, block: Block, family: str) -> np.ndarray:
        """Steps that overflowed say nothing of a trend. Nor does the update of a step that made none."""
        steps = block[family].steps
        unusable = np.isinf(block[NORM].at(steps)[0])
        if family.startswith("update"):
            unusable |= block["skip/skipped"].at(steps)[0] == 1
            if self._rates:
                unusable |= (np.vstack([block[rate].at(steps) for rate in self._rates]) == 0).all(axis=0)
        return unusable
