"""`update_ratio` and `lost_updates`: weights that move too fast, too slowly or not at all."""

import re
from collections.abc import Iterator

import numpy as np

from .._recording import LAYER_NORMS
from .finding import Finding, finding, listed, times
from .history import ZERO, History
from .stretches import Stretch, events, holding, median, median_of_others

RATIO = "update/ratio/*"
UNMOVED = "update/zero_fraction/*"

_FAST, _FAST_FOR_ITS_PEERS = 0.1, 0.01
_SLOW, _SLOW_FOR_ITS_PEERS = 1e-6, 2e-5
_LOST_SHARE = 0.5
_EXTREME = 0.25
_LEAST = 3
_LEAST_STEPS = 5


def find(history: History) -> Iterator[Finding]:
    rounded: set[str] = set()
    yield from _lost_updates(history, rounded)
    yield from _update_ratios(history, rounded)


def _lost_updates(history: History, rounded: set[str]) -> Iterator[Finding]:
    """Adds the parameters that it reports to `rounded`."""
    if (table := history.trend(UNMOVED)) is None:
        return
    names = history.recording.subjects(UNMOVED)
    dtypes = [history.recording.parameter(name).dtype for name in names]
    coarse = np.array([dtype not in ("float32", "float64") for dtype in dtypes])[:, None]
    # Entries without a gradient, such as an embedding's unused rows, have no update to lose.
    idle = history.aligned("grad/zero_fraction/*", names, table.steps)
    embedding = np.array([bool(re.search("emb|wte|wpe", name)) for name in names])[:, None]
    idle = np.where(np.isnan(idle), embedding, idle)
    lost = np.where(_has_gradient(history, names, table.steps), (table.values - idle) / (1 - idle), np.nan)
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
        yield finding("lost_updates", span, sentences, names[worst], share=shares[worst], tensors=len(group))


def _update_ratios(history: History, rounded: set[str]) -> Iterator[Finding]:
    if (table := history.trend(RATIO)) is None:
        return
    names = history.recording.subjects(RATIO)
    # A vector's ratio says little, since biases start at zero and gains at one.
    judged = np.array([history.recording.parameter(n).is_matrix and n not in rounded for n in names])
    if not judged.any():
        return
    steps, names = table.steps, [name for name, keep in zip(names, judged) if keep]
    ratios = np.where(_has_gradient(history, names, steps), table.values[judged], np.nan)
    # A matrix that starts at zero, like LoRA's B, is the sum of its updates: its ratio is near 1/step.
    sizes = history.aligned("param/norm/*", names, np.array([history.recording.first_step]))
    from_zero = (abs(ratios[:, :1] - 1) < 1e-5) | (sizes < 2 * ZERO)
    ratios[from_zero & (ratios * steps < 10)] = np.nan
    peers = median_of_others(ratios)
    lead = ratios / peers
    change = lead / _earlier_mean(lead)

    fast = (ratios > _FAST) | ((ratios > _FAST_FOR_ITS_PEERS) & ((lead > 10) | ((lead > 5) & (change > 5))))
    slow = ((ratios < _SLOW_FOR_ITS_PEERS) & (lead < 1 / 100)) | ((lead < 1 / 30) & (change < 1 / 30))
    # Warm-up, decay and convergence make every layer slow, so that counts only if it never was otherwise.
    slow |= (ratios < _SLOW) & ~(ratios >= _SLOW).any(axis=1, keepdims=True)
    # Too high a rate soon inflates the weights and so hides itself: one measurement counts if it is extreme.
    fast_stretches = [
        stretch
        for stretch in holding(fast, 1)
        if steps[stretch.last] - steps[stretch.first] >= _LEAST_STEPS
        or ratios[stretch.row, stretch.first] > _EXTREME
    ]
    for too_fast, stretches in ((True, fast_stretches), (False, holding(slow, _LEAST + len(steps) // 20))):
        for group in events(stretches):
            sign = 1 if too_fast else -1
            worst = min(group, key=lambda s: (s.first, -sign * median(ratios[s.row, s.columns])))
            ratio, usual = (float(median(values[worst.row, worst.columns])) for values in (ratios, peers))
            ratio = ratio if ratio > 2 * ZERO else 0.0
            others = [names[stretch.row] for stretch in group if stretch is not worst]
            everywhere = len(group) > max(1, len(names) / 2)
            sentences = [
                f"{names[worst.row]} moved by {ratio:.2g} of its size a step,",
                f"{times(ratio / usual)} times as much as other layers."
                if ratio and usual > 2 * ZERO and not everywhere
                else "where about 0.001 is usual.",
                f"Also too {'fast' if too_fast else 'slow'}: {listed(others)}." if others else "",
                f"Check whether {'the' if everywhere else 'its'} learning rate is too",
                f"{'high' if too_fast else 'low'}, and the scale of the initial weights.",
            ]
            evidence = {"ratio": ratio, "usual_ratio": usual, "tensors": len(group)}
            yield finding("update_ratio", _span(steps, group), sentences, names[worst.row], None, **evidence)


def _earlier_mean(values: np.ndarray) -> np.ndarray:
    """For each cell, the geometric mean of those before it in its row, once there are two."""
    logs = np.log(values)
    known = np.isfinite(logs)
    logs = np.where(known, logs, 0)
    counts = known.cumsum(axis=1) - known
    return np.where(counts >= 2, np.exp((logs.cumsum(axis=1) - logs) / counts), np.nan)


def _has_gradient(history: History, names: list[str], steps: np.ndarray) -> np.ndarray:
    return ~(history.aligned(LAYER_NORMS, names, steps) < 2 * ZERO)


def _span(steps: np.ndarray, group: list[Stretch]) -> tuple[int, int]:
    return steps[min(stretch.first for stretch in group)], steps[max(stretch.last for stretch in group)]
