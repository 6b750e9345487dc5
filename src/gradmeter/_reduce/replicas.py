"""Whether ranks that should hold the same values do."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._collectives import exchange_objects
from .._kernels import upload
from .reducer import Pending, Reducer

TOLERANCE = 0.01
"""The `gap` from which replicas differ. Kernels that add in no fixed order stay a hundred times below it."""


def gap(reducer: Reducer, squares: Tensor, merged: Pending) -> Pending:
    """For each parameter, roughly by what fraction its replicas' squared norms differ.

    `merged` is the reducer's sum of `squares`. A second one, with tilted weights, travels with it.
    """
    tilted = reducer._sum_over_shards(squares, reducer._presence, is_tilted=True)
    return Pending(lambda: (tilted.value / merged.value - 1).abs() * reducer._counts.sensitivity)


def compare(
    reducer: Reducer, checksums: Mapping[tuple[int, Any], int], count: int
) -> tuple[Pending, Pending]:
    """Compares checksums of (tensor, shard), for tensors numbered up to `count`. It waits for the device.

    Returns what is above 0 for each tensor whose replicas differ, and for each rank that a majority outvotes.
    """
    world, device = reducer._counts.world, reducer._counts.device
    # Each tensor has one judge, so that no rank gets checksums from all ranks for all tensors.
    reports = defaultdict(list)
    for (tensor, shard), checksum in checksums.items():
        reports[tensor % world.size].append((tensor, shard, checksum))
    votes: dict[tuple[int, Hashable], dict[int, int]] = defaultdict(dict)
    for rank, report in exchange_objects(reports, world, device).items():
        for tensor, shard, checksum in report:
            votes[tensor, shard][rank] = checksum
    differing, outvoted = np.zeros(count), np.zeros(world.size)
    for (tensor, _), by_rank in votes.items():
        usual, agreeing = Counter(by_rank.values()).most_common(1)[0]
        differing[tensor] += agreeing < len(by_rank)
        if 2 * agreeing > len(by_rank):
            outvoted[[rank for rank, checksum in by_rank.items() if checksum != usual]] = 1
    return reducer.sum(upload(differing, device), "ranks"), reducer.sum(upload(outvoted, device), "ranks")
