"""Whether ranks that should hold the same bits still do."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .._collectives import exchange_objects
from .._format.keys import Globs, rank_subject
from .._kernels import blocks_of, move
from .._plan import Step
from ._tracker import Probe, Run, Setup, Tables, Tracker

_SOURCES = ("param", "grad")
_WORDS = 1 << 20
_ODD = 0x2545F4914F6CDD1D


class Drift(Tracker):
    """Compares checksums of the weights and raw gradients among copies. It waits for the device."""

    def __init__(
        self,
        of: str | Iterable[str] = _SOURCES,
        every: int = 1000,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(every, match, exclude)
        self._of = tuple(dict.fromkeys([of] if isinstance(of, str) else of))
        if not self._of or not set(self._of) <= set(_SOURCES):
            raise ValueError(f"Unknown source in of={of!r}. Drift's sources are {' and '.join(_SOURCES)}.")

    def _probe(self, setup: Setup) -> Probe:
        return _Drift(setup, self._select(setup.plan.names), self._of)


class _Drift(Probe):
    def __init__(self, setup: Setup, rows: list[int], sources: tuple[str, ...]) -> None:
        super().__init__(setup.plan, rows)
        self._sources = sources

    def run(self, step: Step) -> Run:
        plan, team = self.plan, self.plan.team
        copied = [row for row in self.rows if plan.holder_counts[row] > plan.piece_counts[row]]
        entries = {row: entry for row in copied if (entry := step.trained(row))}
        sums: dict[tuple[str, int], Tensor] = {}
        if "grad" in self._sources:
            sums |= {("grad", row): checksum(step.gradients.settled[row], plan.device) for row in entries}
        yield None
        if "param" in self._sources:
            sums |= {("param", row): checksum(entry.weights(), plan.device) for row, entry in entries.items()}
        # Each tensor has one judge, so that no rank gets checksums from all ranks for all tensors.
        reports = defaultdict(list)
        for (source, row), value in zip(sums, torch.stack(list(sums.values())).tolist() if sums else ()):
            reports[row % team.size].append(((source, row, tuple(entries[row].place.tiles)), value))
        votes: dict[tuple, dict[int, int]] = defaultdict(dict)
        for rank, report in exchange_objects(reports, team, plan.device).items():
            for piece, value in report:
                votes[piece][rank] = value
        differing, outvoted = np.zeros((len(self._sources), len(plan.names))), np.zeros(team.size)
        for (source, row, _), values in votes.items():
            usual, agreeing = Counter(values.values()).most_common(1)[0]
            differing[self._sources.index(source), row] += agreeing < len(values)
            if 2 * agreeing > len(values):
                outvoted[[rank for rank, value in values.items() if value != usual]] = 1
        merged = yield Tables([plan.upload(differing), plan.upload(outvoted)])
        tensors, ranks = (table.nonzero().tolist() for table in merged.sums)
        keys = [f"drift/{self._sources[source]}/{plan.names[row]}" for source, row in tensors]
        keys += [f"drift/outvoted/{rank_subject(team.ranks[index])}" for (index,) in ranks]
        step.readings.add_scalars({"drift/count": len(tensors), **dict.fromkeys(keys, 1)})


def checksum(tensor: Tensor | None, device: torch.device) -> Tensor:
    """The words of the tensor's bits times odd random numbers, added up modulo 2**64.

    A change to any one word changes it for certain, and any other change almost surely. None is as zeros.
    """
    if tensor is None:
        return torch.zeros((), dtype=torch.int64, device=device)
    word = {1: torch.int8, 2: torch.int16}.get(tensor.dtype.itemsize, torch.int32)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for block in blocks_of(tensor.to_dense(), _WORDS * word.itemsize // tensor.dtype.itemsize):
        words = block.resolve_conj().contiguous().view(-1).view(word)
        total = total * _ODD + (words * _multipliers(tensor.device)[: len(words)]).sum()
    return move(total, device)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = np.random.default_rng(0).integers(-(2**63), 2**63, _WORDS, dtype=np.int64)
    return torch.from_numpy(drawn | 1).to(device)
