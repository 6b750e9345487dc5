"""What one step shows to policies and trackers, and where they put their numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._collectives import sum_over
from .._kernels import Column, TensorBatch
from .._layout.entries import Entry
from .._layout.gradients import Gradients
from .._layout.spread import PLAIN
from .plan import Plan


class Block(NamedTuple):
    keys: tuple[str, ...]
    values: Tensor
    keep: Tensor | None
    """Which of the keys exist on this step. It is applied after the copy to the host."""


@dataclass
class Readings:
    """A step's numbers, most of them still on the device."""

    blocks: list[Block] = field(default_factory=list)
    spectra: dict[str, Tensor] = field(default_factory=dict)

    def add(self, keys: tuple[str, ...], values: Tensor, keep: Tensor | None = None) -> None:
        self.blocks.append(Block(keys, values.reshape(-1), None if keep is None else keep.reshape(-1)))

    def add_scalars(self, scalars: Mapping[str, Tensor | float]) -> None:
        tensors = {key: value for key, value in scalars.items() if isinstance(value, Tensor)}
        for key, value in tensors.items():
            self.add((key,), value)
        if numbers := {key: value for key, value in scalars.items() if key not in tensors}:
            self.add(tuple(numbers), torch.tensor(list(numbers.values()), dtype=torch.float64, device="cpu"))


class Owner(NamedTuple):
    """The optimizer that updates a parameter, and its group there."""

    optimizer: Any
    group: dict[str, Any]


class Step:
    """Everything is in the plan's rows. The merged values are there once the step's all-reduce has run."""

    norms: Tensor
    """Each parameter's raw 2-norm."""
    present: Tensor
    """How many ranks had a gradient for it."""
    covered: Tensor
    """Whether an optimizer holds it."""
    norm: Tensor
    applied: Tensor
    """False if the step is skipped, by a rule or by a loss scaler."""

    def __init__(
        self, number: int, plan: Plan, owners: Sequence[Owner | None], scales: Tensor | None
    ) -> None:
        self.number, self.plan, self.owners = number, plan, owners
        self.scales = scales
        """The loss scale that each stored gradient still carries, if any does."""
        self.readings = Readings()
        entries = [entry if owner else None for entry, owner in zip(plan.entries, owners)]
        self.gradients = _settle(entries, [entry.gradient() if entry else None for entry in entries])
        self.raw = TensorBatch(self.gradients.settled, plan.device)
        self.old_weights: dict[int, Tensor] = {}
        """The one copy of the local weights, by row, that all trackers of `update` share."""
        self._read: list[tuple[Sequence[int], Tensor]] = []

    def local_stats(self, rows: Sequence[int]) -> Tensor:
        """The statistics of this rank's gradients in these rows, which then need no read for their norms."""
        table = self.settled(rows).stats()
        self._read.append((rows, table[:, Column.NORM]))
        return table

    def local_norms(self) -> Tensor:
        if not self._read:
            return self.raw.norms()
        read = {row for rows, _ in self._read for row in rows}
        norms = TensorBatch(
            [None if row in read else x for row, x in enumerate(self.raw.tensors)], self.plan.device
        ).norms()
        for rows, found in self._read:
            norms[self.plan.upload(rows, torch.int64)] = found
        return norms

    def trained(self, row: int) -> Entry | None:
        """This rank's entry in that row, unless it is frozen or no optimizer holds it."""
        entry = self.plan.entries[row]
        if entry is None or self.owners[row] is None:
            return None
        return entry if entry.parameter.requires_grad or self.gradients.stored[row] is not None else None

    def optimizer_state(self, key: str, rows: Sequence[int | None]) -> list[Tensor | None]:
        """This rank's pieces of it. State that was copied from a gradient may be a pending sum too."""
        held = [(None, None) if row is None else (self.plan.entries[row], self.owners[row]) for row in rows]
        states = [entry.state(owner.optimizer, key) if entry and owner else None for entry, owner in held]
        return _settle([entry for entry, _ in held], states, remember=False).settled

    def unscaled(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return values if self.scales is None else values / self.scales[rows]

    def settled(self, rows: Sequence[int]) -> TensorBatch:
        """The raw gradients in these rows, for reading."""
        return self._subset(self.gradients.settled, rows)

    def stored(self, rows: Sequence[int]) -> TensorBatch:
        """The gradients' own memory, for scaling."""
        return self._subset(self.gradients.stored, rows)

    def release_gradients(self) -> None:
        """Lets go of their memory, which a loop with several optimizers may free before the step closes."""
        del self.gradients, self.raw

    def _subset(self, pieces: list[Tensor | None], rows: Sequence[int]) -> TensorBatch:
        if pieces is self.raw.tensors and len(rows) == len(pieces):
            return self.raw
        return TensorBatch([pieces[row] for row in rows], self.plan.device)


def _settle(
    entries: Sequence[Entry | None], tensors: Sequence[Tensor | None], remember: bool = True
) -> Gradients:
    parameters = [entry.parameter if entry else None for entry in entries]
    spreads = [entry.spread if entry else PLAIN for entry in entries]
    return Gradients(tensors, parameters, spreads, sum_over, remember)
