"""`growth`: a slow, lasting rise of the norm."""

from collections.abc import Iterator
from math import log

import numpy as np

from .._recording import LAYER_NORMS, NORM
from .finding import Finding, finding, largest_rise, times
from .history import ZERO, History
from .stretches import median, noise

_LEAST_STEPS = 24
_LEAST_RISE = log(3)
_LEAST_RISE_THAT_ENDED = log(20)


def find(history: History) -> Iterator[Finding]:
    table = history.series(NORM)
    table = table.select(np.isfinite(table.row) & (table.row > 0))
    if len(table.steps) < _LEAST_STEPS:
        return
    logs = np.log(table.row)
    parts = np.array_split(np.arange(len(logs)), min(len(logs) // 5, 40))
    levels = np.array([np.median(logs[part]) for part in parts])
    if (span := _slow_rise(levels)) is None:
        return
    low, high = parts[span[0]], parts[span[1]]
    steps, series = table.steps, logs

    name = share = None
    if (layers := history.trend(LAYER_NORMS)) is not None:
        before, after = (median(_between(layers.steps, layers.values, steps[part])) for part in (low, high))
        if largest := largest_rise(before, after):
            name, share = history.recording.subjects(LAYER_NORMS)[largest[0]], largest[1]
            own = layers.select(layers.values[largest[0]] > 2 * ZERO)
            if share >= 0.5 and len(own.steps) >= _LEAST_STEPS:  # It shows there before it does in the total.
                steps, series = own.steps, np.log(own.values[largest[0]])
    last = table.steps[high[-1]]
    first = _onset(steps[steps <= last], series[steps <= last])
    start, end = np.exp(levels[list(span)])
    sentences = [
        f"the gradient norm slowly grew {times(end / start)} times, from {start:.3g} to {end:.3g}.",
        f"{share:.0%} of the rise is in {name}." if name else "",
        "This often comes before a divergence.",
        "Check the learning rate, the weight decay, and whether activations or attention logits are growing.",
    ]
    yield finding(
        "growth", (first, last), sentences, name, ratio=end / start, usual_norm=start, norm=end, share=share
    )


def _slow_rise(levels: np.ndarray) -> tuple[int, int] | None:
    """The parts of the run at which the largest rise began and peaked, unless it is a jump or harmless."""
    gains = levels - np.minimum.accumulate(levels)
    high = int(gains.argmax())
    low = int(levels[: high + 1].argmin())
    rise, increments = gains[high], np.diff(levels[low : high + 1])
    if len(increments) < 3 or rise - increments.max() < max(rise / 3, log(2)):
        return None
    if rise < max(_LEAST_RISE, 6 * noise(increments)):
        return None
    # Healthy norms also climb: out of a plateau, and then fall, or in a warm-up, and then stay.
    fell_back = levels[-1] < levels[high] - rise / 3
    settled_early = levels[len(levels) // 2] > levels[high] - rise / 4
    return None if (fell_back or settled_early) and rise < _LEAST_RISE_THAT_ENDED else (low, high)


def _between(steps: np.ndarray, values: np.ndarray, part: np.ndarray) -> np.ndarray:
    start = max(0, int(np.searchsorted(steps, part[0], side="right")) - 1)
    return values[:, start : max(start + 1, int(np.searchsorted(steps, part[-1], side="right")))]


def _onset(steps: np.ndarray, logs: np.ndarray) -> int:
    """The knee of the best fit of two joined lines, the second rising. The first may not rise."""
    stride = max(1, len(steps) // 2048)
    steps, logs = steps[::stride], logs[::stride]
    time = (steps - steps[0]) / max(1, steps[-1] - steps[0])
    fits = []
    for knee in np.unique(np.linspace(0, max(0, len(steps) - 4), 256).astype(int)):
        since = time - time[knee]
        # The fall at the start of training flattens out, so it is fitted against the logarithm of time.
        early = np.log(np.minimum(time, time[knee]) + 0.02)
        basis = np.stack([np.ones_like(time), since.clip(min=0), early], axis=1)
        weights = np.linalg.lstsq(basis, logs, rcond=None)[0]
        if weights[2] > 0:
            basis = basis[:, :2]
            weights = np.linalg.lstsq(basis, logs, rcond=None)[0]
        fits.append((weights[1] <= 0, float(((basis @ weights - logs) ** 2).sum()), int(steps[knee])))
    return min(fits)[2]
