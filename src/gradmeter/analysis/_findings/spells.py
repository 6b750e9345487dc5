"""Stretches of rows in which something mostly holds, found as the rows come."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass
class Spell:
    """From a row for which a condition held to a later one."""

    first_step: int
    first_row: int
    last_step: int = 0
    rows: int = 0
    held: int = 0


class Spells:
    """Page's CUSUM: a row that holds adds 1 to a score, any other takes `penalty`, and 0 ends a spell.

    The score stops at `least`, from which a spell counts, so that a long one ends as promptly as a short one.
    """

    def __init__(self, least: int, penalty: int) -> None:
        self._least, self._penalty = least, penalty
        self._score = self.seen = 0
        self.ended: list[Spell] = []
        self.open: Spell | None = None
        self.counts = False
        """Whether the open spell has been long enough."""

    def add(self, steps: np.ndarray, holds: np.ndarray) -> None:
        edges = [0, *(np.flatnonzero(np.diff(holds)) + 1).tolist(), len(holds)] if len(holds) else []
        for start, end in pairwise(edges):
            if holds[start]:
                spell = self.open = self.open or Spell(int(steps[start]), self.seen + start)
                spell.last_step, spell.rows = int(steps[end - 1]), self.seen + end - spell.first_row
                spell.held += end - start
                self._score = min(self._least, self._score + end - start)
                self.counts |= self._score == self._least
            elif self.open:
                self._score = max(0, self._score - self._penalty * (end - start))
                if not self._score:
                    self.ended += [self.open] * self.counts
                    self.open, self.counts = None, False
        self.seen += len(holds)

    def ongoing(self, least_if_all: int) -> Spell | None:
        """The open spell if it counts, or if it is all of a run of at least `least_if_all` rows."""
        is_all = self.open and self.open.held == self.seen >= least_if_all
        return self.open if self.counts or is_all else None
