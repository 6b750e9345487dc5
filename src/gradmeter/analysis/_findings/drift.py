"""`drift`: copies of a tensor that differ between ranks."""

from dataclasses import dataclass

import numpy as np

from .._catalog import Catalog, rank_of
from .._tables import Block
from .finding import Finding, finding, listed


@dataclass
class _Event:
    """Measurements in a row at which replicas differed."""

    first_step: int
    last_step: int
    clean_step: int | None
    count: float
    weights: list[str]
    gradients: list[str]
    outvoted: list[str]


class Drifts:
    """Gathers such measurements into events."""

    families = ("drift/count", "drift/param/*", "drift/grad/*", "drift/outvoted/*")

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._events: list[_Event] = []
        self._clean_step: int | None = None
        self._open = False

    def add(self, block: Block) -> None:
        counts = block["drift/count"]
        for step, count in zip(counts.steps.tolist(), counts.row.tolist()):
            if not count > 0:
                self._clean_step, self._open = step, False
            elif self._open:
                self._events[-1].last_step = step
            else:
                flagged = [self._flagged(block, family, step) for family in self.families[1:]]
                self._events.append(_Event(step, step, self._clean_step, count, *flagged))
                self._open = True

    def findings(self) -> list[Finding]:
        return [_explain(event) for event in self._events]

    def _flagged(self, block: Block, family: str, step: int) -> list[str]:
        flags = block[family].at(np.array([step]))[:, 0]
        return [subject for subject, flag in zip(self._catalog.subjects(family), flags) if flag > 0]


def _explain(event: _Event) -> Finding:
    # A gradient that was not reduced makes the weights part in the same step, so it is the likelier cause,
    # unless more gradients than weights differ.
    unreduced = event.gradients and (not event.weights or len(event.gradients) <= len(event.weights))
    names = event.gradients if unreduced else event.weights
    ranks = [rank_of(subject) for subject in event.outvoted]
    what = f"the {'gradients' if unreduced else 'values'} of {listed(names)}" if names else "some tensors"
    sentences = [
        f"{what} differed between ranks that should hold the same.",
        f"The others outvoted rank {listed(list(map(str, ranks)))}." if ranks else "",
        "" if event.clean_step is None else f"They last agreed at step {event.clean_step}.",
        "Check that these gradients are reduced, and that no backward pass is left under no_sync()."
        if unreduced
        else "Check for code that changes weights on one rank, for different seeds, and for faulty memory.",
    ]
    return finding(
        "drift",
        "warning",
        (event.first_step, event.last_step),
        sentences,
        names[0] if names else None,
        ranks[0] if len(ranks) == 1 else None,
        tensors=event.count,
        last_clean_step=event.clean_step,
    )
