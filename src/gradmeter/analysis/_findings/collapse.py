"""`rank_collapse`: a matrix that has lost most of its directions."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .finding import Finding, finding, listed
from .stretches import holding, median
from .trends import RANK_METRICS, RANK_SOURCES, ZERO, Trends

FAMILIES = [f"{source}/{metric}/*" for source in RANK_SOURCES for metric in RANK_METRICS]
_MOST_FINDINGS = 4
_OUTPUT = re.compile(r"(head|classifier|logits|wte|emb\w*|^output)\.weight$")


class _Collapse(NamedTuple):
    """The fall of one matrix's rank. The earliest and deepest sorts first."""

    first_step: int
    depth: float
    last_step: int
    name: str
    metric: str
    before: float
    after: float


def find(trends: Trends) -> Iterator[Finding]:
    # Collapsed weights drag gradients and updates down with them, so only the first source is reported.
    for source in RANK_SOURCES:
        found: dict[str, _Collapse] = {}
        for metric in RANK_METRICS:
            for collapse in _collapses(trends, source, metric):
                if collapse.name not in found or collapse.first_step < found[collapse.name].first_step:
                    found[collapse.name] = collapse
        if collapses := sorted(found.values()):
            groups = [[one] for one in collapses] if len(collapses) <= _MOST_FINDINGS else [collapses]
            yield from (_explain(source, group) for group in groups)
            return


def _collapses(trends: Trends, source: str, metric: str) -> Iterator[_Collapse]:
    family = f"{source}/{metric}/*"
    if (table := trends.trend(family)) is None or (metric == "condition_number" and source != "param"):
        return
    names = trends.catalog.subjects(family)
    parameters = [trends.catalog.parameter(name) for name in names]
    matrix = np.array([parameter.is_matrix for parameter in parameters])[:, None]
    # A zero matrix has rank 0, and is another kind of fault, or LoRA's start.
    values = np.where(matrix & (table.values > 2 * ZERO), table.values, np.nan)
    extreme = np.fmin if metric == "condition_number" else np.fmax
    before = extreme.accumulate(values, axis=1)
    fallen = _has_fallen(trends, source, metric, values, before)
    if metric != "rank":
        # A softmax ignores what all logits share, so one direction of the output layer grows without limit in
        # healthy training. It comes to outweigh the others, though they are all still in use.
        is_gone = values >= 1e6 if metric == "condition_number" else _fell_suddenly(values, 2.5)
        fallen &= ~_may_be_output(trends, names)[:, None] | is_gone
    for stretch in holding(fallen, 1):
        ongoing = stretch.last == len(table.steps) - 1
        if stretch.length >= 3 or (ongoing and (source == "param" or stretch.length >= 2)):
            was, now = before[stretch.row, stretch.first], float(median(values[stretch.row, stretch.columns]))
            first, last = table.steps[[stretch.first, stretch.last]]
            yield _Collapse(first, min(now / was, was / now), last, names[stretch.row], metric, was, now)


def _has_fallen(
    trends: Trends, source: str, metric: str, values: np.ndarray, before: np.ndarray
) -> np.ndarray:
    if metric == "condition_number":
        # That of a square matrix passes through any value by chance, but does not stay there.
        return (values >= np.maximum(1e6, 100 * before)) | ((values >= 50 * before) & (before < 30))
    if source != "param":  # Gradients have low rank at the best of times.
        return (values <= before / 6) & (values < (1.2 if metric == "stable_rank" else 2))
    if metric != "stable_rank":
        return values <= before / 2.5
    # It falls in healthy training too, as a few directions grow. With nothing better, a sudden fall counts.
    is_alone = not any(f"param/{better}/*" in trends.catalog for better in ("effective_rank", "rank"))
    return ((values <= before / 3) & (values < 1.2)) | (_fell_suddenly(values, 4) & is_alone)


def _fell_suddenly(values: np.ndarray, factor: float) -> np.ndarray:
    """By `factor` from one measurement to the next, and still as low. The first interval is exempt."""
    previous = np.pad(values[:, 1:], ((0, 0), (2, 0)), constant_values=np.nan)[:, :-1]
    return values <= np.fmax.accumulate(np.where(values <= previous / factor, previous, 0), axis=1) / factor


def _may_be_output(trends: Trends, names: list[str]) -> np.ndarray:
    """The model's last matrix, those that are called an output, and embeddings, which may be tied to it."""
    matrices = [name for name, parameter in trends.catalog.parameters.items() if parameter.is_matrix]
    return np.array([name in matrices[-1:] or _OUTPUT.search(name) is not None for name in names])


def _explain(source: str, group: list[_Collapse]) -> Finding:
    worst = group[0]
    what = {"param": "", "grad": "the gradient of "}.get(source, "the update of ")
    after = worst.after if worst.after < 0.5 / ZERO else np.inf
    sentences = [
        f"the {worst.metric.replace('_', ' ')} of {what}{worst.name}",
        f"{'rose' if after > worst.before else 'fell'} from {worst.before:.3g} to {after:.3g},",
        "so few of its directions are still in use.",
        f"The same goes for {listed([other.name for other in group[1:]])}." if group[1:] else "",
        "Check its learning rate and weight decay, and whether its inputs have become alike.",
    ]
    span = worst.first_step, max(one.last_step for one in group)
    return finding(
        "rank_collapse",
        "warning",
        span,
        sentences,
        worst.name,
        before=worst.before,
        after=after,
        tensors=len(group),
    )
