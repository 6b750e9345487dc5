"""Decides which steps of a series are sudden rises. Everything here is in logarithms."""

from math import log

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .stretches import median, quantile

LEVEL_STEPS = 9
"""A step is compared with the median of this many before it: few, so that it follows a falling norm."""
REACH = 64
"""The steps on each side that show how much a series usually varies."""
SETTLED = 16
"""With fewer steps than this behind it, a run has no usual size yet, and a rise must also fall back."""

_LEAST_RISE = log(4)
_LEAST_RISE_WITH_LOSS = log(2)
_LEAST_LOSS_RISE = log(1.25)
_DEVIATIONS = 5.5
_LAYER_FACTOR = 6
_WORKER_FACTOR = 3


def norm_jumps(norms: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """The columns at which the whole norm jumps. A smaller jump counts if the loss jumps too."""
    logs = np.log(norms)
    rises, loss_rises = _rises(logs), _rises(np.log(losses))
    places = np.flatnonzero(rises >= _LEAST_RISE_WITH_LOSS)
    rise, loss_rise = rises[places], loss_rises[places]
    with_loss = loss_rise >= np.maximum(_LEAST_LOSS_RISE, _DEVIATIONS * _deviation(loss_rises, places))
    jumped = (rise >= _DEVIATIONS * _deviation(rises, places)) & ((rise >= _LEAST_RISE) | with_loss)
    return np.array([p for p in places[jumped] if p >= SETTLED or _stands_alone(logs, p)], int)


def part_jumps(norms: np.ndarray, workers: bool) -> dict[int, int]:
    """The columns at which one layer or worker jumps, each with its row.

    There are many rows and they are noisier than their total, so the bar is higher: a multiple of the largest
    of the last steps, in a row that had a gradient on each of them, while the other rows stayed calm.
    """
    if not len(norms) or norms.shape[1] <= SETTLED:
        return {}
    ceiling, span = norms.astype(np.float32), 1
    while span < SETTLED:
        ceiling, span = np.maximum(ceiling[:, span:], ceiling[:, :-span]), 2 * span
    ceiling = ceiling[:, :-1]
    excess = norms[:, SETTLED:] / ceiling
    passed = (excess >= (_WORKER_FACTOR if workers else _LAYER_FACTOR)) & (excess < np.inf)
    found = {}
    for column in np.flatnonzero(passed.any(axis=0)):
        row, place = int(np.where(passed[:, column], excess[:, column], 0).argmax()), int(column) + SETTLED
        start = max(0, place - REACH - LEVEL_STEPS)
        logs = np.log(norms[row, start : place + REACH + 1])
        here, rises = place - start, _rises(logs)
        steady = np.isfinite(logs[here - SETTLED : here]).all()
        # An unusual batch lifts many layers, some by a lot. Two rows may be a layer's weight and bias.
        third = np.sort(np.append(np.nan_to_num(excess[:, column], posinf=0), [0, 0]))[-3]
        alone = workers or third < max(1.25, excess[row, column] / 10)
        if steady and alone and rises[here] >= _DEVIATIONS * _deviation(rises, np.array([here]))[0]:
            found[place] = row
    return found


def extent(norms: np.ndarray, place: int) -> tuple[int, bool]:
    """The last column of the event that starts at `place`, and whether the series came back down."""
    logs = np.log(norms[max(0, place - SETTLED) : place + REACH + 1])
    before, after = np.split(logs, [min(place, SETTLED)])
    high = after > max(median(before) + log(2), quantile(before, 0.9) + log(1.5))
    high[0] = True
    calm = np.flatnonzero(np.convolve(~high, np.ones(4), "full")[: len(high)] == 4)
    if len(calm):
        return place + int(calm[0]) - 4, True
    return place + int(np.flatnonzero(high)[-1]), not high[-1]


def _rises(logs: np.ndarray) -> np.ndarray:
    logs = np.where(np.isfinite(logs), logs, np.nan)
    before = sliding_window_view(np.pad(logs, (LEVEL_STEPS, 0), constant_values=np.nan), LEVEL_STEPS)
    return logs - median(before[:-1])


def _deviation(rises: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The spread of the rises around each place, as a normal deviation.

    It is taken from the upper side, since a norm's logarithm has a long tail downwards.
    """
    around = sliding_window_view(np.pad(rises, REACH, constant_values=np.nan), 2 * REACH + 1)[places]
    around[:, REACH : REACH + LEVEL_STEPS // 2 + 1] = np.nan  # The jump itself, until the level catches up.
    return np.nan_to_num(quantile(around, 0.9) - median(around)) / 1.28


def _stands_alone(logs: np.ndarray, place: int) -> bool:
    """Tells an early spike from a start, such as LoRA's, in which the norm climbs from almost nothing."""
    after = logs[place + 1 : place + 1 + SETTLED]
    if not len(after):
        return place >= LEVEL_STEPS // 2 and logs[place] - logs[:place].max() >= 2 * _LEAST_RISE
    return bool(logs[place] - max(logs[max(0, place - 3) : place].max(), median(after)) >= _LEAST_RISE)
