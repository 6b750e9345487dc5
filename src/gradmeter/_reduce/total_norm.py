"""Merges a norm across ranks that have agreed on nothing but their meshes and marks.

Shards count as `counts` describes, and those on the same groups form a family that shares one estimate.
Tensors that are not cut each travel by themselves, since a rank may lack the gradient of one of them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import from_lanes, sum_over, to_lanes
from .._kernels import TensorBatch, combine, constant
from .._layout.axis import Axis, tile_the_job, whole_job
from .._layout.sharding import Sharding
from .counts import shard_count

_LEAST_SLOTS = 64


@dataclass
class _Family:
    """Sharded tensors whose shards lie on the same groups."""

    axes: tuple[Axis, ...] = ()
    is_member: bool = True
    parts: list[tuple[list[int], int]] = field(default_factory=list)
    """Rows that lie alike, with their k."""


class TotalNorm:
    """The norm of a list of tensors, with collectives that follow from the layout alone.

    `same_lists` says that the ranks of a stage list the same tensors. Without it only their meshes are sure
    to agree, so every dimension of those is crossed, in an order that does not depend on the lists.
    """

    def __init__(self, shardings: Sequence[Sharding], pipeline: Axis | None, same_lists: bool) -> None:
        self._pipeline, self._same_lists = pipeline, same_lists
        rows: dict[Sharding, list[int]] = defaultdict(list)
        start = 0
        for sharding, run in itertools.groupby(shardings):  # Neighbours mostly lie alike.
            end = start + len(list(run))
            rows[sharding] += range(start, end)
            start = end
        self._whole_rows: list[int] = []
        families: dict[Hashable, _Family] = {}
        wanted: set[Axis] = set()
        is_split = False
        for sharding in rows if same_lists else sorted(rows, key=_mesh_order):
            axes, split = self._within_stage(sharding.axes), self._within_stage(sharding.split_axes)
            family = _Family(axes, sharding.is_member)
            if sharding.mesh is not None or axes:  # Listing a plain tensor must not change what a rank sends.
                family = families.setdefault((sharding.mesh, axes), family)
            is_whole = not (split or sharding.cuts_its_mesh)
            if is_whole and (same_lists or sharding.mesh is None):
                self._whole_rows += rows[sharding] if self._is_counted(sharding) else []
            elif self._is_counted(sharding):
                family.parts.append((rows[sharding], shard_count(split)))
            wanted.update(split if same_lists else axes)
            is_split |= bool(wanted) or sharding.cuts_its_mesh
        self._families = list(families.values())
        every_axis = list(dict.fromkeys(axis for family in self._families for axis in family.axes))
        if is_split and pipeline is None and self._spans_job(rows):
            self._rounds = [(whole_job(), self._families)]
        else:
            self._rounds = [
                (axis, [family for family in self._families if axis in family.axes])
                for axis in every_axis
                if axis in wanted
            ]

    def of(self, shards: TensorBatch, p: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The norm in float64, and in `dtype`. Both have the same value on every rank."""
        norm = self._of_stage(shards, p)
        if self._pipeline is None:
            return norm, norm.to(dtype)
        is_narrow = constant(dtype != torch.float64, norm.device)
        lanes, narrow_stages = sum_over([to_lanes(norm, p, self._pipeline), is_narrow], self._pipeline)
        norm = from_lanes(lanes, p)
        if dtype != torch.float64:
            return norm, norm.to(dtype)
        # Only a host read could tell this stage that another returns float32, so it rounds as that one does.
        return norm, norm.where(narrow_stages == 0, norm.float())

    def _of_stage(self, shards: TensorBatch, p: float) -> Tensor:
        norms = shards.norms(p)
        estimates = {id(family): _estimate(family, norms, p) for family in self._families}
        if not self._rounds:
            return _joined([*estimates.values(), combine(_rows(norms, self._whole_rows), p)], p)
        slots = self._slots(shards, norms, p)
        for axis, families in self._rounds:
            votes = constant([family.is_member for family in families], norms.device)
            own = torch.stack([estimates[id(family)] for family in families])
            lanes, voters, slots = sum_over([to_lanes(own, p, axis), votes, slots], axis)
            means = from_lanes(lanes, p) / voters.clamp(min=1).pow(1 / p)
            estimates.update(zip(map(id, families), means))
        totals, holders = slots
        return combine(torch.cat([torch.stack(list(estimates.values())), totals / holders.clamp(min=1)]), p)

    def _slots(self, shards: TensorBatch, norms: Tensor, p: float) -> Tensor:
        """The norms of the tensors that are not cut, and whether this rank has each: [2, slot]."""
        rows = sorted(self._whole_rows)
        tensors = (shards.tensors[row] for row in rows)
        is_held = [tensor is not None and tensor.numel() > 0 for tensor in tensors]
        # Rounded up, so that ranks which have left out a few parameters with no gradient still meet.
        count = max(_LEAST_SLOTS, 1 << (len(rows) - 1).bit_length()) if self._same_lists else 1
        if not rows:
            return norms.new_zeros(2, count)
        own = _rows(norms, rows)
        if not self._same_lists:
            own, is_held = combine(own, p)[None], [any(is_held)]
        both = torch.stack([own, constant(is_held, norms.device)])
        return torch.nn.functional.pad(both, (0, count - len(is_held)))

    def _within_stage(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Leaves out groups that run along the pipeline, whose shards the sum over stages takes in."""
        pipeline = self._pipeline
        if pipeline is None:
            return axes
        if any(axis.crosses(pipeline) and not axis.rank_set <= pipeline.rank_set for axis in axes):
            raise ValueError("A tensor is spread over a group that has both other stages and its own in it")
        return tuple(axis for axis in axes if not axis.crosses(pipeline))

    def _is_counted(self, sharding: Sharding) -> bool:
        """Of replicas on several stages, only the first stage's count."""
        if self._pipeline is None:
            return True
        own, stages = self._pipeline.ranks[self._pipeline.index], self._pipeline.rank_set
        replicated = (
            *sharding.replicated,
            *(axis for axis in sharding.axes if axis not in sharding.split_axes),
        )
        return all(min(axis.rank_set & stages) == own for axis in replicated)

    def _spans_job(self, shardings: Iterable[Sharding]) -> bool:
        sizes = (shard_count(family.axes) for family in self._families)
        return dist.get_world_size() in sizes or tile_the_job(
            a for sharding in shardings for a in sharding.job_axes
        )


def _rows(norms: Tensor, rows: list[int]) -> Tensor:
    """In any order."""
    return norms if len(rows) == len(norms) else norms[constant(rows, norms.device, torch.int64)]


def _estimate(family: _Family, norms: Tensor, p: float) -> Tensor:
    parts = [combine(_rows(norms, rows), p) * _root(count, p) for rows, count in family.parts]
    return _joined(parts, p) if parts else norms.new_zeros(())


def _joined(norms: list[Tensor], p: float) -> Tensor:
    return norms[0] if len(norms) == 1 else combine(torch.stack(norms), p)


def _root(count: int, p: float) -> float:
    return count ** (1 / p) if math.log2(count) < 1000 * p else 2.0**1000


def _mesh_order(sharding: Sharding) -> tuple[object, ...]:
    return () if sharding.mesh is None else (sharding.mesh.shape, sharding.mesh.mesh_dim_names or ())
