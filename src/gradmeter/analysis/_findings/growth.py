"""`growth`: a slow, lasting rise of the norm."""

from collections.abc import Iterator
from math import log
from typing import NamedTuple

import numpy as np

from .._bins import Means
from .._catalog import LAYER_NORMS, LOSS, NORM, Catalog
from .._tables import Block, Table
from .finding import Finding, finding, largest_rise, times
from .stretches import median, noise
from .trends import MOST_BINS, ZERO, Trends

LEAST_ROWS = 24
_LEAST_RISE_FROM_ONE_LAYER = log(2)
_LEAST_RISE = log(3)
_LEAST_RISE_IF_LEARNING = log(5)
_LEAST_RISE_THAT_SLOWS = log(10)
_LEAST_RISE_THAT_ENDED = log(20)
_LOOKS = 24
"""The norm is looked at each time that the run has become longer by one part in this many."""


class _Rise(NamedTuple):
    """From the part of the run with the lowest norm to a later one with the highest."""

    steps: tuple[int, int]
    norms: tuple[float, float]
    losses: tuple[float, float]
    layer: str | None
    share: float | None
    driver: str | None
    """That layer, if it has risen far more than the rest."""
    logs: Table
    """The series in which its onset shows best."""

    @property
    def is_mild(self) -> bool:
        """Within what a model does as it sharpens, while its loss falls."""
        return self.losses[1] < self.losses[0] and log(self.norms[1] / self.norms[0]) < _LEAST_RISE_THAT_SLOWS


class Growth:
    """The onset is fixed once a rise is more than mild, and the finding stands while the rise does."""

    families = (NORM, LOSS, LAYER_NORMS)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._whole, self._layers = Means(MOST_BINS), Trends(catalog)
        self._rows, self._next_look = 0, LEAST_ROWS
        self._rise: _Rise | None = None
        self._last_rise: _Rise | None = None
        self._onset = 0

    def add(self, block: Block) -> None:
        norm = block[NORM].select(np.isfinite(block[NORM].row) & (block[NORM].row > 0))
        whole = Table(norm.steps, np.vstack([np.log(norm.row), block[LOSS].at(norm.steps)]))
        layers = Table(norm.steps, block[LAYER_NORMS].at(norm.steps))
        start = 0
        while start < len(norm.steps):
            end = min(start + self._next_look - self._rows, len(norm.steps))
            self._whole.add(whole.select(slice(start, end)))
            if len(layers.values):
                self._layers.take(LAYER_NORMS, layers.select(slice(start, end)))
            self._rows, start = self._rows + end - start, end
            if self._rows == self._next_look:
                self._next_look += max(4, self._rows // _LOOKS)
                self._look()

    def findings(self) -> Iterator[Finding]:
        if (rise := self._rise) is None or self._catalog.description.get("norm") == "scaled":
            return
        (start, end), (loss_before, loss) = rise.norms, rise.losses
        is_learning = loss < 0.9 * loss_before
        sentences = [
            f"the gradient norm slowly grew {times(end / start)} times, from {start:.3g} to {end:.3g}.",
            f"{rise.share:.0%} of the rise is in {rise.layer}." if rise.layer else "",
            f"That layer gained on the others before the whole norm turned, near step {rise.steps[0]}."
            if rise.driver and self._onset < rise.steps[0]
            else "",
            f"The loss still fell, from {loss_before:.3g} to {loss:.3g}, but a divergence may follow."
            if is_learning
            else "This often comes before a divergence.",
            "Check the learning rate, the weight decay, "
            "and whether activations or attention logits are growing.",
        ]
        evidence = {"ratio": end / start, "usual_norm": start, "norm": end, "share": rise.share}
        span = self._onset, max(self._onset, rise.steps[1])
        yield finding(
            "growth", "note" if rise.is_mild else "warning", span, sentences, rise.layer, None, **evidence
        )

    def _look(self) -> None:
        if (whole := self._whole.table()) is None:
            return
        self._rise = _find_rise(whole, self._layers)
        if rise := self._rise:
            if not (self._last_rise and _goes_on(self._last_rise, rise, whole)):
                self._onset = _onset(rise.logs.select(rise.logs.steps <= rise.steps[1]))
                # A layer that has gained on the others all along does not show when the norm turned.
                if self._onset <= rise.logs.steps[0]:
                    self._onset = _onset(whole.select(whole.steps <= rise.steps[1]))
            self._last_rise = rise if self._last_rise or not rise.is_mild else None


def _goes_on(earlier: _Rise, later: _Rise, whole: Table) -> bool:
    """It is another rise if the norm has fallen back in between, or a layer has come to drive it."""
    since = whole.row[whole.steps > earlier.steps[1]]
    near_the_start = min(np.log(earlier.norms).mean(), log(earlier.norms[0]) + _LEAST_RISE)
    has_fallen_back = (since < near_the_start).sum() > max(len(since) / 4, 5)
    return not has_fallen_back and later.driver in (None, earlier.driver)


def _find_rise(whole: Table, trends: Trends) -> _Rise | None:
    count = min(len(whole.steps) // 5, 40)
    edges = np.arange(count + 1) * len(whole.steps) // count
    places = edges[:-1, None] + np.arange(np.diff(edges).max())
    levels = median(np.where(places < edges[1:, None], whole.row[places.clip(max=edges[-1] - 1)], np.nan))
    if (span := _slow_rise(levels)) is None:
        return None
    low, high = (whole.steps[edges[part] : edges[part + 1]] for part in span)

    rise = levels[span[1]] - levels[span[0]]
    name = share = lead = None
    if (layers := trends.trend(LAYER_NORMS)) is not None:
        before, after = _typical(layers, low), _typical(layers, high)
        if largest := largest_rise(before, after):
            row, share = largest
            name = trends.catalog.subjects(LAYER_NORMS)[row]
            rest_before, rest_after = (
                np.nansum(np.delete(norms, row) ** 2) ** 0.5 for norms in (before, after)
            )
            own = after[row] / before[row]
            if own >= (3 if rise >= _LEAST_RISE else 8) * rest_after / rest_before:
                lead = _lead(layers, row, calm=after / before < 2 * rest_after / rest_before)
    if lead is None and rise < _LEAST_RISE:
        return None
    losses = float(_typical(whole, low)[1]), float(_typical(whole, high)[1])
    if losses[1] < 0.9 * losses[0] and lead is None and _is_modest(levels[span[0] :]):
        return None  # A model that is learning sharpens in all its layers, up to a point.
    start, end = np.exp(levels[list(span)])
    logs = lead or Table(whole.steps, whole.values[:1])
    return _Rise(
        (int(low[0]), int(high[-1])), (start, end), losses, name, share, name if lead else None, logs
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
    leads = leads[np.isfinite(leads).sum(axis=1) >= max(LEAST_ROWS, 0.9 * np.isfinite(logs[row]).sum())]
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
