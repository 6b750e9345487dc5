"""Which ranks form a worker, and which parameters have a piece of gradient from each worker."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from .._collectives import failing_together, gather, sum_over
from .._format.keys import rank_subject
from .._layout import fsdp1, fsdp2
from .._layout.axis import Axis
from .._layout.entries import Entry, Model, chunks_of
from .._layout.place import Place
from .._layout.spread import Spread, make_spread, marks_of
from .._plan import Plan


class Tap(NamedTuple):
    """Where backward shows this rank's part of its worker's gradient for one parameter."""

    entry: Entry
    managed: fsdp2.Managed | None
    spread: Spread
    place: Place
    weight: float
    """The share of a sum over this part that makes the ranks of a worker add up to the whole."""


class Roster:
    """Agreed among all ranks. `taps[i]` is for `rows[i]`, and None if this rank sees nothing of it."""

    def __init__(self, plan: Plan, rows: Sequence[int], model: Model, user: str) -> None:
        self.plan, self.rows, self.user = plan, rows, user
        entries = [plan.entries[row] for row in rows]
        with failing_together(plan.team):
            if any(fsdp1.is_flattened(entry.parameter) for entry in plan.known):
                raise ValueError(
                    f"{user} can't see the workers' own gradients under FSDP1. Use FSDP2 or DDP."
                )
        managed = fsdp2.managed()
        axes = _worker_axes([managed.get(id(entry.parameter)) for entry in plan.known], model)
        self._number_the_workers(axes)
        taps = [
            self._tap(entry, managed.get(id(entry.parameter)), row) if entry else None
            for entry, row in zip(entries, rows)
        ]
        missing = [entry is not None and tap is None for entry, tap in zip(entries, taps)]
        left_out = np.array(sum_over([plan.upload(missing)], plan.team)[0].tolist()) > 0
        self.taps = [None if is_out else tap for tap, is_out in zip(taps, left_out)]
        self.left_out = left_out.tolist()
        if names := [plan.names[row] for row, is_out in zip(rows, left_out) if is_out]:
            self.warn_of(names, "they are spread over workers, or tied across stages or after sharding")

    def warn_of(self, names: list[str], reason: str) -> None:
        warnings.warn(
            f"{self.user} leaves out {len(names)} parameters, such as {names[0]}, for which a worker has no "
            f"gradient of its own: {reason}.",
            stacklevel=2,
        )

    def own_row(self, values: Tensor) -> Tensor:
        """A table with a row for each worker, zero but for this one's."""
        table = values.new_zeros(self.count, *values.shape)
        table[self.index] = values
        return table

    def keys(self, prefix: str) -> tuple[str, ...]:
        return tuple(f"{prefix}/{rank_subject(rank)}" for rank in self.first_ranks)

    def _number_the_workers(self, axes: list[Axis] | None) -> None:
        plan, team = self.plan, self.plan.team
        own, index = team.ranks[team.index], 0
        for axis in axes or ():
            index = index * axis.size + axis.index
        # With no DDP or FSDP2 in sight, ranks are separate workers unless a mesh or pipeline joins them.
        meshes = {entry.spread.mesh for entry in plan.known if entry.spread.mesh and entry.spread.is_member}
        lowest = min([own, *(int(mesh.mesh.min()) for mesh in meshes)])
        lowest = min(gather(lowest, plan.pipeline)) if plan.pipeline else lowest
        table = np.zeros((team.size, 2))
        table[team.index] = (-1, lowest) if axes is None else (index, 0)
        indices, joined = np.array(sum_over([plan.upload(table)], team)[0].tolist(), np.int64).T
        indices[indices < 0] = np.unique(joined[indices < 0], return_inverse=True)[1]
        ranks = np.array(team.ranks)
        self.count, self.index = int(indices.max()) + 1, int(indices[team.index])
        first = np.full(self.count, ranks.max())
        np.minimum.at(first, indices, ranks)
        self.first_ranks: list[int] = first.tolist()
        self._own_ranks = frozenset(ranks[indices == self.index].tolist())
        self.slot, self.slots = sorted(self._own_ranks).index(own), len(self._own_ranks)
        """This rank's place among those of its worker, and their number."""

    def _tap(self, entry: Entry, managed: fsdp2.Managed | None, row: int) -> Tap | None:
        spread, place = entry.spread, entry.place
        if managed:
            spread = make_spread(managed.gathered_spec, marks_of(entry.parameter))
            place = spread.place(tuple(entry.parameter.shape))
            for dim, offset, size in entry.marked:
                place = place.within(dim, offset, size)
            if managed.workers.size() != self.count or managed.is_retied:
                return None
        pipeline = self.plan.pipeline
        is_tied = pipeline is not None and any(axis.crosses(pipeline) for axis in spread.copied)
        if is_tied or any(not axis.rank_set <= self._own_ranks for axis in spread.split_axes):
            return None
        return Tap(
            entry, managed, spread, place, spread.piece_count * self.count / self.plan.holder_counts[row]
        )


def _worker_axes(managed: list[fsdp2.Managed | None], model: Model) -> list[Axis] | None:
    """The groups over which a wrapper averages gradients, if there is one."""
    if meshes := [own.workers for own in managed if own]:
        return list(Spread(max(meshes, key=lambda mesh: mesh.size())).mesh_axes)
    for _, chunk in chunks_of(model):
        for module in chunk.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                return [Axis(module.process_group)]
    return None
