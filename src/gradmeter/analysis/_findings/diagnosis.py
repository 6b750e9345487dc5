"""The one way into the detectors: steps go in as they come, and findings can be asked for at any time."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from .._catalog import Catalog
from .._tables import Block
from . import collapse, runaway, under_eps, updates, workers
from .adversaries import excused
from .controls import Clipping, Skipping
from .coverage import Coverage, coverage
from .dead import DeadLayers
from .divergence import Divergence
from .drift import Drifts
from .early_clip import EarlyClip
from .experts import IdleExperts
from .finding import KINDS, SEVERITIES, SUDDEN, Finding
from .growth import Growth
from .loss_spikes import LossSpikes
from .mistakes import Mistakes, SameData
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
            *(kind(catalog) for kind in (Mistakes, SameData, EarlyClip)),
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

    def findings(self, with_trends: bool = True) -> list[Finding]:
        """In step order. The end and the severity of an event that is still going on may yet change.

        The trends of trackers' keys take the longest to judge, and can be left out.
        """
        asked = [own for own in self._detectors if with_trends or not isinstance(own, TrackerTrends)]
        with np.errstate(all="ignore"):
            found = [finding for detector in asked for finding in detector.findings()]
        if self.catalog.description.get("takes_turns"):
            found = [excused(finding) for finding in found]
        found.sort(key=lambda finding: (finding["step"], KINDS.index(finding["kind"])))
        return [_with_batches(own, self.catalog) for own in _with_causes(list(_each_event_once(found)))]

    def coverage(self, findings: list[Finding]) -> Coverage:
        """A kind that is among the `findings` was checked, however few measurements there are."""
        return coverage(self.catalog, self._measurements, {own["kind"] for own in findings})


class News:
    """Remembers which findings have been reported."""

    def __init__(self) -> None:
        self._told: dict[Hashable, Finding] = {}

    def among(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those that no earlier call has given, or that have become graver since."""
        new = []
        for finding in findings:
            told = self._told.get(identity := _identity(finding))
            if told is None or SEVERITIES.index(finding["severity"]) < SEVERITIES.index(told["severity"]):
                self._told[identity] = finding
                new.append(finding)
        return new

    def forget_from(self, step: int) -> None:
        """After a rollback, what happens at these steps is new."""
        self._told = {identity: told for identity, told in self._told.items() if told["step"] < step}


def _identity(finding: Finding) -> Hashable:
    """The estimated start of a slow fault may move as the run grows, and it is still the same fault."""
    is_dated = finding["kind"] in (
        *SUDDEN,
        "diverged",
        "no_gradient",
        "zero_lr",
        "dead",
        "drift",
        "state_reset",
    )
    return finding["kind"], finding["step"] if is_dated else None, finding["parameter"], finding["rank"]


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


def _with_batches(finding: Finding, catalog: Catalog) -> Finding:
    """Says where the step's batches were saved, and which of them had the largest gradient."""
    if finding["kind"] not in SUDDEN or not (batches := catalog.kept_batches(finding["step"])):
        return finding
    folder, step = batches[0].path.parent, finding["step"]
    message = f"{finding['message']} Its batches are in {folder}, for run.batches({step})."
    evidence = finding["evidence"]
    if measured := [own for own in batches if own.norm is not None]:
        largest = max(measured, key=lambda own: np.nan_to_num(own.norm or 0, nan=np.inf))
        message += f" Micro-batch {largest.position} of rank {largest.rank} had the largest gradient."
        evidence = {**evidence, "micro_batch": largest.position, "batch_rank": largest.rank}
    return {**finding, "message": message, "evidence": evidence}
