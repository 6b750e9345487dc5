"""Simple statistics of each parameter's tensors."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._format.keys import STATS, Globs
from .._kernels import Column, TensorBatch, batches_of, merge_stats
from .._plan import Step
from ._source_names import checked_sources
from ._sources import Lazy, Sources
from ._tracker import Probe, Run, Setup, Tables, Tracker, ratio

_BATCH = 1 << 22  # Entries of an update that exist at one time.


class Stats(Tracker):
    """`norm`, `rms`, `mean`, `min_abs`, `max_abs`, `zero_fraction` and `nonfinite` of each source in `of`.

    They are given for each parameter and for all chosen ones together. `update` adds `update/ratio`.
    """

    def __init__(
        self,
        of: str | Iterable[str] = ("grad", "update", "param"),
        every: int = 10,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(every, match, exclude)
        self._of = checked_sources(of)

    def _probe(self, setup: Setup) -> Probe:
        return _Stats(setup, self._select(setup.plan.names), self._of)


class _Stats(Probe):
    def __init__(self, setup: Setup, rows: list[int], shown: tuple[str, ...]) -> None:
        super().__init__(setup.plan, rows)
        self._shown = shown
        self._sources = Sources(tuple(dict.fromkeys(shown + ("param",) * ("update" in shown))), setup, rows)
        self._numel = self.plan.upload([self.plan.parameters[row].numel for row in rows])
        self._keys = {
            (source, metric): (f"{source}/{metric}", *self.plan.keys(f"{source}/{metric}", rows))
            for source in shown
            for metric in (*STATS, "ratio")
        }

    def run(self, step: Step) -> Run:
        tables = yield from self._sources.visit(step, partial(self._tables, step))
        merged = yield Tables(*zip(*tables.values()))
        norms = {}
        for source, table, largest, smallest in zip(tables, *merged):
            sums, counted = table[:-1], table[-1] > 0
            keep = torch.cat([counted.any()[None], counted])
            metrics = self._metrics(sums, largest, smallest, counted)
            norms[source] = metrics["norm"], keep
            for metric, values in metrics.items():
                # Every step has the gradient's norms already, and over all parameters.
                if source in self._shown and (source, metric) != ("grad", "norm"):
                    step.readings.add(self._keys[source, metric], values, keep)
        if "update" in norms:
            (update, keep), (weights, _) = norms["update"], norms["param"]
            step.readings.add(self._keys["update", "ratio"], ratio(update, weights), keep)

    def _tables(
        self, step: Step, source: str, pieces: Sequence[Lazy | None], counted: Sequence[bool]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's sums, ending with rows for present and counted; its maxima; and its minima."""
        if source == "grad":  # Through the step, whose norms then need no read of their own.
            table = step.local_stats(self.rows)
            sizes = step.unscaled(table[:, : Column.NONZERO].T, self.index).T
            table = torch.cat([sizes, table[:, Column.NONZERO :]], 1)
        else:
            table = _local_stats(pieces, self.plan.device)
        norm, total, smallest, largest, nonzero, nonfinite = table.unbind(1)
        sums = torch.stack([norm.square(), total, nonzero, nonfinite]) * self.plan.pieces[self.index]
        flags = self.plan.upload([[piece is not None for piece in pieces], counted])
        return torch.cat([sums, flags]), largest, smallest

    def _metrics(self, sums: Tensor, largest: Tensor, smallest: Tensor, counted: Tensor) -> dict[str, Tensor]:
        """Each metric for the whole, and then for each parameter."""
        each = torch.cat([sums[:-1] / self.plan.copies(sums[-1], self.index), (self._numel * counted)[None]])
        squares, total, nonzero, nonfinite, numel = torch.cat([each.sum(1, keepdim=True), each], 1)
        zeros = numel - nonzero.round()  # With those that a sparse or missing gradient leaves out.
        largest, smallest = (
            torch.cat([largest.amax()[None], largest]),
            torch.cat([smallest.amin()[None], smallest]),
        )
        smallest = torch.where(largest.isnan(), math.nan, smallest.where((zeros == 0) & (numel > 0), 0.0))
        values = [squares.sqrt(), ratio(squares, numel).sqrt(), ratio(total, numel), smallest, largest]
        return dict(zip(STATS, [*values, ratio(zeros, numel), nonfinite.ceil()]))


def _local_stats(pieces: Sequence[Lazy | None], device: torch.device) -> Tensor:
    if all(piece is None or piece.old is None for piece in pieces):
        return TensorBatch([piece and piece.new for piece in pieces], device).stats()
    split = [list(piece.blocks(_BATCH)) if piece else [] for piece in pieces]
    blocks = [block for own in split for block in own]
    batches = batches_of([block.new for block in blocks], _BATCH)
    tables = [TensorBatch([block.resolve() for block in blocks[batch]], device).stats() for batch in batches]
    return merge_stats(torch.cat(tables), list(map(len, split)))
