"""This rank's plain pieces of gradients, some of which may still be waiting to be summed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from . import dtensor
from .axis import Axis
from .spread import Spread, notes_of, summed

SumOver = Callable[[list[Tensor], Axis], list[Tensor]]


class _Unsettled(NamedTuple):
    """A gradient that is not placed as its parameter is."""

    row: int
    parameter: Tensor
    spread: Spread
    placements: tuple[Placement, ...]


class Gradients:
    """`stored[i]` is the memory to scale. `settled[i]` is the same, or a copy with pending sums added up.

    The gradients themselves keep their placements, so that measuring changes nothing.
    """

    def __init__(
        self,
        gradients: Sequence[Tensor | None],
        parameters: Sequence[Tensor | None],
        spreads: Sequence[Spread],
        sum_over: SumOver,
        remember: bool = True,
    ) -> None:
        """Without `remember` it also serves for optimizer state, which may be placed as gradients are."""
        self.stored = list(gradients)
        self._unsettled: list[_Unsettled] = []
        for row, (gradient, parameter, spread) in enumerate(zip(gradients, parameters, spreads)):
            if isinstance(gradient, DTensor):
                if spread.mesh is None or parameter is None:
                    raise TypeError("A gradient is a DTensor but its parameter is not; distribute both")
                self.stored[row], spec = dtensor.piece_and_spec(gradient)
                if spec is (notes := notes_of(parameter)).settled_spec:
                    continue
                if (placements := spec.placements) == spread.placements:
                    notes.settled_spec = spec
                    continue
            elif spread.mesh is None or not isinstance(parameter, DTensor):
                continue
            elif gradient is not None:
                placements = (Replicate(),) * len(spread.placements)
            elif not remember:
                continue
            else:
                # Other ranks may have a pending sum here. This one joins it, as it did last time, with zeros.
                placements = notes_of(parameter).gradient_placements or parameter.placements
            if placements != spread.placements and spread.is_member and parameter is not None:
                if remember:
                    notes_of(parameter).gradient_placements = placements
                self._unsettled.append(_Unsettled(row, parameter, spread, placements))
        self.settled = self._settle(sum_over) if self._unsettled else self.stored

    def write_back(self, rows: Sequence[int], changed: Tensor) -> None:
        """Carries a change that was not a plain scaling from the settled copies to the gradients."""
        for row, parameter, spread, placements in self._unsettled:
            stored, settled = self.stored[row], self.settled[row]
            if row in rows and stored is not None and settled is not None:
                # An average of copies is the value itself, and so is a sum in which one rank holds it all.
                idle = any(way == Partial() and axis.index for way, axis in zip(placements, spread.mesh_axes))
                new = _replace(settled, parameter, spread, spread.placements, summed(placements))
                stored.copy_(torch.where(changed[rows.index(row)], new * (not idle), stored))

    def _settle(self, sum_over: SumOver) -> list[Tensor | None]:
        settled = list(self.stored)
        pending: dict[Axis, list[int]] = {}
        copies: dict[int, Tensor] = {}
        for row, parameter, spread, placements in self._unsettled:
            wide = torch.complex128 if parameter.is_complex() else torch.float64
            if (stored := self.stored[row]) is not None:
                copies[row] = stored.to_dense().to(wide, copy=True)
            else:
                box = Spread(spread.mesh, summed(placements)).place(parameter.shape).box
                copies[row] = torch.zeros(box, dtype=wide, device=parameter.device)
            for way, axis in zip(placements, spread.mesh_axes):
                if way.is_partial():
                    copies[row] /= _divisor(way, axis)
                    pending.setdefault(axis, []).append(row)
        for axis, rows in pending.items():
            copies.update(zip(rows, sum_over([copies[row] for row in rows], axis)))
        for row, parameter, spread, placements in self._unsettled:
            settled[row] = _replace(copies[row], parameter, spread, summed(placements), spread.placements)
        return settled


def _divisor(way: Placement, axis: Axis) -> int:
    if type(way) is not Partial or way.reduce_op not in ("sum", "avg"):
        raise ValueError(f"gradmeter can finish a pending sum or average, but not {way!r}: redistribute it")
    return axis.size if way.reduce_op == "avg" else 1


def _replace(
    piece: Tensor, like: Tensor, spread: Spread, old: Sequence[Placement], new: Sequence[Placement]
) -> Tensor:
    """This rank's piece under other placements."""
    if old == new:
        return piece
    whole = DTensor.from_local(piece, spread.mesh, old, shape=like.shape, stride=like.stride())
    return dtensor.local(whole.redistribute(placements=new)).clone()
