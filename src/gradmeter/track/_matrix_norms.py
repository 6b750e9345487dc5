"""Operator norms and ranks of each parameter's matrices."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._format.keys import SPECTRUM, Globs, as_globs, matches
from .._layout.region import ShardRegion, Tile
from .._matrix.form import Form
from .._matrix.metrics import Request
from .._matrix.schedule import Matrix
from .._matrix.sharded import gather_spectra, measure
from .._plugins.options import is_expert_stack
from .._plugins.views import GradientsView, StepView
from .._reduce import Pending
from .._table import Parameter
from ._source_names import checked_sources
from ._sources import Lazy, Source, Sources
from ._tracker import Tracker
from ._views import ReportView, TrackerSetup, UpdateView


class _Stack(NamedTuple):
    """A parameter as matrices: one, or one for each expert."""

    matrix: Matrix
    subjects: list[str]
    is_stacked: bool


class MatrixNorms(Tracker):
    """The `metrics` of each parameter's matrix, for each source in `of`. It waits for the device.

    Args:
        spectrum: Whether to keep all singular values, for `run.spectrum`.
        experts: 3-D parameters that are stacks of matrices, besides those with `expert` in their names.
        transpose: Parameters whose inputs and outputs are the other way round from what their module says.
        rank_rtol: The fraction of the largest singular value above which `rank` counts one.
    """

    def __init__(
        self,
        metrics: str | Iterable[str] = "default",
        of: str | Iterable[str] = ("grad", "update", "param"),
        every: int = 100,
        spectrum: bool = False,
        experts: Globs = (),
        transpose: Globs = (),
        *,
        rank_rtol: float | None = None,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(every, match=match, exclude=exclude)
        self._request = Request.of(metrics, rank_rtol, bool(spectrum))
        self._metrics, self._rank_rtol, self._spectrum = self._request
        self._of = checked_sources(of)
        self._experts, self._transpose = as_globs(experts, "experts"), as_globs(transpose, "transpose")

    def setup(self, setup: TrackerSetup) -> None:
        names = setup._selection.table.names
        self._find(self._experts, names, "experts")
        self._find(self._transpose, names, "transpose")
        self._sources = Sources(self._of, setup)
        self._stacks = list(map(self._stack_of, setup._selection.parameters))
        self._subjects = [subject for stack in self._stacks for subject in stack.subjects]
        for source in self._of:
            for metric in (*self._metrics, SPECTRUM) if self._spectrum else self._metrics:
                setup.declare(f"{source}/{metric}", subjects=self._subjects)

    def on_gradients(self, step: GradientsView) -> None:
        self._asked = {
            source.name: self._measure(step, source) for source in self._sources.on_gradients(step)
        }

    def on_update(self, step: UpdateView) -> None:
        self._asked |= {source.name: self._measure(step, source) for source in self._sources.on_update(step)}

    def report(self, step: ReportView) -> None:
        for source, (table, keep) in self._asked.items():
            for metric, values in zip(self._metrics, table.value):
                step.log(f"{source}/{metric}", values, keep=keep)

    def _stack_of(self, parameter: Parameter) -> _Stack:
        name, shape = parameter.name, parameter.shape
        dtype, is_flipped = (
            torch.promote_types(parameter.dtype, torch.float32),
            matches(name, self._transpose),
        )
        if not is_expert_stack(name, shape, self._experts):
            return _Stack(Matrix(Form.of(shape, parameter.orientation, is_flipped), dtype), [name], False)
        subjects = [f"{name}[{expert}]" for expert in range(shape[0])]
        return _Stack(Matrix(Form.of(shape[1:], "linear", is_flipped), dtype), subjects, True)

    def _measure(self, step: StepView, source: Source) -> tuple[Pending, Tensor]:
        """The table [metric, subject], to which each rank gives what it has decomposed; and who is in it."""
        table = step._step.table
        is_counted = step.reduce.sum(table.flags(source.counted), over="ranks").value.bool().tolist()
        keep = np.repeat(is_counted, [len(stack.subjects) for stack in self._stacks])
        matrices, held = [], []
        for stack, param, shard, flag in zip(self._stacks, step._selection.params, source.shards, is_counted):
            if flag:
                own: list[dict] = [{} for _ in stack.subjects]
                for number, tile, part in _tiles(param.region, shard, stack) if param and shard else ():
                    own[number][tile] = partial(_read, part)
                matrices += [stack.matrix] * len(own)
                held += own
        has_shards = step._selection.counts.has_shards
        results = measure(matrices, held, self._request, table.world, table.device, has_shards)
        columns, values = np.flatnonzero(keep), np.zeros((len(self._metrics), len(keep)))
        for number, (found, _) in results.items():
            values[:, columns[number]] = found
        if self._spectrum:
            for column, sigma in zip(columns, gather_spectra(matrices, results, table.world, table.device)):
                step._step.readings.spectra[f"{source.name}/{SPECTRUM}/{self._subjects[column]}"] = sigma
        return step.reduce.sum(table.upload(values), over="ranks"), torch.from_numpy(keep)


def _tiles(region: ShardRegion, shard: Lazy, stack: _Stack) -> Iterator[tuple[int, Tile, Lazy]]:
    """Each tile of the shard, with the number of the matrix that it is a tile of."""
    olds = [None] * len(region.tiles) if shard.old is None else [view for _, view in region.views(shard.old)]
    for (tile, new), old in zip(region.views(shard.new.to_dense()), olds):
        part = shard._replace(new=new, old=old)
        if not stack.is_stacked:
            yield 0, tile, part
        for expert in range(tile.size[0]) if stack.is_stacked else ():
            yield tile.offset[0] + expert, Tile(tile.offset[1:], tile.size[1:]), part.at(expert)


def _read(part: Lazy, box: Tile) -> Tensor:
    return part.at(box.slices).resolve()
