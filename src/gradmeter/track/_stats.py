"""Simple statistics of each parameter's tensors."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._format.keys import STATS, STATS_REDUCTIONS, Globs
from .._kernels import Column, TensorBatch, batches_of, merge_stats
from .._plugins.views import GradientsView, StepView
from .._reduce import Pending
from ._source_names import checked_sources
from ._sources import Lazy, Source, Sources
from ._tracker import Tracker, ratio
from ._views import ReportView, TrackerSetup, UpdateView

_BATCH = 1 << 22  # Entries of an update that exist at one time.


class _Asked(NamedTuple):
    """One source's statistics on their way, each with a last axis of parameters."""

    sums: Pending
    counted: Pending
    largest: Pending
    smallest: Pending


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
        super().__init__(every, match=match, exclude=exclude)
        self._of = checked_sources(of)

    def setup(self, setup: TrackerSetup) -> None:
        needed = (*self._of, "param") if "update" in self._of else self._of
        self._sources = Sources(tuple(dict.fromkeys(needed)), setup)
        self._numel = setup._selection.table.upload([math.prod(shape) for shape in setup.shapes])
        for source in self._of:
            for metric in STATS:
                setup.declare(f"{source}/{metric}", reduction=STATS_REDUCTIONS.get(metric))
        if "update" in self._of:
            setup.declare("update/ratio")

    def _before_norms(self, step: GradientsView) -> None:
        if "grad" in self._of:
            step._gradients.stats(step._selection)

    def on_gradients(self, step: GradientsView) -> None:
        self._asked: dict[str, _Asked] = {}
        for source in self._sources.on_gradients(step):
            table = step._gradients.stats(step._selection).T
            if step._step.scales is not None:
                sizes = step._step.unscaled(table[: Column.NONZERO], step._selection)
                table = torch.cat([sizes, table[Column.NONZERO :]])
            self._ask(step, source, table)

    def on_update(self, step: UpdateView) -> None:
        for source in self._sources.on_update(step):
            self._ask(step, source, _local_stats(source.shards, self._numel.device).T)

    def report(self, step: ReportView) -> None:
        norms = {}
        for source, asked in self._asked.items():
            counted = asked.counted.value > 0
            keep = torch.cat([counted.any()[None], counted])
            table = self._metrics(asked, counted)
            norms[source] = table[0], keep
            if source in self._of:
                first = 1 if source == "grad" else 0  # Every step has those norms already, and over all.
                step._log_table([f"{source}/{metric}" for metric in STATS[first:]], table[first:], keep)
        if "update" in self._of:
            (update, keep), (weights, _) = norms["update"], norms["param"]
            step._log_table(["update/ratio"], [ratio(update, weights)], keep)

    def _ask(self, step: StepView, source: Source, table: Tensor) -> None:
        norm, total, smallest, largest, nonzero, nonfinite = table
        sums, reduce = torch.stack([norm.square(), total, nonzero, nonfinite]), step.reduce
        self._asked[source.name] = _Asked(
            reduce.sum(sums, present=[shard is not None for shard in source.shards]),
            reduce.sum(step._step.table.flags(source.counted), over="ranks"),
            reduce.max(largest),
            reduce.min(smallest),
        )

    def _metrics(self, asked: _Asked, counted: Tensor) -> list[Tensor]:
        """Each of `STATS`, for the whole and then for each parameter."""
        each = torch.cat([asked.sums.value, (self._numel * counted)[None]])
        squares, total, nonzero, nonfinite, numel = torch.cat([each.sum(1, keepdim=True), each], 1)
        zeros = numel - nonzero.round()  # With those that a sparse or missing gradient leaves out.
        largest = torch.cat([asked.largest.value.amax()[None], asked.largest.value])
        smallest = torch.cat([asked.smallest.value.amin()[None], asked.smallest.value])
        smallest = torch.where(largest.isnan(), math.nan, smallest.where((zeros == 0) & (numel > 0), 0.0))
        rms, mean = ratio(squares, numel).sqrt(), ratio(total, numel)
        return [squares.sqrt(), rms, mean, smallest, largest, ratio(zeros, numel), nonfinite.ceil()]


def _local_stats(shards: Sequence[Lazy | None], device: torch.device) -> Tensor:
    if all(shard is None or shard.old is None for shard in shards):
        return TensorBatch([shard and shard.new for shard in shards], device).stats()
    split = [list(shard.blocks(_BATCH)) if shard else [] for shard in shards]
    blocks = [block for own in split for block in own]
    batches = batches_of([block.new for block in blocks], _BATCH)
    tables = [TensorBatch([block.resolve() for block in blocks[batch]], device).stats() for batch in batches]
    return merge_stats(torch.cat(tables), list(map(len, split)))
