"""The report's tables of layer or worker by step: the lowest and highest value in each bin of steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._bins import Bins
from .._catalog import LAYER_NORMS, WORKER_NORMS
from .._findings.finding import SUDDEN, Finding
from .._findings.verdict import most_urgent
from .._recording import Recording
from .._tables import Block, Table, join
from .curves import CONTEXT
from .payload import Payload

_MAIN = (LAYER_NORMS, WORKER_NORMS)
_MOST_BINS = 1000
_MOST_DETAILS = 16
_DETAIL_CELLS = 400_000
_MAIN_CELLS = 300_000
_OTHER_CELLS = 900_000
"""Shared among all but the gradient norms. A cell is four bytes at most, which bounds the file's size."""
_FINE_CELLS = 300_000
"""Up to this many, values keep all of float32's digits."""


class Grids:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.families = recording.subject_families
        other_rows = sum(len(recording.subjects(family)) for family in self.families if family not in _MAIN)
        self._bins = {}
        for family in self.families:
            share = (
                _MAIN_CELLS // len(recording.subjects(family))
                if family in _MAIN
                else _OTHER_CELLS // other_rows
            )
            count = min(max(share, 1), _MOST_BINS)
            self._bins[family] = Bins(count, np.fmin, recording.span), Bins(count, np.fmax, recording.span)

    def add(self, block: Block) -> None:
        for family, pair in self._bins.items():
            for bins in pair:
                bins.add(block[family])

    def pack(self, payload: Payload, findings: Sequence[Finding]) -> dict[str, Any]:
        """`grids` refer by number to `names`, since most families have the same subjects."""
        tables = {family: (low.table(), high.table()) for family, (low, high) in self._bins.items()}
        coarse = sum(high.values.size for _, high in tables.values() if high is not None) > _FINE_CELLS
        names: dict[tuple[str, ...], int] = {}
        grids = {}
        for family, (low, high) in tables.items():
            if low is None or high is None:
                continue
            source, metric, _ = family.split("/")
            thinned = not np.array_equal(low.values, high.values, equal_nan=True)
            grids[family] = {
                "source": source,
                "metric": metric,
                "names": names.setdefault(tuple(self._recording.subjects(family)), len(names)),
                **_pack_table(payload, high, coarse),
                "low": payload.floats(low.values, coarse) if thinned else None,
            }
        details: dict[str, list[dict[str, Any]]] = {}
        thin = [family for family in _MAIN if family in grids and grids[family]["low"]]
        for family, table in self._details(thin, findings):
            details.setdefault(family, []).append(_pack_table(payload, table, coarse=True))
        return {
            "names": list(names),
            "grids": [grid | {"details": details.get(family, [])} for family, grid in grids.items()],
        }

    def _details(self, families: list[str], findings: Sequence[Finding]) -> Iterator[tuple[str, Table]]:
        """Every step around the most urgent of the sudden findings, which a bin would blur."""
        if not (rows := sum(len(self._recording.subjects(family)) for family in families)):
            return
        sudden = [finding for finding in findings if finding["kind"] in SUDDEN]
        for finding in most_urgent(sudden, min(_MOST_DETAILS, _DETAIL_CELLS // (rows * 2 * CONTEXT))):
            first, last = finding["step"] - CONTEXT, finding["step"] + CONTEXT
            blocks = list(self._recording.blocks(families, first=first, last=last))
            for family in families if blocks else ():
                table = join([block[family] for block in blocks])
                if (near := (first <= table.steps) & (table.steps <= last)).any():
                    yield family, table.select(near)


def _pack_table(payload: Payload, table: Table, coarse: bool) -> dict[str, Any]:
    return {"steps": payload.steps(table.steps), "high": payload.floats(table.values, coarse)}
