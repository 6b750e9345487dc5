"""A clip that has been left in the loop, so that the meter sees gradients that are no longer raw."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from .._catalog import NORM, Catalog
from .._tables import Block
from .finding import Finding, finding

_HITS, _HISTORY = 8, 24
_OPENING_STEPS = 1000
"""Such a clip is there from the start, and a long run's norm passes many round numbers."""


class Ceiling:
    """Watches norms for a round number on which they keep landing. `is_coarse` means 16-bit gradients."""

    def __init__(self, is_coarse: bool) -> None:
        # Limits are round numbers. The rounder one is, the less closely norms must land on it to be suspect.
        self._tolerances = {1: 6e-3 if is_coarse else 2e-4, 3: 3e-6}
        self._norms: deque[float] = deque(maxlen=_HISTORY)

    def found_with(self, norm: float) -> float | None:
        """Takes the next norm, and gives the ceiling if there is one."""
        if not 0 < norm < np.inf:
            return None
        self._norms.append(norm)
        highest = max(self._norms)
        for digits, tolerance in self._tolerances.items():
            ceiling = float(f"{highest:.{digits}g}")
            margin = tolerance * ceiling
            if abs(highest - ceiling) <= margin:
                hits = [own for own in self._norms if own >= ceiling - margin]
                # A constant norm, or one drifting slowly past a round number, does not jitter both ways.
                moves = {later > earlier for earlier, later in pairwise(hits) if later != earlier}
                if len(hits) >= _HITS and len(moves) == 2:
                    return ceiling
        return None


def advice(ceiling: float) -> str:
    return (
        f"gradient norm keeps landing on {ceiling:g}, "
        "so something seems to clip before optimizer.step(), and "
        "gradmeter is reporting clipped gradients as raw. "
        f"Remove that call and pass clip={ceiling:g} to attach."
    )


class EarlyClip:
    """Reports a ceiling in the first steps of a meter's run."""

    families = (NORM,)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._ceiling: Ceiling | None = None
        self._steps_left = _OPENING_STEPS
        self._found: list[Finding] = []

    def add(self, block: Block) -> None:
        if self._catalog.is_foreign or not self._steps_left:
            return
        trained = (own for own in self._catalog.parameters.values() if own.trainable)
        self._ceiling = self._ceiling or Ceiling(any(own.dtype in ("bfloat16", "float16") for own in trained))
        norms = block[NORM].select(slice(self._steps_left))
        self._steps_left -= len(norms.steps)
        for step, norm in zip(norms.steps.tolist(), norms.row.tolist()):
            if ceiling := self._ceiling.found_with(norm):
                self._found = [
                    finding("always_clipped", "warning", (step, step), ["the", advice(ceiling)], norm=ceiling)
                ]
                self._steps_left = 0
                return

    def findings(self) -> Iterator[Finding]:
        return iter(self._found)
