"""The report's whole-model curves, thinned so that no peak is lost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._catalog import NORM
from .._findings.finding import Finding
from .._recording import Recording
from .._tables import Block, Table, empty, join
from .payload import Payload

_IN_FULL = (NORM, "loss", "clip/norm_after", "clip/factor", "skip/skipped")
_BINS = 1500
_OTHER_BINS = 100_000
"""Shared among the other curves."""
CONTEXT = 40
"""The steps on each side of a finding that are never thinned."""


class Curves:
    def __init__(self, recording: Recording) -> None:
        self._first, self._span = recording.first_step, recording.last_step - recording.first_step + 1
        self.families = recording.whole_keys
        self._other_bins = min(_BINS, 4 + _OTHER_BINS // max(1, len(self.families)))
        self._parts = {key: [empty(1)] for key in (*self.families, *_IN_FULL)}

    def add(self, block: Block) -> None:
        for key in self.families:
            table = block[key]
            # The main curves stay whole until it is known which steps the findings are about.
            keep = np.arange(len(table.steps)) if key in _IN_FULL else self._extremes(table, self._other_bins)
            self._parts[key].append(table.select(keep))

    def pack(self, payload: Payload, findings: Sequence[Finding]) -> list[dict[str, Any]]:
        moments = np.array([finding["step"] for finding in findings], np.int64)
        near = (moments[:, None] + np.arange(-CONTEXT, CONTEXT + 1)).ravel()
        packed = []
        for key in self.families:
            table = self._whole(key)
            if key in _IN_FULL:
                table = table.select(
                    np.union1d(self._extremes(table, _BINS), np.flatnonzero(np.isin(table.steps, near)))
                )
            else:
                table = table.select(self._extremes(table, self._other_bins))
            packed.append(
                {"key": key, "steps": payload.steps(table.steps), "values": payload.floats(table.row)}
            )
        return packed

    def marks(self, payload: Payload) -> dict[str, Any]:
        """The steps that were skipped, and those that were not finite: at most one in each bin."""
        skips, norms = self._whole("skip/skipped"), self._whole(NORM)
        marked = {"skipped": skips.steps[skips.row == 1], "nonfinite": norms.steps[np.isinf(norms.row)]}
        return {
            name: payload.steps(steps[np.unique(self._bins(steps, _BINS), return_index=True)[1]])
            for name, steps in marked.items()
        }

    def tiles(self) -> dict[str, str]:
        """The headline numbers, by label."""
        loss, norm, factor, skipped = (
            self._whole(k).row for k in ("loss", NORM, "clip/factor", "skip/skipped")
        )
        tiles = {}
        if len(loss):
            first, last = (f"{x:.3g}" if np.isfinite(x) else "not finite" for x in loss[[0, -1]])
            tiles["Loss, first to last"] = f"{first} → {last}"
        if len(finite := norm[np.isfinite(norm)]):
            tiles["Median norm"] = f"{np.median(finite):.3g}"
            tiles["Largest norm"] = f"{finite.max():.3g}"
        if len(factor):
            share = (factor < 1).mean()
            tiles["Steps clipped"] = "< 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
        if len(skipped):
            tiles["Steps skipped"] = f"{(skipped == 1).sum():,}"
        return tiles

    def _whole(self, key: str) -> Table:
        return join(self._parts[key])

    def _bins(self, steps: np.ndarray, count: int) -> np.ndarray:
        return (steps - self._first) // -(-self._span // count)

    def _extremes(self, table: Table, count: int) -> np.ndarray:
        """The columns of each bin's lowest and highest finite value and a non-finite one, and the ends."""
        if not len(table.steps):
            return np.arange(0)
        groups = 2 * self._bins(table.steps, count) + ~np.isfinite(table.row)
        order = np.lexsort((table.row, groups))
        edges = np.flatnonzero(np.diff(groups[order]))
        return np.unique(
            np.concatenate([order[edges], order[edges + 1], order[[0, -1]], [0, len(order) - 1]])
        )
