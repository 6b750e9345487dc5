"""`update_ratio` and `lost_updates`: weights that move too fast, too slowly or not at all."""

import re
from collections.abc import Iterator

import numpy as np

from .._catalog import LAYER_NORMS
from .finding import Finding, finding, listed, times
from .stretches import Stretch, events, holding, median, median_of_others
from .trends import RATIO, UNMOVED, ZERO, Trends

_FAST, _FAST_FOR_ITS_PEERS = 0.1, 0.01
_SLOW, _SLOW_FOR_ITS_PEERS = 1e-6, 2e-5
_LOST_SHARE = 0.5
_EXTREME = 0.25
_LEAST = 3
_LEAST_STEPS = 5


def find(trends: Trends) -> Iterator[Finding]:
    rounded: set[str] = set()
    yield from _lost_updates(trends, rounded)
    yield from _update_ratios(trends, rounded)


def _lost_updates(trends: Trends, rounded: set[str]) -> Iterator[Finding]:
    """Adds the parameters that it reports to `rounded`."""
    if (table := trends.trend(UNMOVED)) is None:
        return
    names = trends.catalog.subjects(UNMOVED)
    dtypes = [trends.catalog.parameter(name).dtype for name in names]
    coarse = np.array([dtype not in ("float32", "float64") for dtype in dtypes])[:, None]
    # Entries without a gradient, such as an embedding's unused rows, have no update to lose.
    idle = trends.aligned("grad/zero_fraction/*", names, table.steps)
    embedding = np.array([bool(re.search("emb|wte|wpe", name)) for name in names])[:, None]
    idle = np.where(np.isnan(idle), embedding, idle)
    lost = np.where(_has_gradient(trends, names, table.steps), (table.values - idle) / (1 - idle), np.nan)
    for group in events(holding(coarse & (lost >= _LOST_SHARE), min(_LEAST, len(table.steps)))):
        shares = {stretch.row: float(median(lost[stretch.row, stretch.columns])) for stretch in group}
        group.sort(key=lambda stretch: (stretch.first, -shares[stretch.row]))
        worst, affected = group[0].row, [names[stretch.row] for stretch in group]
        rounded.update(affected)
        sentences = [
            f"{shares[worst]:.0%} of the updates to {names[worst]} were rounded away",
            f"in {dtypes[worst] or 'its dtype'}: they are too small to change the stored weights.",
            f"The same goes for {listed(affected[1:])}." if affected[1:] else "",
            "Check the optimizer: keep float32 weights and use autocast, or use stochastic rounding.",
        ]
        span = _span(table.steps, group)
        yield finding(
            "lost_updates", "warning", span, sentences, names[worst], share=shares[worst], tensors=len(group)
        )


def _update_ratios(trends: Trends, rounded: set[str]) -> Iterator[Finding]:
    if (table := trends.trend(RATIO)) is None:
        return
    names = trends.catalog.subjects(RATIO)
    # A vector's ratio says little, since biases start at zero and gains at one.
    judged = np.array([trends.catalog.parameter(n).is_matrix and n not in rounded for n in names])
    if not judged.any():
        return
    steps, names = table.steps, [name for name, keep in zip(names, judged) if keep]
    ratios = np.where(_has_gradient(trends, names, steps), table.values[judged], np.nan)
    # A matrix that starts at zero, like LoRA's B, is the sum of its updates: its ratio is near 1/step.
    sizes = trends.aligned("param/norm/*", names, np.array([0]))
    from_zero = (abs(ratios[:, :1] - 1) < 1e-5) | (sizes < 2 * ZERO)
    ratios[from_zero & (ratios * steps < 10)] = np.nan
    peers = median_of_others(ratios)
    lead = ratios / peers
    change = lead / _earlier_mean(lead)

    fast = (ratios > _FAST) | ((ratios > _FAST_FOR_ITS_PEERS) & ((lead > 10) | ((lead > 5) & (change > 5))))
    slow = ((ratios < _SLOW_FOR_ITS_PEERS) & (lead < 1 / 100)) | ((lead < 1 / 30) & (change < 1 / 30))
    # Warm-up, decay and convergence make every layer slow, so that counts only if it never was otherwise.
    slow |= (ratios < _SLOW) & ~(ratios >= _SLOW).any(axis=1, keepdims=True)
    slow |= ratios < 2 * ZERO
    # Too high a rate soon inflates the weights and so hides itself: one measurement counts if it is extreme.
    fast_stretches = [
        stretch
        for stretch in holding(fast, 1)
        if steps[stretch.last] - steps[stretch.first] >= _LEAST_STEPS
        or ratios[stretch.row, stretch.first] > _EXTREME
    ]
    slow_stretches = holding(slow, _LEAST + len(steps) // 20)
    for too_fast, holds, stretches in ((True, fast, fast_stretches), (False, slow, slow_stretches)):
        # A message gives the figures of the steps that broke the rule.
        own, others = (np.where(holds, values, np.nan) for values in (ratios, peers))
        for group in events(stretches):
            sign = 1 if too_fast else -1
            first = [stretch for stretch in group if stretch.first == group[0].first]
            worst = max(first, key=lambda stretch: sign * median(own[stretch.row, stretch.columns]))
            ratio, usual = (float(median(values[worst.row, worst.columns])) for values in (own, others))
            ratio, usual = (value if value > 2 * ZERO else 0.0 for value in (ratio, usual))
            affected = [names[stretch.row] for stretch in [worst, *(s for s in group if s is not worst)]]
            sentences = _ratio_sentences(
                affected, ratio, usual, too_fast, len(group) > max(1, len(names) / 2)
            )
            evidence = {"ratio": ratio, "usual_ratio": usual, "tensors": len(group)}
            yield finding(
                "update_ratio", "warning", _span(steps, group), sentences, affected[0], None, **evidence
            )


def _ratio_sentences(
    names: list[str], ratio: float, usual: float, too_fast: bool, everywhere: bool
) -> list[str]:
    if not ratio:
        return [
            f"{listed(names)} did not move at all, though {'they' if names[1:] else 'it'} had a gradient.",
            "Check that the learning rate is not 0, and that the optimizer still holds these very tensors.",
        ]
    lead = ratio / usual if usual and not everywhere else 1
    return [
        f"{names[0]} moved by {ratio:.2g} of its size a step,",
        f"{times(lead)} times as much as other layers."
        if (lead >= 5 if too_fast else lead <= 1 / 5)
        else "where about 0.001 is usual.",
        f"Also too {'fast' if too_fast else 'slow'}: {listed(names[1:])}." if names[1:] else "",
        f"Check whether {'the' if everywhere else 'its'} learning rate is too",
        f"{'high' if too_fast else 'low'}, and the scale of the initial weights.",
    ]


def _earlier_mean(values: np.ndarray) -> np.ndarray:
    """For each cell, the geometric mean of those before it in its row, once there are two."""
    logs = np.log(values)
    known = np.isfinite(logs)
    logs = np.where(known, logs, 0)
    counts = known.cumsum(axis=1) - known
    return np.where(counts >= 2, np.exp((logs.cumsum(axis=1) - logs) / counts), np.nan)


def _has_gradient(trends: Trends, names: list[str], steps: np.ndarray) -> np.ndarray:
    return ~(trends.aligned(LAYER_NORMS, names, steps) < 2 * ZERO)


def _span(steps: np.ndarray, group: list[Stretch]) -> tuple[int, int]:
    return steps[min(stretch.first for stretch in group)], steps[max(stretch.last for stretch in group)]
