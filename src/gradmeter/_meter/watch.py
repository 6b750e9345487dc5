"""Warnings that need the numbers themselves. They wait for each step's copy, never for the device."""

import warnings
from collections import deque
from itertools import pairwise

import torch

from .._plan import Plan
from ..log._parcel import Parcel

_SKIPS_IN_A_ROW = 10
_HITS, _HISTORY = 8, 24


class Watch:
    def __init__(self, plan: Plan) -> None:
        is_coarse = any(p.trainable and p.dtype in (torch.bfloat16, torch.float16) for p in plan.parameters)
        # Limits are round numbers. The rounder one is, the less closely norms must land on it to be suspect.
        self._tolerances = {1: 6e-3 if is_coarse else 2e-4, 3: 3e-6}
        self._waiting: deque[Parcel] = deque()
        self._norms: deque[float] | None = deque(maxlen=_HISTORY)
        self._skips = 0

    def add(self, parcel: Parcel) -> None:
        self._waiting.append(parcel)
        while self._waiting and self._waiting[0].has_arrived():
            self._read(self._waiting.popleft())

    def _read(self, parcel: Parcel) -> None:
        self._skips = self._skips + 1 if parcel.value("skip/skipped") else 0
        if self._skips == _SKIPS_IN_A_ROW:
            warnings.warn(
                f"gradmeter has skipped {_SKIPS_IN_A_ROW} steps in a row, up to step {parcel.step}, so the "
                "model is not training. Check the weights and the data for values that are not finite.",
                stacklevel=2,
            )
        if self._norms is not None and 0 < (norm := parcel.value("grad/norm") or 0) < torch.inf:
            self._norms.append(norm)
            if ceiling := self._ceiling(self._norms):
                self._norms = None
                warnings.warn(
                    f"The gradient norm keeps landing on {ceiling:g}, so something seems to clip before "
                    "optimizer.step(), and gradmeter is reporting clipped gradients as raw. Remove that "
                    f"call and pass clip={ceiling:g} to attach.",
                    stacklevel=2,
                )

    def _ceiling(self, norms: deque[float]) -> float | None:
        highest = max(norms)
        for digits, tolerance in self._tolerances.items():
            ceiling = float(f"{highest:.{digits}g}")
            margin = tolerance * ceiling
            if abs(highest - ceiling) <= margin:
                hits = [norm for norm in norms if norm >= ceiling - margin]
                # A constant norm, or one drifting slowly past a round number, does not jitter both ways.
                moves = {later > earlier for earlier, later in pairwise(hits) if later != earlier}
                if len(hits) >= _HITS and len(moves) == 2:
                    return ceiling
        return None
