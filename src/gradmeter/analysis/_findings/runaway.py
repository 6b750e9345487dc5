"""`attention_growth` and `activation_growth`: values in the forward pass that keep growing.

Pretrained models start with logits in the hundreds and outliers in the thousands, and healthy training
makes both grow, ever more slowly. So size alone is never a finding: a value must also be far above where it
began, and have doubled since the run was half as old, which is faster than in proportion to the steps.
"""

from collections.abc import Iterator

import numpy as np

from .finding import Finding, finding, listed, times
from .trends import ACTIVATIONS, ATTENTION_ENTROPY, ATTENTION_LOGITS, Trends

_LOGIT, _LOGIT_IF_COLLAPSED, _LOGIT_AT_ANY_PACE = 100.0, 50.0, 1000.0
"""Kimi K2 caps logits at 100. In Wortsman et al., arXiv:2309.14322, every run that passes 10,000 diverges."""
_LOGIT_RISE = 4.0
_COLLAPSED_ENTROPY = 0.1
_RMS, _RMS_RISE = 1000.0, 10.0
"""Outliers are some 50 times the rms, which at this size puts them near float16's limit."""
_SETTLED_STEP = 50
"""Until about then, activations grow quickly from the size that initialisation gave them."""


def find(trends: Trends) -> Iterator[Finding]:
    yield from _attention(trends)
    yield from _activations(trends)


def _attention(trends: Trends) -> Iterator[Finding]:
    if (table := trends.trend(ATTENTION_LOGITS)) is None:
        return
    names, (steps, logits) = trends.catalog.subjects(ATTENTION_LOGITS), table
    entropy = trends.aligned(ATTENTION_ENTROPY, names, steps)
    has_collapsed = entropy < np.minimum(_COLLAPSED_ENTROPY, _first(entropy) / 4)
    start = _first(logits)
    is_fast = logits >= 2 * logits[:, _halfway(steps)]
    is_large = (logits >= _LOGIT_AT_ANY_PACE) | (is_fast & (logits >= _LOGIT))
    is_large |= has_collapsed & is_fast & (logits >= _LOGIT_IF_COLLAPSED)
    holds = is_large & (logits >= _LOGIT_RISE * start) & _is_no_blip(logits, start)
    if not holds.any():
        return
    row, first, last, others = _event(holds, logits, names)
    peak = np.nanmax(logits[row, first:])
    sentences = [
        f"the largest attention logit of {names[row]} grew from {start[row, 0]:.3g} to",
        f"{logits[row, first]:,.0f}" + (f", and later {peak:,.0f}." if peak > logits[row, first] else "."),
        f"Its entropy fell to {np.nanmin(entropy[row, first:]):.2g} nats, so a head attends to single tokens."
        if has_collapsed[row, first:].any()
        else "",
        f"The same goes for {listed(others)}." if others else "",
        "This often comes before a divergence. Add QK-norm, or lower the learning rate.",
    ]
    evidence = {"before": start[row, 0], "max_logit": peak, "entropy": entropy[row, last]}
    span = steps[first], steps[last]
    yield finding(
        "attention_growth", "warning", span, sentences, names[row], None, **evidence, modules=1 + len(others)
    )


def _activations(trends: Trends) -> Iterator[Finding]:
    if (table := trends.trend(ACTIVATIONS)) is None:
        return
    names, (steps, sizes) = trends.catalog.subjects(ACTIVATIONS), table
    start, halfway = _first(sizes), _halfway(steps)
    pace = sizes / sizes[:, halfway]
    # A warm-up gives growth with the square of the step, or 4 times in this span.
    is_exploding = (pace >= _RMS_RISE) & (steps[halfway] >= _SETTLED_STEP)
    holds = (is_exploding | ((sizes >= _RMS) & (pace >= 2))) & (sizes >= _RMS_RISE * start)
    holds &= _is_no_blip(sizes, start) & (start > 1e-20)
    if not holds.any():
        return
    row, first, last, others = _event(holds, sizes, names)
    peak = np.nanmax(sizes[row, first:])
    sentences = [
        f"the output of {names[row]} grew from an rms of {start[row, 0]:.3g} to {peak:.3g},",
        f"{times(peak / start[row, 0])} times as much.",
        f"The same goes for {listed(others)}." if others else "",
        "Lower the learning rate, or raise the weight decay. For output logits, add a z-loss.",
    ]
    evidence = {"before": start[row, 0], "rms": peak, "modules": 1 + len(others)}
    span = steps[first], steps[last]
    yield finding("activation_growth", "warning", span, sentences, names[row], None, **evidence)


def _first(values: np.ndarray) -> np.ndarray:
    """A column of each row's first measurement."""
    return np.take_along_axis(values, np.isfinite(values).argmax(axis=1)[:, None], 1)


def _halfway(steps: np.ndarray) -> np.ndarray:
    """For each measurement, the last one at half its step or less, or else the first."""
    return (np.searchsorted(steps, steps // 2, side="right") - 1).clip(min=0)


def _is_no_blip(values: np.ndarray, start: np.ndarray) -> np.ndarray:
    """One odd batch is no growth: the measurement before must be up too, and the one after not back down."""
    before = np.hstack([start, values[:, :-1]])
    after = np.hstack([values[:, 1:], values[:, -1:]])
    return (before >= 2 * start) & ~(after < np.sqrt(before * values) / 2)


def _event(holds: np.ndarray, values: np.ndarray, names: list[str]) -> tuple[int, int, int, list[str]]:
    """The row that broke the rule first, the first and last column that any did, and the others' names."""
    first, last = np.flatnonzero(holds.any(axis=0))[[0, -1]]
    rises = np.where(holds[:, first], values[:, first] / _first(values)[:, 0], 0)
    row = int(np.flatnonzero(rises >= rises.max() / 2)[0])  # Later layers inherit an earlier one's growth.
    return row, first, last, [name for name, own in zip(names, holds) if own.any() and name != names[row]]
