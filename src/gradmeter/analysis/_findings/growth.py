"""`growth`: a slow, lasting rise of the norm."""

from collections.abc import Iterator
from math import log

import numpy as np

from .._recording import LAYER_NORMS, NORM
from .._tables import Table
from .finding import Finding, finding, largest_rise, times
from .history import ZERO, History
from .stretches import median, noise

_LEAST_STEPS = 24
_LEAST_RISE_FROM_ONE_LAYER = log(2)
_LEAST_RISE = log(3)
_LEAST_RISE_IF_LEARNING = log(5)
_LEAST_RISE_THAT_SLOWS = log(10)
_LEAST_RISE_THAT_ENDED = log(20)


def find(history: History) -> Iterator[Finding]:
    table = history.series(NORM)
    table = table.select(np.isfinite(table.row) & (table.row > 0))
    if len(table.steps) < _LEAST_STEPS:
        return
    parts = [
        table.select(part)
        for part in np.array_split(np.arange(len(table.steps)), min(len(table.steps) // 5, 40))
    ]
    levels = np.log([np.median(part.row) for part in parts])
    if (span := _slow_rise(levels)) is None:
        return
    low, high = parts[span[0]].steps, parts[span[1]].steps

    rise = levels[span[1]] - levels[span[0]]
    name = share = lead = None
    if (layers := history.trend(LAYER_NORMS)) is not None:
        before, after = _typical(layers, low), _typical(layers, high)
        if largest := largest_rise(before, after):
            row, share = largest
            name = history.recording.subjects(LAYER_NORMS)[row]
            rest_before, rest_after = (
                np.nansum(np.delete(norms, row) ** 2) ** 0.5 for norms in (before, after)
            )
            own = after[row] / before[row]
            if own >= (3 if rise >= _LEAST_RISE else 8) * rest_after / rest_before:
                lead = _lead(layers, row, calm=after / before < 2 * rest_after / rest_before)
    if lead is None and rise < _LEAST_RISE:
        return
    losses = [_typical(history.series("loss"), steps)[0] for steps in (low, high)]
    learning = losses[1] < 0.9 * losses[0]
    if learning and lead is None and _is_modest(levels[span[0] :]):
        return  # A model that is learning sharpens in all its layers, up to a point.

    logs = lead or Table(table.steps, np.log(table.values))
    start, end = np.exp(levels[list(span)])
    sentences = [
        f"the gradient norm slowly grew {times(end / start)} times, from {start:.3g} to {end:.3g}.",
        f"{share:.0%} of the rise is in {name}." if name else "",
        f"The loss still fell, from {losses[0]:.3g} to {losses[1]:.3g}, but a divergence may follow."
        if learning
        else "This often comes before a divergence.",
        "Check the learning rate, the weight decay, and whether activations or attention logits are growing.",
    ]
    steps = _onset(logs.select(logs.steps <= high[-1])), high[-1]
    yield finding(
        "growth", steps, sentences, name, ratio=end / start, usual_norm=start, norm=end, share=share
    )


def _slow_rise(levels: np.ndarray) -> tuple[int, int] | None:
    """The parts of the run at which the largest rise began and peaked, unless it is a jump or harmless."""
    gains = levels - np.minimum.accumulate(levels)
    high = int(gains.argmax())
    low = int(levels[: high + 1].argmin())
    rise, increments = gains[high], np.diff(levels[low : high + 1])
    if len(increments) < 3 or rise - increments.max() < max(rise / 3, log(1.5)):
        return None
    if rise < max(_LEAST_RISE_FROM_ONE_LAYER, 6 * noise(increments)):
        return None
    # Healthy norms also climb: out of a plateau, and then fall, or in a warm-up, and then stay.
    fell_back = levels[-1] < levels[high] - rise / 3
    settled_early = median(levels[len(levels) // 2 - 1 :][:3]) > levels[high] - rise / 4
    return None if (fell_back or settled_early) and rise < _LEAST_RISE_THAT_ENDED else (low, high)


def _is_modest(levels: np.ndarray) -> bool:
    """Whether a rise is small, or not large and levelling off in its last third."""
    time, last = np.arange(len(levels)), slice(-max(3, len(levels) // 3), None)
    slope, last_slope = np.polyfit(time, levels, 1)[0], np.polyfit(time[last], levels[last], 1)[0]
    return bool(
        np.ptp(levels) < (_LEAST_RISE_THAT_SLOWS if last_slope < 0.7 * slope else _LEAST_RISE_IF_LEARNING)
    )


def _typical(table: Table, steps: np.ndarray) -> np.ndarray:
    """Each row's median over the columns that cover `steps`."""
    start, end = np.searchsorted(table.steps, steps[[0, -1]], side="right")
    return median(table.values[:, max(0, start - 1) : max(1, end)])


def _lead(layers: Table, row: int, calm: np.ndarray) -> Table | None:
    """A layer's log norm less that of the `calm` layer most like it, so that what they share cancels."""
    logs = np.where(layers.values > 2 * ZERO, np.log(layers.values), np.nan)
    leads = logs[row] - logs[calm]
    leads = leads[np.isfinite(leads).sum(axis=1) >= max(_LEAST_STEPS, 0.9 * np.isfinite(logs[row]).sum())]
    if not len(leads):
        return None
    lead = leads[noise(leads).argmin()]
    return Table(layers.steps, lead[None]).select(np.isfinite(lead))


def _onset(table: Table) -> int:
    """The knee of the best fit of a curve that is flat or falling, joined to a rising line."""
    table = table.select(slice(None, None, max(1, len(table.steps) // 2048)))
    steps, logs = table.steps, table.row
    time = (steps - steps[0]) / max(1, steps[-1] - steps[0])
    fits = []
    for knee in np.unique(np.linspace(0, max(0, len(steps) - 4), 256).astype(int)):
        # The fall at the start of training flattens out, so it is fitted against the logarithm of time.
        early = np.log(np.minimum(time, time[knee]) + 0.02)
        basis = np.stack([np.ones_like(time), (time - time[knee]).clip(min=0), early], axis=1)
        weights = np.linalg.lstsq(basis, logs, rcond=None)[0]
        if weights[2] > 0:
            basis = basis[:, :2]
            weights = np.linalg.lstsq(basis, logs, rcond=None)[0]
        fits.append((weights[1] <= 0, float(((basis @ weights - logs) ** 2).sum()), int(steps[knee])))
    return min(fits)[2]
