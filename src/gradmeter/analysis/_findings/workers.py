"""`odd_worker`: a rank whose gradient stays unlike the others', in size or in direction."""

from collections.abc import Iterator
from math import log

import numpy as np

from .._catalog import AGREEMENT, WORKER_NORMS, rank_of
from .finding import Finding, finding, times
from .stretches import Stretch, best_stretches, holding, median, median_of_others, noise
from .trends import ZERO, Trends

_BAR = log(1.5)
_LEAST = 8
_MOST_FINDINGS = 8
_ADVICE = "Check its share of the data, how it scales its loss, and its hardware."


def find(trends: Trends) -> list[Finding]:
    by_rank: dict[int | None, Finding] = {}
    for found in sorted([*_by_size(trends), *_by_direction(trends)], key=lambda found: found["step"]):
        by_rank.setdefault(found["rank"], found)
    return list(by_rank.values())[:_MOST_FINDINGS]


def _by_size(trends: Trends) -> Iterator[Finding]:
    if (table := trends.trend(WORKER_NORMS)) is None or len(table.values) < 2:
        return
    logs = np.log(table.values)
    # Among three, the median of the other two would be dragged along by an odd one.
    gaps = logs - (median(logs, axis=0) if len(logs) == 3 else median_of_others(logs))
    deviation = max(float(median(noise(logs - median_of_others(logs)))), 1e-3)
    # Capped, so that a spike counts as one step. The sum needed keeps chance out of a long, noisy run.
    cap = max(_BAR, deviation)
    least = max(min(_LEAST, max(3, len(table.steps) / 2)) * _BAR / 2, 8 * deviation**2 / _BAR)
    for sign in (1, -1) if len(logs) > 2 else (1,):
        for stretch in best_stretches((sign * gaps - _BAR).clip(-2 * cap, cap), least):
            if stretch.length < min(_LEAST, max(3, len(table.steps) // 2)):
                continue
            row = stretch.row if len(logs) > 2 else _odd_of_two(logs, stretch)
            ratio = float(np.exp(median((logs - median_of_others(logs))[row, stretch.columns])))
            rank = rank_of(trends.catalog.subjects(WORKER_NORMS)[row])
            size = f"{times(ratio)} times as large as the others'" if ratio > ZERO**0.5 else "zero"
            sentences = [
                f"the gradient of rank {rank} was {size}.",
                _ADVICE,
                "With two workers, the fault may also be the other's." if len(logs) == 2 else "",
            ]
            span = table.steps[stretch.first], table.steps[stretch.last]
            yield finding("odd_worker", "warning", span, sentences, None, rank, ratio=ratio)


def _odd_of_two(logs: np.ndarray, larger: Stretch) -> int:
    """Two can't outvote each other, so it is the one that changed, or else the larger."""
    during = median(logs[:, larger.first : larger.first + 5])
    if during[1 - larger.row] < log(2 * ZERO):
        return 1 - larger.row
    if larger.first < 3:
        return larger.row
    return int(abs(during - median(logs[:, max(0, larger.first - 5) : larger.first])).argmax())


def _by_direction(trends: Trends) -> Iterator[Finding]:
    if (table := trends.trend(AGREEMENT)) is None or len(table.values) < 3:
        return
    own = table.values
    others = median_of_others(own)
    deviation = float(median(noise(own - others)))
    apart = (others - own > max(0.1, 2 * deviation)) & (own < others / 3) & (others > 0)
    for stretch in holding(apart, max(3, min(_LEAST, len(table.steps) // 4))):
        agreement, usual = (float(median(values[stretch.row, stretch.columns])) for values in (own, others))
        rank = rank_of(trends.catalog.subjects(AGREEMENT)[stretch.row])
        sentences = [
            f"the gradient of rank {rank} pointed away from the others':",
            f"its cosine with them was {agreement:.2f}, where theirs was {usual:.2f}.",
            _ADVICE,
        ]
        span = table.steps[stretch.first], table.steps[stretch.last]
        yield finding(
            "odd_worker", "warning", span, sentences, None, rank, agreement=agreement, usual_agreement=usual
        )
