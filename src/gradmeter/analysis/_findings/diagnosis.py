"""The one way into the detectors: steps go in as they come, and findings can be asked for at any time."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from .._catalog import Catalog
from .._tables import Block
from . import collapse, runaway, under_eps, updates, workers
from .controls import Clipping, Skipping
from .coverage import Coverage, coverage
from .dead import DeadLayers
from .divergence import Divergence
from .drift import Drifts
from .experts import IdleExperts
from .finding import KINDS, SUDDEN, Finding
from .growth import Growth
from .loss_spikes import LossSpikes
from .no_gradient import NoGradient
from .nonfinite import NonFinite
from .spikes import Spikes
from .stalled import Stalled
from .trends import TrackerTrends
from .zero_lr import ZeroRate


class Detector(Protocol):
    """Keeps a bounded summary of the steps so far. What it finds does not depend on where blocks end."""

    @property
    def families(self) -> Sequence[str]:
        """The tables that it reads from each block."""

    def add(self, block: Block) -> None:
        """Takes the next steps."""

    def findings(self) -> Iterable[Finding]:
        """What it would say if the run ended here. Asking changes nothing."""


class Diagnosis:
    """Runs every detector over a run, finished or not."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        kinds = Spikes, Divergence, LossSpikes, NonFinite, Stalled, NoGradient, ZeroRate, Growth
        self._detectors: list[Detector] = [
            *(kind(catalog) for kind in (*kinds, DeadLayers, Drifts, Clipping, Skipping, IdleExperts)),
            TrackerTrends(catalog, [updates.find, collapse.find, workers.find, runaway.find, under_eps.find]),
        ]
        self.families = list(dict.fromkeys(family for own in self._detectors for family in own.families))
        self._measurements: Counter[str] = Counter()

    def add(self, block: Block) -> None:
        """Takes the next steps, with a table for each of `families`."""
        self._measurements.update({family: len(block[family].steps) for family in self.families})
        with np.errstate(all="ignore"):  # Zeros, gaps and overflows are ordinary data here.
            for detector in self._detectors:
                detector.add(block)

    def findings(self) -> list[Finding]:
        """In step order. The end and the severity of an event that is still going on may yet change."""
        with np.errstate(all="ignore"):
            found = [finding for detector in self._detectors for finding in detector.findings()]
        found.sort(key=lambda finding: (finding["step"], KINDS.index(finding["kind"])))
        return _with_causes(list(_each_event_once(found)))

    def coverage(self) -> Coverage:
        return coverage(self.catalog, self._measurements)


class News:
    """Remembers which findings have been reported."""

    def __init__(self) -> None:
        self._told: set[Hashable] = set()

    def among(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those that no earlier call has given, or not with their present severity."""
        new = [finding for finding in findings if _identity(finding) not in self._told]
        self._told.update(map(_identity, new))
        return new


def _identity(finding: Finding) -> Hashable:
    """The estimated start of a fault that a tracker saw may move as bins widen, and it is still the same."""
    is_dated = finding["kind"] in (*SUDDEN, "diverged", "no_gradient", "zero_lr", "dead", "drift")
    where = finding["step"] if is_dated else None, finding["parameter"], finding["rank"]
    return finding["kind"], finding["severity"], where


def _each_event_once(found: list[Finding]) -> Iterator[Finding]:
    """A jump of the loss is left to the `spike` of the norm, or to the divergence, that it is part of."""
    spikes = [finding for finding in found if finding["kind"] == "spike"]
    starts = [spike["step"] for spike in spikes]
    onset = next((finding["step"] for finding in found if finding["kind"] == "diverged"), None)
    earlier: list[Finding] = []
    for finding in found:
        evidence = finding["evidence"]
        if finding["kind"] == "loss_spike":
            # The norm may jump a little after the loss does.
            place = bisect_right(starts, evidence["peak_step"])
            if any(_covers(own, finding) for own in (*spikes[max(0, place - 1) : place], *earlier)):
                continue
            if onset is not None and onset <= evidence["last_step"] and not evidence.get("recovered"):
                continue
            earlier = [finding]
        if finding["kind"] != "stalled" or onset is None:
            yield finding


def _covers(earlier: Finding, later: Finding) -> bool:
    """A long setback accounts for the jump that began it, but not for those in its course."""
    as_grave = earlier["severity"] != "note" or later["severity"] == "note"
    end = earlier["evidence"]["last_step" if earlier["kind"] == "spike" else "peak_step"]
    return as_grave and later["step"] <= end


def _with_causes(found: list[Finding]) -> list[Finding]:
    """A series of skips has the layer and rank of what began on its first step."""
    causes = {own["step"]: own for own in found if own["kind"] in ("spike", "nonfinite")}
    for finding in found:
        if finding["kind"] == "skipping" and (cause := causes.get(finding["step"])):
            finding["parameter"], finding["rank"] = cause["parameter"], cause["rank"]
    return found
