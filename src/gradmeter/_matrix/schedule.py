"""Who measures which matrix, and in which round. Every rank works out the same from the shapes alone."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._layout.region import Tile
from .form import Form
from .metrics import Request
from .summary import Summary

ROUND_BYTES = 32 << 20
"""What a rank may receive in one round, unless a single strip or summary is larger."""

_LEAST_ASPECT = 4  # A band is at least this many times as long as it is wide, or its Gram is no saving.


class Matrix(NamedTuple):
    """A matrix to be measured."""

    form: Form
    dtype: torch.dtype
    """In which its entries travel."""


class Job(NamedTuple):
    """A tall matrix is cut into bands for several ranks, who send their summaries to its owner.

    Any other matrix is one band, the owner's. A band is read one strip at a time.
    """

    owner: int
    bands: list[list[Tile]]
    strip_rounds: list[int]
    summary_rounds: list[int]
    """For each band, when its summary goes to the owner. Empty if there is only one."""

    @property
    def last_round(self) -> int:
        return (self.strip_rounds + self.summary_rounds)[-1]


def schedule(matrices: Sequence[Matrix], request: Request, ranks: int) -> list[Job]:
    bands = [_bands(matrix, ranks) for matrix in matrices]
    costs = [_cost(matrix.form, len(own)) for matrix, own in zip(matrices, bands)]
    rounds, jobs = _Rounds(), {}
    # In this order like matrices share a round, and finish together.
    for number, owner in _deal(costs, ranks).items():
        (form, dtype), own = matrices[number], bands[number]
        summary = 8 * Summary.size(form, request, dtype.is_complex)
        is_shared = len(own) > 1
        sizes = [strip.numel * dtype.itemsize for strip in own[0]]
        sizes[0] += summary
        strip_rounds = [rounds.take(size, None if is_shared else owner) for size in sizes]
        if is_shared:
            rounds.close()
        summary_rounds = [rounds.take(summary, owner) for _ in own] if is_shared else []
        jobs[number] = Job(owner, own, strip_rounds, summary_rounds)
    return [jobs[number] for number in range(len(matrices))]


def whole_owners(matrices: Sequence[Matrix], ranks: int) -> dict[int, int]:
    """Each matrix's rank, if none is cut into bands."""
    return _deal([_cost(matrix.form, 1) for matrix in matrices], ranks)


def _deal(costs: Sequence[int], ranks: int) -> dict[int, int]:
    """Each job's rank: the largest job first, and each to the rank with least to do."""
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        load, owners[number] = loads[0]
        heapq.heapreplace(loads, (load + costs[number], owners[number]))
    return owners


class _Rounds:
    """Fills rounds, one after another, with what each rank will receive."""

    def __init__(self) -> None:
        self._number = 0
        self._loads: Counter[int | None] = Counter()
        self._heaviest = 0

    def take(self, size: int, rank: int | None) -> int:
        """The round in which `rank`, or any rank if None, has room for that many more bytes."""
        held = self._loads[None] + (self._heaviest if rank is None else self._loads[rank])
        if held and held + size > ROUND_BYTES:
            self.close()
        self._loads[rank] += size
        if rank is not None:
            self._heaviest = max(self._heaviest, self._loads[rank])
        return self._number

    def close(self) -> None:
        self._number, self._loads, self._heaviest = self._number + 1, Counter(), 0


def _cost(form: Form, bands: int) -> int:
    """Roughly, the owner's multiplications: its part of the Gram matrix, then the decomposition."""
    return form.long * form.short**2 * (bands == 1) + 4 * form.short**3 + form.long + 10**6


def _bands(matrix: Matrix, ranks: int) -> list[list[Tile]]:
    form = matrix.form
    whole = Tile((0,) * len(form.shape), form.shape)
    if form.is_diagonal or not whole.numel:
        return [[whole]]
    axis = form.long_axes[0]
    bands = _chunks(whole, axis, min(ranks, max(1, form.long // (_LEAST_ASPECT * form.short))))
    count = -(-bands[0].numel * matrix.dtype.itemsize // (ROUND_BYTES // 2))
    return [_chunks(band, axis, count, bands[0].size[axis]) for band in bands]


def _chunks(tile: Tile, axis: int, count: int, full: int | None = None) -> list[Tile]:
    """The tile cut along `axis` into chunks the size of those that `count` would make of `full`."""
    length, start = tile.size[axis], tile.offset[axis]
    step = -(-(full or length) // count)
    return [tile.along(axis, start + at, min(step, length - at)) for at in range(0, length, step)]
