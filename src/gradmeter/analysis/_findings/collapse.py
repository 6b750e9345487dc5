"""`rank_collapse`: a matrix that has lost most of its directions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .finding import Finding, finding, listed
from .history import RANK_METRICS, RANK_SOURCES, ZERO, History
from .stretches import holding, median

FAMILIES = [f"{source}/{metric}/*" for source in RANK_SOURCES for metric in RANK_METRICS]
_MOST_FINDINGS = 4


class _Collapse(NamedTuple):
    first_step: int
    depth: float
    last_step: int
    name: str
    metric: str
    before: float
    after: float


def find(history: History) -> Iterator[Finding]:
    # Collapsed weights drag gradients and updates down with them, so only the first source is reported.
    for source in RANK_SOURCES:
        found: dict[str, _Collapse] = {}
        for metric in RANK_METRICS:
            for collapse in _collapses(history, source, metric):
                if collapse.name not in found or collapse.first_step < found[collapse.name].first_step:
                    found[collapse.name] = collapse
        if collapses := sorted(found.values()):
            groups = [[one] for one in collapses] if len(collapses) <= _MOST_FINDINGS else [collapses]
            yield from (_explain(source, group) for group in groups)
            return


def _collapses(history: History, source: str, metric: str) -> Iterator[_Collapse]:
    family = f"{source}/{metric}/*"
    if (table := history.trend(family)) is None or (metric == "condition_number" and source != "param"):
        return
    names = history.recording.subjects(family)
    parameters = [history.recording.parameter(name) for name in names]
    matrix = np.array([parameter.is_matrix for parameter in parameters])[:, None]
    # A zero matrix has rank 0, and is another kind of fault, or LoRA's start.
    values = np.where(matrix & (table.values > 2 * ZERO), table.values, np.nan)
    if metric == "condition_number":
        before = np.fmin.accumulate(values, axis=1)
        fallen = values >= np.maximum(1e6, 100 * before)
        # That of a square matrix passes through any value by chance, but does not stay there.
        fallen |= (values >= 50 * before) & (before < 30)
    else:
        before = np.fmax.accumulate(values, axis=1)
        if source != "param":  # Gradients have low rank at the best of times.
            fallen = (values <= before / 6) & (values < (1.2 if metric == "stable_rank" else 2))
        elif metric == "stable_rank":  # It falls in healthy training too, as a few directions grow.
            fallen = (values <= before / 3) & (values < 1.2)
            if not any(f"param/{better}/*" in history.recording for better in ("effective_rank", "rank")):
                # With nothing better, a sudden fall counts, though not the one at the start of training.
                previous = np.pad(values[:, 1:], ((0, 0), (2, 0)), constant_values=np.nan)[:, :-1]
                fallen |= values <= np.fmax.accumulate(np.where(values <= previous / 4, previous, 0), 1) / 4
        else:
            fallen = values <= before / 2.5
    for stretch in holding(fallen, 1):
        ongoing = stretch.last == len(table.steps) - 1
        if stretch.length >= 3 or (ongoing and (source == "param" or stretch.length >= 2)):
            was, now = before[stretch.row, stretch.first], float(median(values[stretch.row, stretch.columns]))
            first, last = table.steps[[stretch.first, stretch.last]]
            yield _Collapse(first, min(now / was, was / now), last, names[stretch.row], metric, was, now)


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
        "rank_collapse", span, sentences, worst.name, before=worst.before, after=after, tensors=len(group)
    )
