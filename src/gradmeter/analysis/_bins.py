"""Summaries of a table over bins of steps, whose size does not grow with the run."""

import numpy as np

from ._tables import Table, padded

_MOST_PARTS = 16


class Bins:
    """Reduces the columns that fall in each bin. The first step has a bin of its own.

    Bins double in width whenever more than `count` are in use. If the `span` of steps is known, they start
    wide enough for it.
    """

    def __init__(self, count: int, reduce: np.ufunc, span: tuple[int, int] | None = None) -> None:
        self._count, self._reduce = count, reduce
        self._first = span[0] if span else None
        self._width = max(1, -((span[0] - span[1]) // count)) if span else 1
        self._parts: list[Table] = []
        self._used = 0

    def add(self, table: Table) -> None:
        if not len(table.steps):
            return
        if self._first is None:
            self._first = int(table.steps[0])
        if self._parts and len(table.values) > len(self._parts[0].values):
            nothing = np.nan if self._reduce.identity is None else self._reduce.identity
            self._parts = [
                Table(own.steps, padded(own.values, len(table.values), nothing)) for own in self._parts
            ]
        self._append(self._reduced(table))
        while self._used > self._count + 1:
            self._width *= 2
            whole, self._parts, self._used = self._joined(), [], 0
            self._append(self._reduced(whole))

    def table(self) -> Table | None:
        """A column for each bin that has a measurement, under the step of its first."""
        return self._joined() if self._parts else None

    def _append(self, reduced: Table) -> None:
        if self._parts and self._bins(self._parts[-1].steps[-1]) == self._bins(reduced.steps[0]):
            last = self._parts[-1].values[:, -1]
            self._reduce(last, reduced.values[:, 0], out=last)
            reduced = reduced.select(slice(1, None))
        if len(reduced.steps):
            self._parts.append(reduced)
            self._used += len(reduced.steps)
        if len(self._parts) > _MOST_PARTS:  # A live run adds a few steps at a time.
            self._parts = [self._joined()]

    def _joined(self) -> Table:
        return Table(*(np.concatenate(arrays, axis=-1) for arrays in zip(*self._parts)))

    def _bins(self, steps: np.ndarray) -> np.ndarray:
        return -((self._first - steps) // self._width)

    def _reduced(self, table: Table) -> Table:
        starts = np.flatnonzero(np.diff(self._bins(table.steps), prepend=-1))
        return Table(table.steps[starts], self._reduce.reduceat(table.values, starts, axis=1))


class Means:
    """Means over bins, of the values that are finite."""

    def __init__(self, count: int) -> None:
        self._sums, self._counts = Bins(count, np.add), Bins(count, np.add)

    def add(self, table: Table) -> None:
        finite = np.isfinite(table.values)
        self._sums.add(Table(table.steps, np.where(finite, table.values, 0)))
        self._counts.add(Table(table.steps, finite.astype(np.int32)))

    def table(self) -> Table | None:
        sums, counts = self._sums.table(), self._counts.table()
        if sums is None or counts is None:
            return None
        return Table(sums.steps, sums.values / np.where(counts.values, counts.values, np.nan))
