"""`gradmeter.diagnose`: one pass over a run, and a module for each kind of finding."""

import os
from collections.abc import Callable, Iterable

import numpy as np

from ..._format.run import Run
from .._recording import AGREEMENT, WORKER_NORMS, Recording, open_run
from .._tables import Block
from . import collapse, controls, growth, updates, workers
from .dead import DeadLayers
from .drift import Drifts
from .finding import KINDS, TRACKERS, Finding, listed
from .history import History
from .nonfinite import NonFinite
from .spikes import Spikes


def diagnose(run: Run | str | os.PathLike[str]) -> list[Finding]:
    """What went wrong in a run, in step order. `run` is a run folder, or the result of `gradmeter.load`.

    Each finding is a dict of `kind`, `step`, `parameter`, `rank`, `evidence` and `message`.
    """
    return examine(open_run(run))


def examine(
    recording: Recording, families: Iterable[str] = (), also: Iterable[Callable[[Block], None]] = ()
) -> list[Finding]:
    """The findings. Each of `also` sees every block, with `families` added, and so shares this pass."""
    history = History(recording)
    watchers = Spikes(recording), NonFinite(recording), DeadLayers(recording), Drifts(recording)
    wanted = [*history.families, *(family for watcher in watchers for family in watcher.families), *families]
    takers = [history.add, *(watcher.add for watcher in watchers), *also]
    with np.errstate(all="ignore"):  # Zeros, gaps and overflows are ordinary data here.
        for block in recording.blocks(dict.fromkeys(wanted)):
            for add in takers:
                add(block)
        found = [finding for watcher in watchers for finding in watcher.finish()]
        found += [
            *growth.find(history),
            *controls.always_clipped(history),
            *controls.skipping(history, found),
            *updates.find(history),
            *collapse.find(history),
            *workers.find(history),
        ]
    return sorted(found, key=lambda finding: (finding["step"], KINDS.index(finding["kind"])))


def unchecked(recording: Recording) -> list[str]:
    """A sentence for each tracker that was off, naming the kinds of finding that need it."""
    needs = {
        "update_ratio": [updates.RATIO],
        "lost_updates": [updates.UNMOVED],
        "rank_collapse": collapse.FAMILIES,
    }
    if recording.ranks != 1:
        needs |= {"odd_worker": [WORKER_NORMS, AGREEMENT], "drift": ["drift/count"]}
    missing: dict[str, list[str]] = {}
    for kind, families in needs.items():
        if not any(family in recording for family in families):
            missing.setdefault(TRACKERS[kind], []).append(kind)
    return [
        f"Not checked for {listed(kinds)}: add {tracker} to track=." for tracker, kinds in missing.items()
    ]
