"""Adaptive gradient clipping, one output unit at a time."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from .. import _checks
from .._collectives import sum_over
from .._format.keys import Globs, as_globs
from .._kernels import TensorBatch
from .._layout.place import Place
from .._plan import Step
from .._plan.selection import is_expert_stack
from .._state import State
from ._policy import Limit, Policy, Run, Share, changed_in_place, limit_at


class Unitwise(Policy):
    """Clips each output unit to `ratio` times the norm of its weights (Brock et al., arXiv:2102.06171).

    A unit is a slice along the first axis, or a whole vector. In a stack of experts, which is a 3-D tensor
    with `expert` in its name or one that matches `experts`, it is a row of one expert. Weights count as at
    least `eps` long.
    """

    def __init__(
        self,
        ratio: Limit = 0.01,
        eps: float = 1e-3,
        experts: Globs = (),
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(match, exclude)
        self._ratio = ratio if callable(ratio) else _checks.positive(ratio, "ratio")
        self._eps, self._experts = _checks.limit(eps, "eps"), as_globs(experts, "experts")

    def _start(self, share: Share) -> State:
        self._find(self._experts, share.plan.names, "experts")
        share.prepared = _Units(share, self._experts)
        return {}

    def _run(self, step: Step, share: Share, state: State) -> Run:
        ratio, plan, index = limit_at(self._ratio, step, "ratio"), step.plan, share.index
        units: _Units = share.prepared
        gradients = units.rows([step.gradients.settled[row] for row in share.rows])
        weights = units.rows(
            [entry.weights() if (entry := step.trained(row)) else None for row in share.rows]
        )
        own = gradients.row_norms()
        if step.scales is not None:
            own = own / step.scales[index][units.owner]
        gradient, weight = units.whole(torch.stack([own, weights.row_norms()], 1).square()).sqrt().unbind(1)
        limit = ratio * weight.clamp(min=self._eps)
        factors = torch.where(gradient > limit, limit / gradient, 1.0)

        squares = units.per_parameter((own * factors).square()) * plan.pieces[index]
        (squares, exceeding), accepted = yield [squares, units.per_parameter((factors < 1).double())]
        norms = step.norms[index]
        scaled = accepted & norms.isfinite().all() & (exceeding > 0)
        gradients.scale_rows_(factors.where(scaled[units.owner], 1.0))
        return changed_in_place(step, share, squares, scaled, state)


class _Units:
    """Lays this rank's pieces out as rows, each of them a unit or a part of one."""

    def __init__(self, share: Share, experts: tuple[str, ...]) -> None:
        plan = self._plan = share.plan
        parameters = [plan.parameters[row] for row in share.rows]
        entries = [plan.entries[row] for row in share.rows]
        self._places = [entry.place if entry else None for entry in entries]
        # How many leading axes number the units.
        self._depths = [
            2 if is_expert_stack(p.name, p.shape, experts) else int(len(p.shape) > 1) for p in parameters
        ]
        numbers, cuts = zip(*map(_locate_units, self._places, self._depths))
        self._counts = list(map(len, numbers))
        self.owner = plan.upload(np.repeat(np.arange(len(numbers)), self._counts), torch.int64)

        weights = [
            entry.weights() if entry and p.trainable else None for entry, p in zip(entries, parameters)
        ]
        tables = sum_over([plan.upload(cuts), TensorBatch(weights, plan.device).norms()], plan.team)
        is_cut, sizes = (np.array(table.tolist()) != 0 for table in tables)  # A host read at set-up.
        zero = [
            p
            for p, size in zip(parameters, sizes)
            if not size and p.trainable and len(p.shape) > 1 and p.numel
        ]
        if zero:
            warnings.warn(
                f"{len(zero)} matrices are all zero, such as {zero[0].name}, so Unitwise will clip their "
                "gradients to almost nothing. Leave them out with exclude=.",
                stacklevel=2,
            )

        # Only units that some rank holds a part of have to travel.
        totals = is_cut * [math.prod(p.shape[:depth]) for p, depth in zip(parameters, self._depths)]
        slots = np.concatenate([own + start for own, start in zip(numbers, totals.cumsum() - totals)])
        cut_rows = np.flatnonzero(np.repeat(is_cut, self._counts))
        self._slot_count = int(totals.sum())
        self._cut_rows, self._slots = (plan.upload(x, torch.int64) for x in (cut_rows, slots[cut_rows]))
        self._shares = (plan.pieces / plan.holders)[share.index][self.owner[self._cut_rows], None]

    def rows(self, pieces: list[Tensor | None]) -> TensorBatch:
        found = []
        for piece, place, depth, count in zip(pieces, self._places, self._depths, self._counts):
            if piece is None or place is None:
                found.append(torch.empty(count, 0))
                continue
            for _, view in place.views(piece):
                found += [view.unsqueeze(0)] if depth == 0 else [view] if depth == 1 else view.unbind()
        return TensorBatch(found, self._plan.device)

    def whole(self, squares: Tensor) -> Tensor:
        """For each row, the sums over its whole unit."""
        if not self._slot_count:
            return squares
        table = squares.new_zeros(self._slot_count, squares.shape[1])
        table.index_add_(0, self._slots, squares[self._cut_rows] * self._shares)
        return squares.index_copy(0, self._cut_rows, sum_over([table], self._plan.team)[0][self._slots])

    def per_parameter(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._counts)).index_add_(0, self.owner, values)


def _locate_units(place: Place | None, depth: int) -> tuple[np.ndarray, bool]:
    """The unit of each of this rank's rows, and whether any row is less than its whole unit."""
    if place is None or not (tiles := place.tiles):
        return np.empty(0, np.int64), False
    numbers = np.arange(math.prod(place.shape[:depth])).reshape(place.shape[:depth])
    own = np.concatenate([np.ravel(numbers[tile.slices[:depth]]) for tile in tiles])
    return own, any(tile.size[depth:] != place.shape[depth:] for tile in tiles)
