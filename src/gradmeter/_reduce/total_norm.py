"""Merges a norm across ranks that have agreed on nothing but their meshes and marks.

A rank that holds one of k shards of a tensor takes k times its own p-th power as an estimate of the whole's.
The mean of the estimates is then exact, however many copies of each shard there are, and no rank has to know
whether it is the one that counts. Tensors on the same groups form a family, and share one estimate.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import from_lanes, sum_over, to_lanes
from .._kernels import TensorBatch, combine, upload
from .._layout.axis import Axis, tile_the_job, whole_job
from .._layout.sharding import Sharding
from .counts import shard_count


@dataclass
class _Family:
    axes: tuple[Axis, ...] = ()
    is_member: bool = True
    parts: list[tuple[list[int], int]] = field(default_factory=list)
    """Rows that lie alike, with their k."""


class Merge:
    """Decides the collectives from the layout alone.

    `same_lists` says that the ranks of a stage list the same tensors. Without it only their meshes are sure
    to agree, so every dimension of those is crossed, in an order that does not depend on the lists.
    """

    def __init__(self, shardings: Sequence[Sharding], pipeline: Axis | None, same_lists: bool) -> None:
        self._pipeline = pipeline
        rows: dict[Sharding, list[int]] = defaultdict(list)
        for row, sharding in enumerate(shardings):
            rows[sharding].append(row)
        self._plain = _Family()
        families: dict[Hashable, _Family] = {(None, ()): self._plain}
        wanted: set[Axis] = set()
        is_split = False
        for sharding in rows if same_lists else sorted(rows, key=_mesh_order):
            axes, split = self._within_stage(sharding.axes), self._within_stage(sharding.split_axes)
            family = families.setdefault((sharding.mesh, axes), _Family(axes, sharding.is_member))
            if self._counts(sharding):
                family.parts.append((rows[sharding], shard_count(split)))
            wanted.update(split if same_lists else axes)
            is_split |= bool(wanted) or sharding.cuts_its_mesh
        self._families = list(families.values())
        every_axis = list(dict.fromkeys(axis for family in self._families for axis in family.axes))
        if is_split and pipeline is None and self._spans_job(rows):
            self._rounds = [(whole_job(), self._families)]
        else:
            self._rounds = [
                (axis, [family for family in self._families if axis in family.axes or family is self._plain])
                for axis in every_axis
                if axis in wanted
            ]

    def default_device(self) -> torch.device:
        """Where a stage with no tensors of its own should expect the other stages' to be."""
        if self._pipeline and torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def total(self, shards: TensorBatch, p: float) -> Tensor:
        norms = shards.norms(p)
        estimates = {id(family): _estimate(family, norms, p) for family in self._families}
        for axis, families in self._rounds:
            votes = upload([self._votes(family, shards) for family in families], norms.device)
            own = torch.stack([estimates[id(family)] for family in families])
            lanes, voters = sum_over([to_lanes(own, p, axis), votes], axis)
            means = from_lanes(lanes, p) / voters.clamp(min=1).pow(1 / p)
            estimates.update(zip(map(id, families), means))
        stage = combine(torch.stack(list(estimates.values())), p)
        if self._pipeline is None:
            return stage
        return from_lanes(sum_over([to_lanes(stage, p, self._pipeline)], self._pipeline)[0], p)

    def _votes(self, family: _Family, shards: TensorBatch) -> bool:
        if family is self._plain and len(self._rounds) == 1:
            # A rank with no plain gradient at all says nothing about the copies on other ranks.
            return any(shards.tensors[row] is not None for rows, _ in family.parts for row in rows)
        return family.is_member

    def _within_stage(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Leaves out groups that run along the pipeline, whose shards the sum over stages takes in."""
        pipeline = self._pipeline
        if pipeline is None:
            return axes
        if any(axis.crosses(pipeline) and not axis.rank_set <= pipeline.rank_set for axis in axes):
            raise ValueError("A tensor is spread over a group that has both other stages and its own in it")
        return tuple(axis for axis in axes if not axis.crosses(pipeline))

    def _counts(self, sharding: Sharding) -> bool:
        """Of copies on several stages, only the first stage's count."""
        if self._pipeline is None:
            return True
        own, stages = self._pipeline.ranks[self._pipeline.index], self._pipeline.rank_set
        copied = (*sharding.replicated, *(axis for axis in sharding.axes if axis not in sharding.split_axes))
        return all(min(axis.rank_set & stages) == own for axis in copied)

    def _spans_job(self, shardings: Iterable[Sharding]) -> bool:
        sizes = (math.prod(axis.size for axis in family.axes) for family in self._families)
        return dist.get_world_size() in sizes or tile_the_job(
            a for sharding in shardings for a in sharding.job_axes
        )


def _estimate(family: _Family, norms: Tensor, p: float) -> Tensor:
    parts = []
    for rows, count in family.parts:
        own = norms if len(rows) == len(norms) else norms[upload(rows, norms.device, torch.int64)]
        parts.append(combine(own, p) * _root(count, p))
    return combine(torch.stack(parts), p) if parts else norms.new_zeros(())


def _root(count: int, p: float) -> float:
    return count ** (1 / p) if math.log2(count) < 1000 * p else 2.0**1000


def _mesh_order(sharding: Sharding) -> tuple[object, ...]:
    return () if sharding.mesh is None else (sharding.mesh.shape, sharding.mesh.mesh_dim_names or ())
