"""Summaries of a table over bins of steps, whose size does not grow with the run."""

import numpy as np

from ._recording import Recording
from ._tables import Table, join


class Bins:
    """Reduces the columns that fall in each of about `count` bins. The run's first step has its own."""

    def __init__(self, recording: Recording, count: int, reduce: np.ufunc) -> None:
        self._first = recording.first_step
        self._width = max(1, -(-(recording.last_step - self._first) // count))
        self._reduce = reduce
        self._parts: list[Table] = []

    def add(self, table: Table) -> None:
        if not len(table.steps):
            return
        reduced = self._reduced(table)
        if self._parts and self._bins(self._parts[-1].steps[-1]) == self._bins(table.steps[0]):
            last = self._parts[-1].values[:, -1]
            self._reduce(last, reduced.values[:, 0], out=last)
            reduced = reduced.select(slice(1, None))
        if len(reduced.steps):
            self._parts.append(reduced)

    def table(self) -> Table | None:
        """A column for each bin that has a measurement, under the step of its first."""
        return join(self._parts) if self._parts else None

    def _bins(self, steps: np.ndarray) -> np.ndarray:
        return -((self._first - steps) // self._width)

    def _reduced(self, table: Table) -> Table:
        starts = np.flatnonzero(np.diff(self._bins(table.steps), prepend=-1))
        return Table(table.steps[starts], self._reduce.reduceat(table.values, starts, axis=1))


class Means:
    """Means over bins, of the values that are finite."""

    def __init__(self, recording: Recording, count: int) -> None:
        self._sums, self._counts = Bins(recording, count, np.add), Bins(recording, count, np.add)

    def add(self, table: Table) -> None:
        finite = np.isfinite(table.values)
        self._sums.add(Table(table.steps, np.where(finite, table.values, 0)))
        self._counts.add(Table(table.steps, finite.astype(np.int32)))

    def table(self) -> Table | None:
        sums, counts = self._sums.table(), self._counts.table()
        if sums is None or counts is None:
            return None
        return Table(sums.steps, sums.values / np.where(counts.values, counts.values, np.nan))
