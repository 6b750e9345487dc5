"""`always_clipped` and `skipping`: a safeguard that acts on most steps, where it should on a few."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._bins import Bins, Means
from .._catalog import NORM, Catalog
from .._tables import Block, Table, stacked
from .finding import Finding, finding
from .nonfinite import SCALER_START, SKIPS_IN_A_ROW
from .stretches import best_stretches, clusters, median
from .trends import MOST_BINS

_CLIPPED_SHARE = 0.9
_LEAST_CLIPPED = 30
_LEAST_RUN = 10
_DRASTIC_FACTOR = 0.01
"""Fine-tuning at the usual limit of 1 often clips every step, but not by this much."""
_LEAST_SKIPS = 3
_SKIP_GAP = 25


class Clipping:
    """Counts clipped steps over bins, and finds the stretch in which nearly all were."""

    families = ("clip/factor", NORM)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._counts, self._logs = Bins(MOST_BINS, np.add), Means(MOST_BINS)
        self._last_step = 0

    def add(self, block: Block) -> None:
        rows = stacked(block, self.families, block["clip/factor"].steps)
        factors, norms = rows.values
        rows = rows.select(np.isfinite(factors) & ~np.isinf(norms) & (norms != 0))
        self._counts.add(Table(rows.steps, np.vstack([rows.row < 1, np.ones(len(rows.steps))])))
        self._logs.add(Table(rows.steps, np.log(rows.values)))
        self._last_step = int(rows.steps.max(initial=self._last_step))

    def findings(self) -> Iterator[Finding]:
        counts, logs = self._counts.table(), self._logs.table()
        by_design = "Percentile(" in str(self._catalog.options.get("clip"))
        if counts is None or logs is None or by_design:
            return
        clipped, rows = counts.values
        for stretch in best_stretches((clipped - _CLIPPED_SHARE * rows)[None], 0):
            length, total = rows[stretch.columns].sum(), rows.sum()
            whole = total >= _LEAST_RUN and length >= _CLIPPED_SHARE * total
            # Clipping through the first steps of training is normal, so it must cover most of the run or go
            # on.
            lasting = length >= total / 2 or rows[stretch.last + 1 :].sum() <= 0.05 * total
            factor, norm = np.exp(median(logs.values[:, stretch.columns]))
            if (whole or (lasting and length >= _LEAST_CLIPPED)) and factor < 0.95:
                share = clipped[stretch.columns].sum() / length
                sentences = [
                    f"{share:.0%} of the steps were clipped, typically to {factor:.2g} of their size.",
                    "The limit, not the gradient, now sets the size of a step.",
                    f"Check the limit against the usual norm, {norm:.3g},"
                    if norm > 0
                    else "Check the limit,",
                    "and that the loss is a mean, not a sum.",
                ]
                last = self._last_step if stretch.last == len(rows) - 1 else counts.steps[stretch.last]
                yield finding(
                    "always_clipped",
                    "warning" if factor < _DRASTIC_FACTOR else "note",
                    (counts.steps[stretch.first], last),
                    sentences,
                    share=share,
                    clip_factor=factor,
                    norm=norm,
                )


@dataclass
class _Skips:
    """Skipped steps that are near each other."""

    first_step: int
    first_row: int
    last_step: int = 0
    last_row: int = 0
    count: int = 0
    overflows: int = 0


class Skipping:
    """Gathers skipped steps into series."""

    families = ("skip/skipped", NORM)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._series: list[_Skips] = []
        self._seen = self._in_a_row = 0

    def add(self, block: Block) -> None:
        table = block["skip/skipped"]
        skipped, overflowed = table.row == 1, np.isinf(block[NORM].at(table.steps)[0])
        for places in clusters(np.flatnonzero(skipped), _SKIP_GAP):
            if not self._series or self._seen + places[0] - self._series[-1].last_row > _SKIP_GAP:
                if self._series and self._series[-1].count < _LEAST_SKIPS:
                    self._series.pop()
                self._series.append(_Skips(int(table.steps[places[0]]), self._seen + int(places[0])))
            skips = self._series[-1]
            skips.last_step, skips.last_row = int(table.steps[places[-1]]), self._seen + int(places[-1])
            skips.count += len(places)
            skips.overflows += int(overflowed[places].sum())
        self._in_a_row = self._in_a_row + len(skipped) if skipped.all() else int(skipped[::-1].argmin())
        self._seen += len(skipped)

    def findings(self) -> Iterator[Finding]:
        return (self._explain(skips) for skips in self._series if skips.count >= _LEAST_SKIPS)

    def _explain(self, skips: _Skips) -> Finding:
        total = skips.last_row - skips.first_row + 1
        is_stuck = skips is self._series[-1] and self._in_a_row >= SKIPS_IN_A_ROW
        has_scaler = self._catalog.options.get("scaler") is True
        is_routine = has_scaler and skips.overflows == skips.count and skips.last_step <= SCALER_START
        sentences = [
            f"{skips.count:,} of {total:,} steps were skipped, and their batches lost.",
            f"In {skips.overflows:,} the norm was not finite: check those batches, and the precision."
            if skips.overflows
            else "Check whether the data changed here, or the skip rule is too strict for this run.",
        ]
        if is_stuck:
            sentences.insert(
                1, f"The last {self._in_a_row:,} steps in a row were, so the model is not training."
            )
        if is_routine:
            sentences[-1] = "A loss scaler starts like this, while it finds its scale."
        return finding(
            "skipping",
            "note" if is_routine else "failure" if is_stuck else "warning",
            (skips.first_step, skips.last_step),
            sentences,
            skipped=skips.count,
            steps=total,
            nonfinite=skips.overflows,
        )
