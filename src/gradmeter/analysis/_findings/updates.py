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
_LEAST = 3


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
    names = [name for name, keep in zip(names, judged) if keep]
    ratios = np.where(_has_gradient(history, names, table.steps), table.values[judged], np.nan)
    # A matrix that starts at zero, like LoRA's B, is the sum of its updates: its ratio is near 1/step.
    from_zero = (abs(ratios[:, :1] - 1) < 1e-5) | (
        history.aligned("param/norm/*", names, np.zeros(1)) < 2 * ZERO
    )
    ratios[from_zero & (ratios * table.steps < 10)] = np.nan
    peers = median_of_others(ratios)
    fast = (ratios > _FAST) | ((ratios > _FAST_FOR_ITS_PEERS) & (ratios > 10 * peers))
    slow = (ratios < _SLOW) | ((ratios < _SLOW_FOR_ITS_PEERS) & (ratios < peers / 100))
    # Warm-up, decay and convergence make every layer slow, so that counts only if it never was otherwise.
    slow &= (peers > 10 * ratios) | ~(np.nan_to_num(ratios) >= _SLOW).any(axis=1, keepdims=True)

    for too_fast, condition in ((True, fast), (False, slow)):
        least = _LEAST if too_fast else max(_LEAST, len(table.steps) // 5)
        for group in events(holding(condition, least)):
            typical = {s.row: float(median(ratios[s.row, s.columns])) for s in group}
            worst = max(group, key=lambda s: (-s.first, typical[s.row] * (1 if too_fast else -1)))
            ratio, usual = typical[worst.row], float(median(peers[worst.row, worst.columns]))
            everywhere = len(group) > max(1, len(names) / 2)
            whose = "the" if everywhere else "its"
            others = [names[stretch.row] for stretch in group if stretch is not worst]
            sentences = [
                f"{names[worst.row]} moved by {ratio if ratio > 2 * ZERO else 0:.2g} of its size a step,",
                f"{times(ratio / usual)} times as much as other layers."
                if usual > 2 * ZERO < ratio and not everywhere
                else "where about 0.001 is usual.",
                f"Also too {'fast' if too_fast else 'slow'}: {listed(others)}." if others else "",
                f"Check whether {whose} learning rate is too {'high' if too_fast else 'low'},",
                f"and the scale of {whose} initial weights.",
            ]
            yield finding(
                "update_ratio",
                _span(table.steps, group),
                sentences,
                names[worst.row],
                ratio=ratio if ratio > 2 * ZERO else 0.0,
                usual_ratio=usual,
                tensors=len(group),
            )


def _has_gradient(history: History, names: list[str], steps: np.ndarray) -> np.ndarray:
    return ~(history.aligned(LAYER_NORMS, names, steps) < 2 * ZERO)


def _span(steps: np.ndarray, group: list[Stretch]) -> tuple[int, int]:
    return steps[min(stretch.first for stretch in group)], steps[max(stretch.last for stretch in group)]
