"""Each matrix's owner tells the other ranks what to send where."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from .._collectives import exchange_objects
from .._layout.axis import Axis
from .._layout.region import Tile
from .schedule import Job


class Band(NamedTuple):
    """An owner's order, as far as it concerns the rank that gets it."""

    job: int
    number: int
    worker: int
    sources: list[tuple[int, Tile]]


def get_orders(
    jobs: list[Job], held: Sequence[Collection[Tile]], world: Axis, device: torch.device
) -> list[Band]:
    """Tiles are reported to owners alone, so no rank ever learns of ranks times tensors."""
    reports: dict[int, dict[int, list[Tile]]] = defaultdict(dict)
    for number, (job, tiles) in enumerate(zip(jobs, held)):
        reports[job.owner][number] = list(tiles)
    holders: dict[int, dict[Tile, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, report in exchange_objects(reports, world, device).items():
        for number, own in report.items():
            for tile in own:
                holders[number][tile].append(rank)
    orders: dict[int, list[Band]] = defaultdict(list)
    for number, job in enumerate(jobs):
        if job.owner == world.index:
            for band in _plan_bands(number, job, holders[number], world.size):
                senders = defaultdict(list)
                for source in band.sources:
                    senders[source[0]].append(source)
                senders.setdefault(job.owner, [])
                for rank, sources in {**senders, band.worker: band.sources}.items():
                    orders[rank].append(band._replace(sources=sources))
    received = exchange_objects(orders, world, device).values()
    return sorted((band for bands in received for band in bands), key=lambda band: band[:2])


def _plan_bands(number: int, job: Job, holders: dict[Tile, list[int]], ranks: int) -> list[Band]:
    bands, idle = [], set(range(ranks))
    for index, strips in enumerate(job.bands):
        shares = {tile: sum(tile.overlap(strip).numel for strip in strips) for tile in holders}
        worker = job.owner
        if len(job.bands) > 1:  # A band goes to the idle rank that already holds most of it.
            held = dict.fromkeys(idle, 0)
            for tile, share in shares.items():
                for rank in idle.intersection(holders[tile]) if share else ():
                    held[rank] += share
            worker = max(held, key=lambda rank: (held[rank], (job.owner - rank - 1) % ranks))
            idle.remove(worker)
        sources = [
            (worker if worker in copies else copies[worker % len(copies)], tile)
            for tile, copies in holders.items()
            if shares[tile]
        ]
        bands.append(Band(number, index, worker, sources))
    return bands
