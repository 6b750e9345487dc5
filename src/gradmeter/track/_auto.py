"""`track="auto"`: the trackers that apply to a model, at intervals that cost little."""

import math
import warnings

from .._layout import fsdp1
from .._workers.groups import WorkerGroups
from ._activations import Activations
from ._adam import Adam
from ._attention import Attention
from ._correlation import Correlation
from ._drift import Drift
from ._forward.tracker import ForwardTracker
from ._matrix_norms import MatrixNorms
from ._replayed import is_replayed, needs_hooks
from ._router import Router
from ._stats import Stats
from ._tracker import Tracker
from ._views import TrackerSetup

AUTO = "auto"

# One interval for all that hook into the forward pass, so that a compiled model has few eager steps.
_OFTEN, _RARELY = 100, 1000
_FREE_ENTRIES = 1 << 22
_COPIED_SHARE = 1 / 10
"""Of the weights. Beside gradients and Adam's two moments, that is 2.5% of what training holds anyway."""


def automatic(setup: TrackerSetup) -> list[Tracker]:
    """The same on every rank. Those that hook into modules find out at set-up whether they apply."""
    chosen: list[Tracker] = [
        Stats(("grad", "param"), _OFTEN),
        Activations(_OFTEN),
        Attention(_OFTEN),
        Router(_OFTEN),
        Adam(_OFTEN),
        MatrixNorms(["spectral_norm", "stable_rank"], "param", _RARELY),
    ]
    if sample := _sample(setup):
        chosen.append(Stats("update", _OFTEN, match=None if len(sample) == len(setup.names) else sample))
    if setup._selection.counts.has_replicas:
        chosen.append(Drift("param", _RARELY))
    if _has_visible_workers(setup):
        chosen.append(Correlation(_OFTEN))
    if is_replayed(setup.model):
        chosen = [tracker for tracker in chosen if not needs_hooks(tracker)]
    if setup._backend.must_stay_compiled:
        chosen = [tracker for tracker in chosen if not isinstance(tracker, ForwardTracker)]
    for tracker in chosen:
        tracker._is_automatic = True
    return chosen


def _sample(setup: TrackerSetup) -> list[str]:
    """Measuring updates takes a copy of the weights, so a large model gets it for some, spread over it."""
    sizes = [math.prod(own.shape) * own.trainable for own in setup._selection.parameters]
    if sum(sizes) <= _FREE_ENTRIES:
        return list(setup.names)
    share, allowed, sample = max(_COPIED_SHARE, _FREE_ENTRIES / sum(sizes)), 0.0, []
    for name, size in zip(setup.names, sizes):
        allowed += share * size
        if 0 < size <= allowed:
            allowed -= size
            sample.append(name)
    return sample


def _has_visible_workers(setup: TrackerSetup) -> bool:
    table = setup._selection.table
    is_hidden = setup._backend.hides_workers or any(fsdp1.is_flattened(x.parameter) for x in table.known)
    if table.world.size == 1 or setup.all_names(["hidden"] if is_hidden else []):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        workers = WorkerGroups(setup._selection, setup.model, AUTO)
    return workers.count > 1 and not any(workers.left_out)
