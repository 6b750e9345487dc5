"""A run's past as medians over windows of rows, and the scale on which losses are compared."""

from collections.abc import Iterator

import numpy as np

from .._catalog import Catalog
from .._tables import Table, join
from .stretches import median

OPENING_ROWS = 32
"""These are a window each."""

_WINDOWS_IN_THE_PAST = 16
_LONGEST_WINDOW = 4096


class Levels:
    """Each window is a sixteenth as long as the run before it, so there are few, and none ever changes."""

    def __init__(self, height: int) -> None:
        self.medians = np.empty((height, 0))
        self.counts = np.empty(0, int)
        self.first_steps = np.empty(0, int)
        self.rows = 0
        """Rows seen, those of the unfinished window included."""
        self._open: list[Table] = []
        self._missing = 1

    def feed(self, table: Table) -> Iterator[tuple[Table, bool]]:
        """Yields the rows of each window, and whether they end it, before they count as past."""
        while len(table.steps):
            part, table = table.select(slice(self._missing)), table.select(slice(self._missing, None))
            self._missing -= len(part.steps)
            self._open.append(part.last(len(part.steps)))
            yield part, not self._missing
            self.rows += len(part.steps)
            if not self._missing:
                self._close()

    def add(self, table: Table) -> None:
        for _ in self.feed(table):
            pass

    def window(self) -> Table:
        """The rows of the unfinished window."""
        return join(self._open)

    def between(self, start: float, end: float) -> np.ndarray:
        """Each series' median from one share of the finished windows' rows to another."""
        ends = self.counts.cumsum()
        rows = np.linspace(start, end, 33)[1::2] * ends[-1]
        return median(self.medians[:, np.searchsorted(ends, rows, side="right")])

    def _close(self) -> None:
        window, self._open = self.window(), []
        values = np.where(np.isfinite(window.values), window.values, np.nan)
        self.medians = np.column_stack([self.medians, median(values)])
        self.counts = np.append(self.counts, len(window.steps))
        self.first_steps = np.append(self.first_steps, window.steps[0])
        self._missing = min(max(1, self.rows // _WINDOWS_IN_THE_PAST), _LONGEST_WINDOW)


def hovers(catalog: Catalog, losses: np.ndarray) -> bool:
    """Whether a loss that starts with `losses` is one whose level says nothing, as in RL.

    A policy's loss is zero by construction at the first step. It then wanders around zero, or rises with
    the KL penalty, while the run is going well.
    """
    first = losses[:OPENING_ROWS]
    first = first[np.isfinite(first)]
    if not len(first) or abs(first[0]) >= 0.5:
        return False
    changes_sign = (first < 0).any() and (first[len(first) // 2 :] >= 0).any()
    has_reward = any("reward" in key.lower() for key in catalog.whole_keys) and abs(first[0]) < 0.2
    starts_from_nothing = abs(first[0]) < min(2e-3, abs(median(first)) / 3) or first[0] == 0
    return bool(changes_sign or has_reward or starts_from_nothing)
