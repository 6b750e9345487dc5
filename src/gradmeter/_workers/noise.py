"""The mean squared norm of a step's pieces, and the signal and variance that follow from it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._collectives import sum_over
from .._kernels import TensorBatch, move
from .._layout.place import Place
from .._plan import Step
from .listener import Listener
from .roster import Roster

_SAMPLES = 32  # Entries of each parameter by which pieces are matched to the final gradient.
_FOLD_AFTER = 4096


class Calibrated(NamedTuple):
    """This rank's share of sums over all ranks. A piece as the step counts it is N times what is summed."""

    squares: Tensor
    """For each parameter, the squared norms of this worker's pieces."""
    counted: Tensor
    """Whether the parameter has pieces. This is merged already."""


def signal_and_variance(
    mean_square: Tensor, square_of_mean: Tensor, count: Tensor | int
) -> tuple[Tensor, Tensor]:
    """Unbiased estimates of the true gradient's squared norm, and of the total variance of one piece.

    From McCandlish et al., arXiv:1812.06162, appendix A.1.
    """
    variance = (mean_square - square_of_mean) * count / (count - 1)
    return square_of_mean - variance / count, variance


class SquaredNorms(Listener):
    """Adds up the pieces' squared norms, and a few of their entries.

    The final gradient is some factor times the sum of all pieces: averaging, a pipeline schedule and a loss
    scale all divide it after the hooks. Comparing those entries finds the factor, whatever made it.
    """

    def __init__(self, roster: Roster) -> None:
        plan = self._plan = roster.plan
        self._index = plan.upload(roster.rows, torch.int64)
        self._weights = plan.upload([tap.weight if tap else 0 for tap in roster.taps])
        self._in_piece, self._in_gradient = [], []
        for position, (row, tap) in enumerate(zip(roster.rows, roster.taps)):
            size = plan.parameters[row].numel
            chosen = np.random.default_rng(row).choice(size, min(size, _SAMPLES), replace=False)
            self._in_piece.append(tap and self._samples(tap.place, position, chosen))
            self._in_gradient.append(tap and self._samples(tap.entry.place, position, chosen))
        self._usual_factor = plan.upload(1 / roster.count)
        super().__init__(roster)

    def reset(self) -> None:
        super().reset()
        self._squares = torch.zeros(len(self.roster.rows), dtype=torch.float64, device=self._plan.device)
        self._sums = self._squares.new_zeros(len(self._squares) * _SAMPLES)
        self._fresh: list[tuple[int, Tensor, Tensor]] = []

    def take(self, position: int, piece: Tensor) -> None:
        norm = TensorBatch([piece], self._plan.device).norms()
        self._fresh.append((position, norm, self._read(piece, self._in_piece[position])))
        if len(self._fresh) >= _FOLD_AFTER:
            self._fold()

    def calibrate(self, step: Step) -> Calibrated:
        """Takes one all-reduce, while the step's gradients are still raw."""
        self._fold()
        plan, roster, final = self._plan, self.roster, torch.zeros_like(self._sums)
        pairs = zip((step.gradients.settled[row] for row in roster.rows), self._in_gradient)
        if held := [(gradient, samples) for gradient, samples in pairs if gradient is not None and samples]:
            values = torch.cat([self._read(gradient.to_dense(), samples) for gradient, samples in held])
            final[torch.cat([slots for _, (slots, _) in held])] = values.double()
        shares = step.unscaled((plan.pieces / plan.holders)[self._index], self._index)
        flags = [
            [step.trained(row) is not None for row in roster.rows],
            [i in self.pending for i in range(len(roster.rows))],
        ]
        own = [
            x.view(-1, _SAMPLES) * weight[:, None]
            for x, weight in ((self._sums, self._weights), (final, shares))
        ]
        sums, final, (trained, pending) = sum_over([*own, plan.upload(flags)], plan.team)
        counted = (trained > 0) & (pending == 0) & ~plan.upload(roster.left_out, torch.bool)
        factors = self._factors(sums, final, counted, 1.0 if step.scales is None else step.scales.amax())
        return Calibrated((self._squares * self._weights * factors.square()).where(counted, 0.0), counted)

    def _factors(self, sums: Tensor, final: Tensor, counted: Tensor, loss_scale: Tensor | float) -> Tensor:
        agreed, expected, found = (sums * final).sum(1), sums.square().sum(1), final.square().sum(1)
        own = agreed / expected
        # Entries that are zero, not finite, or cancel down to rounding errors say nothing about the factor.
        is_clear = counted & (own > 0) & (own < math.inf) & (agreed * own > 0.999 * found)
        # Most parameters share a factor, which is found most precisely from all of them together.
        ordered = own.where(is_clear, math.inf).sort().values  # `nanmedian` would wait for a GPU.
        median = ordered.gather(0, is_clear.sum()[None] // 2)
        is_usual = is_clear & ((own / median - 1).abs() < 0.02)
        usual = agreed.where(is_usual, 0.0).sum() / expected.where(is_usual, 0.0).sum()
        self._usual_factor = torch.where(is_usual.any(), usual * loss_scale, self._usual_factor)
        return own.where(is_clear & ~is_usual, self._usual_factor / loss_scale)

    def _samples(self, place: Place, position: int, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """The slots, in a table of all samples, of those that this place holds; and where it holds them."""
        held, local = place.find(chosen)
        return self._plan.upload(held + position * _SAMPLES, torch.int64), self._plan.upload(
            local, torch.int64
        )

    def _read(self, tensor: Tensor, samples: tuple[Tensor, Tensor] | None) -> Tensor:
        assert samples
        return move(tensor.take(move(samples[1], tensor.device)).real, self._plan.device)

    def _fold(self) -> None:
        if self._fresh:
            positions, norms, values = zip(*self._fresh)
            self._squares.index_add_(0, self._plan.upload(positions, torch.int64), torch.cat(norms).square())
            slots = torch.cat([samples[0] for position in positions if (samples := self._in_piece[position])])
            self._sums.index_add_(0, slots, torch.cat(values).double())
            self._fresh = []
