"""Decides which rows of a series are sudden rises, from the rows before them alone."""

from collections.abc import Callable
from math import log
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .stretches import median, quantile, trailing_median

LEVEL_ROWS = 9
"""A row is compared with the median of this many before it: few, so that it follows a falling series."""
PAST = 128
"""The rows before it that show how much a series usually varies."""
SETTLED = 16
"""With fewer rows than this behind it, a run has no usual size yet, and a rise must also fall back."""
LONGEST_EVENT = 64

_LEAST_RISE = log(4)
_LEAST_RISE_WITH_LOSS = log(2)
_LEAST_LOSS_RISE = 0.05
_LARGE_LOSS_RISE = 0.25
_DEVIATIONS = 5.5
_RECORD_RISE = log(4)
"""Above every recent norm, this counts however noisy the norm is."""
_RECORD_FACTOR = 4
_LAYER_FACTOR = 6
_WORKER_FACTOR = 3
_AT_ONCE = 1 << 13


class Jump(NamedTuple):
    """A sudden rise."""

    row: int
    """The series in which it was seen."""
    deviation: float
    """That of the series' logarithm, before the jump."""


def norm_jumps(norms: np.ndarray, losses: np.ndarray, first: int) -> dict[int, Jump]:
    """The columns from `first` on at which the whole norm jumps. Less counts if the loss jumps too."""
    logs = np.log(norms)
    rises = _rises(logs)
    places = first + np.flatnonzero(rises[first:] >= _LEAST_RISE_WITH_LOSS)
    if not len(places):
        return {}
    rise, deviation = rises[places], _deviation(rises, places)
    with_loss = loss_rose(losses, places, _LARGE_LOSS_RISE)
    is_record = logs[places] >= _highest_before(logs, places) + _RECORD_RISE
    least = np.where(with_loss, _LEAST_RISE_WITH_LOSS, _LEAST_RISE)
    jumped = (rise >= least) & (is_record | (rise >= np.where(with_loss, 0.5, 1) * _DEVIATIONS * deviation))
    return {
        int(place): Jump(0, own)
        for place, own, bar in zip(places[jumped], deviation[jumped], least[jumped])
        if place >= SETTLED or _stands_alone(logs, place, bar)
    }


def loss_rose(losses: np.ndarray, places: np.ndarray, share: float = _LEAST_LOSS_RISE) -> np.ndarray:
    """Whether at each place the loss rose by that share of itself, and out of its noise."""
    rises = _rises(np.log(losses))
    return rises[places] >= np.maximum(np.log1p(share), _DEVIATIONS * _deviation(rises, places))


def loss_jumps(losses: np.ndarray, first: int) -> dict[int, float]:
    """The columns from `first` on at which the loss jumps, each with the loss's deviation before it.

    The losses of small batches have a long tail upwards, so a jump must also stand out among the logarithms,
    or be several times any in the recent past.
    """
    rises = _rises(losses)
    places = np.flatnonzero((rises > 0) & (rises >= _LEAST_LOSS_RISE * abs(losses - rises)))
    places = places[places >= first]
    if not len(places):
        return {}
    # Early on, too little is known of the noise for anything but a leap far above all earlier rows.
    early = [
        p for p in places[places < SETTLED] if p >= 3 and losses[p] >= _RECORD_FACTOR * losses[:p].max() > 0.1
    ]
    places = places[places >= SETTLED]
    # Nearly every row of a noisy loss gets this far, and counting is much quicker than sorting.
    places = places[
        _over_past(rises, places, lambda past, own: (past > own[:, None] / 3).sum(axis=1)) <= PAST / 8
    ]
    deviation = _deviation(rises, places)
    is_record = rises[places] >= _RECORD_FACTOR * _highest_before(rises, places)
    jumped = (rises[places] >= _DEVIATIONS * deviation) & (
        loss_rose(losses, places) | is_record & (places >= PAST / 4)
    )
    return dict.fromkeys(map(int, early), 0.0) | dict(
        zip(places[jumped].tolist(), deviation[jumped].tolist())
    )


def part_jumps(norms: np.ndarray, first: int, workers: bool) -> dict[int, Jump]:
    """The columns from `first` on at which one layer or worker jumps.

    There are many rows and they are noisier than their total, so the bar is higher: a multiple of the largest
    of the last steps, in a row that had a gradient on each of them, while the other rows stayed calm.
    """
    first = max(first, SETTLED)
    if not len(norms) or norms.shape[1] <= first:
        return {}
    ceiling, span = norms[:, first - SETTLED :].astype(np.float32), 1
    while span < SETTLED:
        ceiling, span = np.maximum(ceiling[:, span:], ceiling[:, :-span]), 2 * span
    ceiling = ceiling[:, :-1]
    excess = norms[:, first:] / ceiling
    passed = (excess >= (_WORKER_FACTOR if workers else _LAYER_FACTOR)) & (excess < np.inf)
    found = {}
    for column in np.flatnonzero(passed.any(axis=0)):
        row, place = int(np.where(passed[:, column], excess[:, column], 0).argmax()), int(column) + first
        logs = np.log(norms[row, max(0, place - PAST - LEVEL_ROWS) : place + 1])
        rises = _rises(logs)
        steady = np.isfinite(logs[-SETTLED - 1 : -1]).all()
        # An unusual batch lifts many layers, some by a lot. Two rows may be a layer's weight and bias.
        third = np.sort(np.append(np.nan_to_num(excess[:, column], posinf=0), [0, 0]))[-3]
        alone = workers or third < max(1.25, excess[row, column] / 10)
        deviation = float(_deviation(rises, np.array([len(rises) - 1]))[0])
        if steady and alone and rises[-1] >= _DEVIATIONS * deviation:
            found[place] = Jump(row, deviation)
    return found


def norm_extent(norms: np.ndarray, place: int) -> tuple[int, bool]:
    """The last column of the event that starts at `place`, and whether the series came back down."""
    before, after = (
        np.log(norms[max(0, place - SETTLED) : place]),
        np.log(norms[place : place + LONGEST_EVENT + 1]),
    )
    last, recovered = extent(after > max(median(before) + log(2), quantile(before, 0.9) + log(1.5)))
    return place + last, recovered


def extent(high: np.ndarray) -> tuple[int, bool]:
    """The last row of an event that starts at the first, and whether it is over. Three calm rows end it."""
    high = np.append(True, high[1:])
    calm = np.flatnonzero(np.convolve(~high, np.ones(3), "full")[: len(high)] == 3)
    if len(calm):
        return int(calm[0]) - 3, True
    return int(np.flatnonzero(high)[-1]), not high[-1]


def _rises(values: np.ndarray) -> np.ndarray:
    values = np.where(np.isfinite(values), values, np.nan)
    return values - np.append(np.nan, trailing_median(values, LEVEL_ROWS)[:-1])


def _deviation(rises: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The spread of the rises before each place, as a normal deviation, with a margin where they are few.

    It is taken from the upper side, since a norm's logarithm has a long tail downwards.
    """

    def spread(past: np.ndarray, _: np.ndarray) -> np.ndarray:
        margin = 1 + SETTLED / 4 / np.maximum(np.isfinite(past).sum(axis=1), SETTLED)
        return np.nan_to_num(quantile(past, 0.9) - median(past)) / 1.28 * margin

    return np.where(places < LEVEL_ROWS, 0, _over_past(rises, places, spread))


def _highest_before(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return _over_past(values, places, lambda past, _: np.fmax.reduce(past, axis=1))


def _over_past(
    rises: np.ndarray, places: np.ndarray, measure: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Applies `measure` to the rises before each place, one row for each, and to its own."""
    pasts = sliding_window_view(np.pad(rises, (PAST, 0), constant_values=np.nan), PAST)
    parts = np.split(places, range(_AT_ONCE, len(places), _AT_ONCE))
    return np.concatenate([measure(pasts[part], rises[part]) for part in parts])


def _stands_alone(logs: np.ndarray, place: int, least: float) -> bool:
    """Tells an early spike from a start, such as LoRA's, in which the norm climbs from almost nothing."""
    after = logs[place + 1 : place + LEVEL_ROWS]
    if not len(after):
        return place >= LEVEL_ROWS // 2 and logs[place] - logs[:place].max() >= 2 * _LEAST_RISE
    return bool(logs[place] - max(logs[max(0, place - 3) : place].max(), median(after)) >= least)
