"""A table of subject by step, thinned to columns that each stand for one step or for a range of them."""

from typing import NamedTuple

import numpy as np

from .._bins import Bins
from .._tables import Table


class Columns(NamedTuple):
    """Column `j` has each subject's lowest and highest value in steps `first[j]` to `last[j]`."""

    first: np.ndarray
    last: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def around(self, first: int, last: int) -> tuple[int, int]:
        """A range of steps, widened until it cuts no column in two."""
        touched = (self.last >= first) & (self.first <= last)
        return int(self.first[touched].min(initial=first)), int(self.last[touched].max(initial=last))

    def split(self, table: Table, exact: np.ndarray) -> "Columns":
        """Gives each of the steps `exact` a column of its own. `table` has all steps of the columns cut."""
        if not len(table.steps):
            return self
        inside = np.flatnonzero((self.first >= table.steps[0]) & (self.last <= table.steps[-1]))
        if not len(inside):
            return self
        table = table.select((table.steps >= self.first[inside[0]]) & (table.steps <= self.last[inside[-1]]))
        alone = np.isin(table.steps, exact)
        starts = np.flatnonzero(np.isin(table.steps, self.first) | alone | np.roll(alone, 1))
        parts = (
            table.steps[starts],
            np.maximum.reduceat(table.steps, starts),
            np.fmin.reduceat(table.values, starts, axis=1),
            np.fmax.reduceat(table.values, starts, axis=1),
        )
        return Columns(
            *(
                np.concatenate([old[..., : inside[0]], new, old[..., inside[-1] + 1 :]], axis=-1)
                for old, new in zip(self, parts)
            )
        )


class Thinning:
    """Makes about `count` columns of the steps in `span`, block by block."""

    def __init__(self, count: int, span: tuple[int, int]) -> None:
        self.width = max(1, -((span[0] - span[1]) // count))
        """The steps in a column."""
        self._low, self._high, self._last = (Bins(count, how, span) for how in (np.fmin, np.fmax, np.maximum))
        self._samples: list[np.ndarray] = []
        self._sampled = -1

    def add(self, table: Table) -> None:
        if not len(table.steps):
            return
        self._low.add(table)
        self._high.add(table)
        self._last.add(Table(table.steps, table.steps[None]))
        bins = table.steps // self.width
        self._samples.append(table.values[:, np.diff(bins, prepend=self._sampled) > 0])
        self._sampled = bins[-1]

    def columns(self) -> Columns | None:
        low, high, last = self._low.table(), self._high.table(), self._last.table()
        if low is None or high is None or last is None:
            return None
        return Columns(high.steps, last.row, low.values, high.values)

    def usual(self) -> np.ndarray:
        """Each subject's median size at a single step, zeros aside. NaN if it has under three values."""
        sizes = abs(np.hstack(self._samples))
        sizes = np.sort(np.where(sizes > 0, sizes, np.inf), axis=1)
        counts = np.isfinite(sizes).sum(axis=1)
        return np.where(counts >= 3, sizes[np.arange(len(sizes)), counts // 2], np.nan)
