"""`always_clipped` and `skipping`: a safeguard that acts on most steps, where it should on a few."""

from collections.abc import Iterator

import numpy as np

from .._recording import NORM
from .finding import Finding, finding
from .history import History
from .stretches import best_stretches, clusters, median

_CLIPPED_SHARE = 0.9
_LEAST_CLIPPED = 30
_LEAST_RUN = 10
_LEAST_SKIPS = 3
_SKIP_GAP = 25


def always_clipped(history: History) -> Iterator[Finding]:
    if "Percentile(" in str(history.recording.options.get("clip")):  # It clips most steps by design.
        return
    table = history.series("clip/factor")
    norms = history.series(NORM).at(table.steps)[0]
    usable = np.isfinite(table.row) & ~np.isinf(norms)
    steps, factors, norms = table.steps[usable], table.row[usable], norms[usable]
    for stretch in best_stretches((factors < 1)[None] - _CLIPPED_SHARE, 0):
        whole = len(steps) >= _LEAST_RUN and stretch.length >= _CLIPPED_SHARE * len(steps)
        # Clipping through the first steps of training is normal, so it must cover most of the run or go on.
        lasting = stretch.length >= len(steps) / 2 or stretch.last >= 0.95 * (len(steps) - 1)
        factor, norm = float(median(factors[stretch.columns])), float(median(norms[stretch.columns]))
        if (whole or (lasting and stretch.length >= _LEAST_CLIPPED)) and factor < 0.95:
            share = (factors[stretch.columns] < 1).mean()
            sentences = [
                f"{share:.0%} of the steps were clipped, typically to {factor:.2g} of their size.",
                "The limit, not the gradient, now sets the size of a step.",
                f"Check the limit against the usual norm, {norm:.3g}," if norm > 0 else "Check the limit,",
                "and that the loss is a mean, not a sum.",
            ]
            span = steps[stretch.first], steps[stretch.last]
            yield finding("always_clipped", span, sentences, share=share, clip_factor=factor, norm=norm)


def skipping(history: History, causes: list[Finding]) -> Iterator[Finding]:
    """`causes` are the other findings. One that began on the first skipped step names the layer and rank."""
    table = history.series("skip/skipped")
    overflowed = np.isinf(history.series(NORM).at(table.steps)[0])
    by_step = {cause["step"]: cause for cause in causes if cause["kind"] in ("spike", "nonfinite")}
    for places in clusters(np.flatnonzero(table.row == 1), _SKIP_GAP):
        if len(places) < _LEAST_SKIPS:
            continue
        span = table.steps[places[0]], table.steps[places[-1]]
        total, overflows = int(places[-1] - places[0]) + 1, int(overflowed[places].sum())
        sentences = [
            f"{len(places):,} of {total:,} steps were skipped, and their batches lost.",
            f"In {overflows:,} the norm was not finite: check those batches, and the precision."
            if overflows
            else "Check whether the data changed here, or the skip rule is too strict for this run.",
        ]
        cause = by_step.get(int(span[0]))
        origin = (cause["parameter"], cause["rank"]) if cause else (None, None)
        yield finding(
            "skipping", span, sentences, *origin, skipped=len(places), steps=total, nonfinite=overflows
        )
