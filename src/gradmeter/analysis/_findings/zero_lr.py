"""`zero_lr`: every learning rate is 0 for a long stretch."""

from collections.abc import Iterator

import numpy as np

from .._catalog import LOSS, NORM, RATES, Catalog
from .._tables import Block
from .finding import Finding, Severity, finding
from .levels import Levels
from .nonfinite import SCALER_START
from .spells import Spell, Spells

_LEAST_ROWS, _LEAST_RUN = 20, 8
_TAIL = 0.05
"""A schedule that ends within this share of the run's end has cost little."""


class ZeroRate:
    """Finds spells in which no parameter group has a rate."""

    families = (RATES, LOSS, NORM)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._spells = Spells(_LEAST_ROWS, penalty=_LEAST_ROWS)
        self._losses = Levels(1)
        self._least_rates = np.empty(0)
        """The two smallest rates above 0."""
        self._repeats = 0
        """Rows at the smaller of them."""

    def add(self, block: Block) -> None:
        steps, rates = block[RATES].steps, np.fmax.reduce(abs(block[RATES].values), initial=0)
        # A schedule stays at its first value, often 0, while a loss scaler skips the first steps.
        is_skipped = (
            (steps <= SCALER_START) & ~np.isfinite(block[NORM].at(steps)[0]) & (NORM in self._catalog)
        )
        self._spells.add(steps[~is_skipped], rates[~is_skipped] == 0)
        self._losses.add(block[LOSS])
        least = np.union1d(self._least_rates, rates[rates > 0])[:2]
        kept = self._repeats if np.array_equal(least[:1], self._least_rates[:1]) else 0
        self._least_rates, self._repeats = least, kept + int(np.isin(rates, least[:1]).sum())

    def findings(self) -> Iterator[Finding]:
        spells: list[tuple[Spell, Severity]] = [(spell, "warning") for spell in self._spells.ended]
        if ongoing := self._spells.ongoing(_LEAST_RUN):
            spells.append((ongoing, "failure" if ongoing.rows > _TAIL * self._spells.seen else "warning"))
        for spell, severity in spells:
            sentences = [
                "the learning rate was 0, so the weights did not change.",
                "Check the schedule's length against the run's, and that it is stepped once for each update."
                if spell.first_row
                else "Check the rate, the warm-up, and that the scheduler is stepped.",
            ]
            if self._is_rounded():
                severity, sentences = (
                    "note",
                    ["the learning rate was logged as 0, but it seems to be rounded."],
                )
            yield finding(
                "zero_lr", severity, (spell.first_step, spell.last_step), sentences, steps=spell.rows
            )

    def _is_rounded(self) -> bool:
        """A rounded rate comes down in stairs of its last digit, or is 0 while the loss falls."""
        if not self._catalog.is_foreign:
            return False
        if len(self._least_rates):
            least = self._least_rates[0]
            is_last_digit = np.isclose(np.log10(least), np.round(np.log10(least)), rtol=0)
            return bool(
                is_last_digit and self._repeats >= 3 and np.allclose(self._least_rates[1:] / least, 2)
            )
        if not self._losses.rows:
            return False
        first, last = self._losses.between(0, 0.1)[0], self._losses.between(0.75, 1)[0]
        return bool(first - last > 0.1 * abs(first))
