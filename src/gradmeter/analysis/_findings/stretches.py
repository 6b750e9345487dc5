"""Finding the stretch of steps over which something held, in noisy series."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Stretch(NamedTuple):
    """Columns `first` to `last` of one row, both included."""

    row: int
    first: int
    last: int

    @property
    def columns(self) -> slice:
        return slice(self.first, self.last + 1)

    @property
    def length(self) -> int:
        return self.last - self.first + 1


def best_stretches(scores: np.ndarray, least: float | np.ndarray) -> list[Stretch]:
    """Each row's stretch of greatest total score, if that reaches `least`. Earliest first.

    This is Page's CUSUM: scores are positive where a fault shows, so a few exceptions don't end a stretch.
    """
    totals = np.pad(np.nan_to_num(scores, nan=0).cumsum(axis=1), ((0, 0), (1, 0)))
    gains = totals - np.minimum.accumulate(totals, axis=1)
    found = []
    for row in np.flatnonzero((gains.max(axis=1) >= least) & (gains.max(axis=1) > 0)):
        end = int(gains[row].argmax())
        found.append(Stretch(int(row), end - int(totals[row, end::-1].argmin()), end - 1))
    return sorted(found, key=lambda stretch: stretch.first)


def holding(condition: np.ndarray, least: int) -> list[Stretch]:
    """Each row's stretch in which `condition` holds at `least` more times than it fails."""
    return best_stretches(np.where(condition, 1.0, -1.0), least)


def events(stretches: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    """Groups stretches, earliest first, with those that began before them and had not ended."""
    group: list[Stretch] = []
    end = -1
    for stretch in stretches:
        if group and stretch.first > end:
            yield group
            group = []
        group.append(stretch)
        end = max(end, stretch.last)
    if group:
        yield group


def clusters(places: np.ndarray, gap: int) -> list[np.ndarray]:
    """Splits increasing integers wherever neighbours are more than `gap` apart."""
    return np.split(places, np.flatnonzero(np.diff(places) > gap) + 1) if len(places) else []


def quantile(values: np.ndarray, share: float, axis: int = -1) -> np.ndarray:
    """The quantile of the values that are not NaN. Unlike NumPy's, it is quick and quiet when none is."""
    if not values.shape[axis]:
        return np.full(np.delete(values.shape, axis), np.nan)
    ordered = np.sort(values, axis=axis)
    if not np.isnan(ordered.take(-1, axis)).any():  # The usual case, in which the place is the same for all.
        below, rest = divmod((ordered.shape[axis] - 1) * share, 1)
        low = ordered.take(int(below), axis)
        return _between(low, ordered.take(int(below) + 1, axis), rest) if rest else low
    place = ((~np.isnan(ordered)).sum(axis=axis, keepdims=True) - 1).clip(min=0) * share
    low, high = (np.take_along_axis(ordered, side(place).astype(int), axis) for side in (np.floor, np.ceil))
    return _between(low, high, place % 1).squeeze(axis)


def _between(low: np.ndarray, high: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return np.where(low == high, low, low + (high - low) * share)[()]


def median(values: np.ndarray, axis: int = -1) -> np.ndarray:
    return quantile(values, 0.5, axis)


def trailing_median(values: np.ndarray, count: int) -> np.ndarray:
    """For each value, the median of it and those before it, `count` in all."""
    windows = sliding_window_view(np.append(np.full(count - 1, np.nan), values), count)
    return np.append(median(windows[: count - 1]), median(windows[count - 1 :]))


def median_of_others(values: np.ndarray) -> np.ndarray:
    """For each cell, the median of the other rows in its column."""
    if len(values) > 16:  # One row among many barely moves it.
        return np.broadcast_to(median(values, axis=0), values.shape)
    return np.stack([median(np.delete(values, row, axis=0), axis=0) for row in range(len(values))])


def noise(values: np.ndarray) -> np.ndarray:
    """Each row's standard deviation from step to step, whatever its trend and its outliers."""
    return np.nan_to_num(median(np.abs(np.diff(values)))) / 0.954
