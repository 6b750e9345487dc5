"""Some steps of a run in memory, key by key, as the writer stores them and the reader gives them."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Key `i` owns `offsets[i]:offsets[i + 1]` of `steps` and `values`."""

    keys: tuple[str, ...]
    offsets: np.ndarray
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def sorted(
        cls, keys: tuple[str, ...], owners: np.ndarray, steps: np.ndarray, values: np.ndarray
    ) -> "Batch":
        """From values that belong to the keys numbered `owners`. Those of one key stay in their order."""
        narrow = owners.astype(np.min_scalar_type(len(keys)))  # These sort faster.
        order = np.argsort(narrow, kind="stable")
        offsets = np.concatenate([[0], np.bincount(owners, minlength=len(keys)).cumsum()], dtype=np.int32)
        return cls(keys, offsets, steps[order], values[order])

    def between(self, first: int, end: int) -> "Batch":
        """The steps from `first` up to, but not including, `end`."""
        keep = (first <= self.steps) & (self.steps < end)
        kept_before = np.concatenate([[0], np.cumsum(keep)])
        return Batch(self.keys, kept_before[self.offsets], self.steps[keep], self.values[keep])

    def series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Views of one key's steps and values, which are empty if the batch lacks it."""
        row = self.keys.index(key) if key in self.keys else None
        part = slice(0) if row is None else slice(*self.offsets[row : row + 2])
        return self.steps[part], self.values[part]
