"""A log's numbers by name, before anything is known of what they mean."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..._format.files import RunFolderError


class LogError(RunFolderError):
    """A file or folder that can't be read as a training log."""


class NoSeriesError(LogError):
    """A file that is not a training log at all."""


class Column(NamedTuple):
    """One field: its values, and the rows (lines or records) that they stand in, rising."""

    rows: np.ndarray
    values: np.ndarray

    def select(self, keep: np.ndarray) -> "Column":
        return Column(self.rows[keep], self.values[keep])

    def at(self, rows: np.ndarray) -> np.ndarray:
        """The value in each of `rows`, or NaN."""
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return np.where(self.rows[places] == rows, self.values[places], np.nan)

    def carried_to(self, rows: np.ndarray) -> np.ndarray:
        """The last value in or above each of `rows`, or NaN."""
        places = np.searchsorted(self.rows, rows, side="right") - 1
        return np.where(places >= 0, self.values[places], np.nan)


Columns = dict[str, Column]


class Collector:
    """Gathers rows of named numbers. Rows with the same names share their storage."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, ...], tuple[array[int], array[float]]] = {}

    def __len__(self) -> int:
        """The number of kinds of row."""
        return len(self._groups)

    def add(self, rows: Iterable[int], names: tuple[str, ...], values: Iterable[float]) -> None:
        """`values` has a number for each name, row after row."""
        if (group := self._groups.get(names)) is None:
            group = self._groups[names] = array("q"), array("d")
        group[0].extend(rows)
        group[1].extend(values)

    def columns(self) -> Columns:
        """In order of first appearance."""
        parts = defaultdict(list)
        for names, (rows, values) in self._groups.items():
            numbers, table = np.frombuffer(rows, np.int64), np.frombuffer(values)
            for place, name in enumerate(names):
                parts[name].append(Column(numbers, table[place :: len(names)]))
        return {name: merged(own) for name, own in parts.items()}


def merged(parts: list[Column]) -> Column:
    whole = parts[0] if len(parts) == 1 else Column(*map(np.concatenate, zip(*parts)))
    return whole if (np.diff(whole.rows) >= 0).all() else whole.select(np.argsort(whole.rows, kind="stable"))
