"""Operator norms and ranks of each parameter's matrices."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._collectives import exchange_objects, sum_over
from .._format.keys import SPECTRUM, Globs, as_globs, matches
from .._layout.place import Place, Tile
from .._matrix.form import Form
from .._matrix.metrics import Request
from .._matrix.schedule import Matrix
from .._matrix.spread import measure
from .._plan import Step
from .._plan.selection import is_expert_stack
from ._source_names import checked_sources
from ._sources import Lazy, Sources
from ._tracker import Probe, Run, Setup, Tables, Tracker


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
        super().__init__(every, match, exclude)
        self._request = Request.of(metrics, rank_rtol, bool(spectrum))
        self._metrics, self._rank_rtol, self._spectrum = self._request
        self._of = checked_sources(of)
        self._experts, self._transpose = as_globs(experts, "experts"), as_globs(transpose, "transpose")

    def _probe(self, setup: Setup) -> Probe:
        names = setup.plan.names
        self._find(self._experts, names, "experts")
        self._find(self._transpose, names, "transpose")
        return _MatrixNorms(setup, self._select(names), self)


class _Stack(NamedTuple):
    """A parameter as matrices: one, or one for each expert."""

    matrix: Matrix
    subjects: list[str]
    is_stacked: bool


class _MatrixNorms(Probe):
    def __init__(self, setup: Setup, rows: list[int], options: MatrixNorms) -> None:
        super().__init__(setup.plan, rows)
        self._request, self._sources = options._request, Sources(options._of, setup, rows)
        self._stacks = []
        for name, shape, dtype, _, _, orientation, _ in (self.plan.parameters[row] for row in rows):
            is_stacked = is_expert_stack(name, shape, options._experts)
            flip = matches(name, options._transpose)
            form = Form.of(shape[1:], "linear", flip) if is_stacked else Form.of(shape, orientation, flip)
            subjects = [f"{name}[{expert}]" for expert in range(shape[0])] if is_stacked else [name]
            self._stacks.append(
                _Stack(Matrix(form, torch.promote_types(dtype, torch.float32)), subjects, is_stacked)
            )

    def run(self, step: Step) -> Run:
        found = yield from self._sources.visit(step, partial(self._measure, step))
        merged = yield Tables([table for _, table in found.values()])
        for (source, (subjects, _)), table in zip(found.items(), merged.sums):
            keys = tuple(f"{source}/{metric}/{name}" for metric in self._request.metrics for name in subjects)
            step.readings.add(keys, table.T)

    def _measure(
        self, step: Step, source: str, pieces: Sequence[Lazy | None], counted: Sequence[bool]
    ) -> tuple[list[str], Tensor]:
        """The subjects, and a table of their metrics that is zero where another rank is the owner."""
        plan = self.plan
        (anywhere,) = sum_over([plan.upload(counted)], plan.team)
        subjects, matrices, held = [], [], []
        for row, stack, piece, is_counted in zip(self.rows, self._stacks, pieces, anywhere.tolist()):
            if is_counted:
                own: list[dict] = [{} for _ in stack.subjects]
                entry = plan.entries[row]
                for number, tile, part in (
                    _tiles(entry.place, piece, stack.is_stacked) if entry and piece else ()
                ):
                    own[number][tile] = partial(_read, part)
                subjects += stack.subjects
                matrices += [stack.matrix] * len(own)
                held += own
        results = measure(matrices, held, self._request, plan.team, plan.device)
        table = np.zeros((len(subjects), len(self._request.metrics)))
        for number, (values, _) in results.items():
            table[number] = values
        if self._request.spectrum:  # Only the first rank writes, so only it needs these.
            spectra = {number: values for number, (_, values) in results.items()}
            for some in exchange_objects({0: spectra}, plan.team, plan.device).values():
                for number, sigma in some.items():
                    key = f"{source}/{SPECTRUM}/{subjects[number]}"
                    step.readings.spectra[key] = torch.from_numpy(sigma)
        return subjects, plan.upload(table)


def _tiles(place: Place, piece: Lazy, is_stacked: bool) -> Iterator[tuple[int, Tile, Lazy]]:
    """Each tile of the piece, with the number of the matrix that it is a tile of."""
    olds = [None] * len(place.tiles) if piece.old is None else [view for _, view in place.views(piece.old)]
    for (tile, new), old in zip(place.views(piece.new.to_dense()), olds):
        part = piece._replace(new=new, old=old)
        if not is_stacked:
            yield 0, tile, part
        for expert in range(tile.size[0]) if is_stacked else ():
            yield tile.offset[0] + expert, Tile(tile.offset[1:], tile.size[1:]), part.at(expert)


def _read(part: Lazy, box: Tile) -> Tensor:
    return part.at(box.slices).resolve()
