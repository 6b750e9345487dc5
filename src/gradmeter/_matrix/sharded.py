"""Measures matrices whose shards lie on many ranks, each of them once, in rounds of bounded size."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._collectives import exchange_objects, exchange_tensors, sum_over
from .._layout.axis import Axis
from .._layout.region import Tile
from .metrics import Request
from .orders import Band, get_orders
from .schedule import Matrix, schedule
from .summary import Summary, finish

Held = Mapping[Tile, Callable[[Tile], Tensor]]
"""This rank's tiles of a matrix, each with a function that reads a box given in the tile's coordinates."""

Results = dict[int, tuple[list[float], np.ndarray]]


class _Round(NamedTuple):
    """What this rank sends, reads and decomposes around one all-to-all."""

    strips: list[tuple[Band, Tile]]
    summaries: list[Band]
    finished: list[int]


def measure(
    matrices: Sequence[Matrix], held: Sequence[Held], request: Request, world: Axis, device: torch.device
) -> Results:
    """The metrics and singular values of the matrices that this rank owns. What no rank holds is zeros."""
    return _Measurement(matrices, held, request, world, device).run()


def spectra_on_first_rank(results: Results, world: Axis, device: torch.device) -> dict[int, np.ndarray]:
    """All matrices' singular values on the rank that writes the log, and none on the others."""
    own = {number: values for number, (_, values) in results.items()}
    return {n: x for some in exchange_objects({0: own}, world, device).values() for n, x in some.items()}


class _Measurement:
    """One rank's part in measuring a list of matrices."""

    def __init__(
        self,
        matrices: Sequence[Matrix],
        held: Sequence[Held],
        request: Request,
        world: Axis,
        device: torch.device,
    ) -> None:
        self._matrices, self._held, self._request = matrices, held, request
        self._world, self._device = world, device
        self._jobs = schedule(matrices, request, world.size)
        self._summaries: dict[int, Summary] = {}

    def run(self) -> Results:
        rounds = [
            _Round([], [], []) for _ in range(1 + max((job.last_round for job in self._jobs), default=-1))
        ]
        travels = [0] * len(rounds)
        for band in get_orders(self._jobs, self._held, self._world, self._device):
            job = self._jobs[band.job]
            for number, strip in zip(job.strip_rounds, job.bands[band.number]):
                rounds[number].strips.append((band, strip))
                travels[number] += any(rank != band.worker for rank, _ in band.sources)
            if band.worker != job.owner:
                rounds[job.summary_rounds[band.number]].summaries.append(band)
                travels[job.summary_rounds[band.number]] += 1
        for number, job in enumerate(self._jobs):
            if job.owner == self._world.index:
                rounds[job.last_round].finished.append(number)
        # Rounds in which nothing moves, as all do under DDP, need not make the ranks wait for each other.
        (anywhere,) = sum_over([torch.tensor(travels, dtype=torch.float64, device=self._device)], self._world)
        results: Results = {}
        for current, does_travel in zip(rounds, anywhere.tolist()):
            self._take_in(current, self._exchange(current) if does_travel else {})
            results.update(zip(current.finished, finish([self._pop(job) for job in current.finished])))
        return results

    def _exchange(self, current: _Round) -> dict[int, list[Tensor]]:
        """Senders and receivers go through their orders in the same order, so the parts need no labels."""
        own = self._world.index
        outgoing, expected = defaultdict(list), defaultdict(list)
        for band, strip in current.strips:
            dtype = self._matrices[band.job].dtype
            for rank, tile, box in _parts(band, strip):
                if rank == own != band.worker:
                    outgoing[band.worker].append(self._read(band, tile, box).to(dtype))
                elif rank != own == band.worker:
                    expected[rank].append((box.size, dtype))
        for band in current.summaries:
            (form, dtype), owner = self._matrices[band.job], self._jobs[band.job].owner
            if own == band.worker:
                outgoing[owner].append(self._pop(band.job).data)
            elif own == owner:
                expected[band.worker].append(
                    ((Summary.size(form, self._request, dtype.is_complex),), torch.float64)
                )
        return exchange_tensors(outgoing, expected, self._world, self._device)

    def _take_in(self, current: _Round, received: dict[int, list[Tensor]]) -> None:
        own = self._world.index
        arrivals = {rank: iter(tensors) for rank, tensors in received.items()}
        for band, strip in current.strips:
            if band.worker == own:
                parts = [
                    (box, self._read(band, tile, box) if rank == own else next(arrivals[rank]))
                    for rank, tile, box in _parts(band, strip)
                ]
                form, dtype = self._matrices[band.job]
                self._summary(band.job).add(form.tall(_assemble(strip, parts, dtype, self._device)))
        for band in current.summaries:
            if self._jobs[band.job].owner == own:
                self._summary(band.job).merge(next(arrivals[band.worker]))

    def _read(self, band: Band, tile: Tile, box: Tile) -> Tensor:
        return self._held[band.job][tile](box.relative_to(tile)).to(self._device)

    def _summary(self, job: int) -> Summary:
        if job not in self._summaries:
            form, dtype = self._matrices[job]
            self._summaries[job] = Summary(form, self._request, self._device, dtype.is_complex)
        return self._summaries[job]

    def _pop(self, job: int) -> Summary:
        self._summary(job)
        return self._summaries.pop(job)


def _parts(band: Band, strip: Tile) -> list[tuple[int, Tile, Tile]]:
    """Who supplies which box of the strip, and from which of its tiles."""
    return [(rank, tile, box) for rank, tile in band.sources if (box := tile.overlap(strip)).numel]


def _assemble(
    strip: Tile, parts: list[tuple[Tile, Tensor]], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if len(parts) == 1 and parts[0][0] == strip:
        return parts[0][1]
    whole = torch.zeros(strip.size, dtype=dtype, device=device)
    for box, part in parts:
        whole[box.relative_to(strip).slices] = part
    return whole
