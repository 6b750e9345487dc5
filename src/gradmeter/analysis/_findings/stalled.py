"""`stalled`: a loss that never falls from where it began."""

from collections.abc import Iterator

import numpy as np

from .._catalog import LOSS, RATES, Catalog
from .._tables import Block, Table, empty, join
from .finding import Finding, finding
from .levels import Levels, hovers
from .stretches import median, noise

LEAST_ROWS = 40
_LEAST_FALL = 0.02
_VISIBLE_FALL = 0.25
"""Where noise could hide a fall of this share, nothing is claimed."""
_OPENING_ROWS = 256


class Stalled:
    """Compares the first losses with the best quarter of the run since."""

    families = (LOSS, RATES)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._levels = Levels(2)
        self._opening = empty(1)
        self._last_step = 0

    def add(self, block: Block) -> None:
        losses = block[LOSS].select(np.isfinite(block[LOSS].row))
        if len(losses.steps):
            rates = np.fmax.reduce(block[RATES].at(losses.steps), initial=np.nan)
            self._opening = join(
                [self._opening, losses.select(slice(_OPENING_ROWS - len(self._opening.steps)))]
            )
            self._levels.add(Table(losses.steps, np.vstack([losses.row, rates])))
            self._last_step = int(losses.steps[-1])

    def findings(self) -> Iterator[Finding]:
        levels = self._levels
        if (
            levels.rows < LEAST_ROWS
            or hovers(self._catalog, levels.medians[0])
            or self._is_too_soon_or_late()
        ):
            return
        opening = self._opening.row[: max(5, levels.rows // 20)]
        start, deviation = float(median(opening)), float(noise(self._opening.row))
        lowest = min(levels.between(quarter / 4, (quarter + 1) / 4)[0] for quarter in range(1, 4))
        doubt = 2.5 * deviation * (1 / len(opening) + 1 / min(levels.rows / 4, 16 * levels.counts[-1])) ** 0.5
        # With rows far apart, most of the fall may lie between the first two.
        fell_at_once = opening[0] - start > max(3 * deviation, _VISIBLE_FALL * abs(start))
        if (
            fell_at_once
            or start - lowest > max(doubt, _LEAST_FALL * abs(start))
            or doubt > _VISIBLE_FALL * abs(start)
        ):
            return
        now = levels.between(0.75, 1)[0]
        sentences = [
            f"the loss has not fallen: it was {start:.3g} at first, and is {now:.3g} now.",
            "Check the learning rate, the labels, and that the optimizer has the model's parameters.",
        ]
        span = self._opening.steps[0], self._last_step
        yield finding("stalled", "warning", span, sentences, first_loss=start, loss=now)

    def _is_too_soon_or_late(self) -> bool:
        """Little is expected in a warm-up, or of a stretch from the middle of a run."""
        rates = [self._levels.between(start, start + 0.25)[1] for start in (0.25, 0.5, 0.75)]
        return bool(
            1.2 * rates[0] < 1.1 * rates[1] < rates[2] or self._opening.steps[0] > self._last_step / 4
        )
