"""`no_gradient`: the whole norm is zero, or far under its earlier level, for most of a long stretch."""

from collections.abc import Iterator

import numpy as np

from .._catalog import LOSS, NORM, Catalog
from .._tables import Block, stacked
from .finding import Finding, Severity, finding
from .levels import Levels, hovers
from .spells import Spell, Spells

_FALL = 100
_LEAST_ROWS, _LEAST_RUN = 20, 5
_FAILURE_SHARE = 0.85
_IDLE_SHARE = 0.1


class NoGradient:
    """Compares each norm with the median of the run before it."""

    families = (LOSS, NORM)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._levels = Levels(2)
        self._spells = Spells(_LEAST_ROWS, penalty=2)
        self._usual = np.full(2, np.nan)
        """The loss and the norm before the open spell, or so far if there is none."""
        self._before: dict[int, np.ndarray] = {}
        """That, by the first step of each spell."""
        self._zeros = self._first_zero = self._last_zero = 0

    def add(self, block: Block) -> None:
        rows = stacked(block, self.families, block[NORM].steps[np.isfinite(block[NORM].row)])
        if len(zeros := rows.steps[rows.values[1] == 0]):
            self._first_zero = self._first_zero if self._zeros else int(zeros[0])
            self._zeros, self._last_zero = self._zeros + len(zeros), int(zeros[-1])
        for part, ends_window in self._levels.feed(rows):
            losses, norms = part.values
            # Gradients also vanish when there is nothing left to learn, and the loss then falls with them.
            has_fitted = (
                (losses >= 0)
                & (losses < self._usual[0] / 2)
                & (not hovers(self._catalog, self._levels.medians[0]))
            )
            self._spells.add(part.steps, ((norms == 0) | (norms < self._usual[1] / _FALL)) & ~has_fitted)
            for spell in filter(
                None, [*self._spells.ended[-1:], self._spells.open if self._spells.counts else None]
            ):
                self._before.setdefault(spell.first_step, self._usual)
            if ends_window and self._levels.rows >= _LEAST_RUN and not self._spells.open:
                self._usual = self._levels.between(0, 1)

    def findings(self) -> Iterator[Finding]:
        is_rl = hovers(self._catalog, self._levels.medians[0])
        ongoing = self._spells.ongoing(_LEAST_ROWS if is_rl else _LEAST_RUN)
        for spell in self._spells.ended:
            yield self._explain(spell, "note" if is_rl else "warning", is_rl)
        if ongoing and self._is_not_measured(ongoing):
            sentences = [
                "the logged norm is always 0, though the loss falls. The trainer may not be measuring it."
            ]
            yield finding("no_gradient", "note", (ongoing.first_step, ongoing.last_step), sentences, share=1)
        elif ongoing:
            yield self._explain(
                ongoing, "failure" if ongoing.held >= _FAILURE_SHARE * ongoing.rows else "warning", is_rl
            )
        elif not self._spells.ended and self._zeros >= max(_LEAST_RUN, _IDLE_SHARE * self._spells.seen):
            share = self._zeros / self._spells.seen
            sentences = [f"{share:.0%} of the run's steps had a zero gradient.", _advice(is_rl)]
            yield finding("no_gradient", "note", (self._first_zero, self._last_zero), sentences, share=share)

    def _is_not_measured(self, spell: Spell) -> bool:
        first, last = self._levels.between(0, 0.1)[0], self._levels.between(0.75, 1)[0]
        return (
            self._catalog.is_foreign
            and self._zeros == spell.held == self._spells.seen
            and 0 < last < 0.95 * first
        )

    def _explain(self, spell: Spell, severity: Severity, is_rl: bool) -> Finding:
        usual, share = self._before.get(spell.first_step, self._usual)[1], spell.held / spell.rows
        size = f"zero or under a hundredth of its earlier {usual:.3g}" if usual > 0 else "zero"
        sentences = [
            f"the gradient norm was {size}" + (f" on {share:.0%} of the steps." if share < 0.995 else "."),
            "The model is no longer learning." if severity == "failure" else "",
            _advice(is_rl),
        ]
        span = spell.first_step, spell.last_step
        return finding(
            "no_gradient", severity, span, sentences, usual_norm=usual, share=share, steps=spell.rows
        )


def _advice(is_rl: bool) -> str:
    if is_rl:
        return (
            "In RL a step has none if all its samples get the same reward: check the rewards and the entropy."
        )
    return "Check for saturated or dead activations, labels that are all masked, and a collapsed loss scale."
