"""`under_eps`: matrices in which Adam's √v is under eps, so that eps and not the gradient sets the step."""

import re
from collections.abc import Iterator

import numpy as np

from .._catalog import LAYER_NORMS
from .finding import Finding, finding, listed
from .stretches import holding, median
from .trends import UNDER_EPS, ZERO, Trends

_SHARE = 0.5
_LEAST_STEPS = 20
_BY_TOKEN = re.compile(r"emb|wte|wpe|head|^output\.|predictions|classifier")
"""These have a row for each token, and those of rare tokens are under eps in any run."""


def find(trends: Trends) -> Iterator[Finding]:
    if (table := trends.trend(UNDER_EPS)) is None:
        return
    catalog, steps = trends.catalog, table.steps
    names = catalog.subjects(UNDER_EPS)
    judged = np.array([catalog.parameter(name).is_matrix and not _BY_TOKEN.search(name) for name in names])
    # An entry that gets no gradient, as in a dead unit or an idle expert, has no update to shrink.
    idle = np.nan_to_num(trends.aligned("grad/zero_fraction/*", names, steps))
    shares = (table.values - idle) / (1 - idle)
    has_gradient = (idle < 1) & ~(trends.aligned(LAYER_NORMS, names, steps) < 2 * ZERO)
    stretches = [
        stretch
        for stretch in holding(judged[:, None] & has_gradient & (shares >= _SHARE), 2)
        if steps[stretch.last] - steps[stretch.first] >= _LEAST_STEPS
    ]
    if not stretches:
        return
    typical = {stretch: float(median(shares[stretch.row, stretch.columns])) for stretch in stretches}
    stretches.sort(key=lambda stretch: (stretch.first, -typical[stretch]))
    worst, *others = (names[stretch.row] for stretch in stretches)
    share, last = typical[stretches[0]], max(stretch.last for stretch in stretches)
    sentences = [
        f"in {share:.0%} of {worst}, the root of Adam's second moment was under eps,",
        "which shrinks those entries' updates by half or more.",
        f"The same goes for {listed(others)}." if others else "",
        "Use a smaller eps, such as 1e-15.",
    ]
    # Layers that start at zero, or under a small scale, pass little gradient back until they have grown.
    has_passed = last < len(steps) - 2 and stretches[0].first == 0
    span, evidence = (steps[stretches[0].first], steps[last]), {"share": share, "tensors": len(stretches)}
    yield finding("under_eps", "note" if has_passed else "warning", span, sentences, worst, None, **evidence)
