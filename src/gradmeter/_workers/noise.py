"""The mean squared norm of a step's micro-batch gradients, and the signal and variance that follow."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels import TensorBatch, move
from .._layout.region import ShardRegion
from .._reduce import Pending, Reducer
from .._table import Gradients, Step
from .groups import WorkerGroups
from .hooks import GradHooks

_SAMPLES = 32  # Entries of each parameter by which micro-batches are matched to the final gradient.
_FOLD_AFTER = 4096


def signal_and_variance(
    mean_square: Tensor, square_of_mean: Tensor, count: Tensor | int
) -> tuple[Tensor, Tensor]:
    """Unbiased estimates of the true gradient's squared norm, and of the total variance of one micro-batch.

    From McCandlish et al., arXiv:1812.06162, appendix A.1.
    """
    variance = (mean_square - square_of_mean) * count / (count - 1)
    return square_of_mean - variance / count, variance


class _Samples(NamedTuple):
    """Those of a parameter's sampled entries that one shard holds."""

    slots: Tensor
    """Where they belong in the flat table of all parameters' samples."""
    offsets: Tensor
    """Where they lie in the flattened shard."""


class Comparison(NamedTuple):
    """The sampled entries [parameter, sample] on their way, summed over all ranks."""

    of_micro_batches: Pending
    of_gradient: Pending
    flags: Pending
    loss_scale: Tensor | float


class SquaredNorms(GradHooks):
    """Adds up the squared norms of the micro-batches' gradients, and a few of their entries.

    The final gradient is some factor times the sum of all micro-batches': averaging, a pipeline schedule and
    a loss scale all divide it after the hooks. Comparing those entries finds the factor, whatever made it.
    """

    def __init__(self, workers: WorkerGroups) -> None:
        table, chosen = workers.table, workers.chosen
        self._table = table
        self._shares = table.upload([tap.share if tap else 0 for tap in workers.taps])
        self._is_left_out = table.upload(workers.left_out, torch.bool)
        # Under FSDP2 the hooks see a gathered gradient, and the step sees a shard of it.
        self._in_hook: dict[int, _Samples] = {}
        self._in_gradient: dict[int, _Samples] = {}
        for position, (row, parameter, tap) in enumerate(zip(chosen.rows, chosen.parameters, workers.taps)):
            if tap:
                size = parameter.numel
                entries = np.random.default_rng(row).choice(size, min(size, _SAMPLES), replace=False)
                self._in_hook[position] = self._locate(entries, tap.region, position)
                self._in_gradient[position] = self._locate(entries, tap.param.region, position)
        self._usual_factor = table.upload(1 / workers.count)
        self._squares = torch.zeros(len(chosen.rows), dtype=torch.float64, device=table.device)
        self._sums = self._squares.new_zeros(len(chosen.rows) * _SAMPLES)
        super().__init__(workers)

    def take(self, position: int, shard: Tensor) -> None:
        norm = TensorBatch([shard], self._table.device).norms()
        self._fresh.append((position, norm, self._read(shard, self._in_hook[position])))
        if len(self._fresh) >= _FOLD_AFTER:
            self._fold()

    def clear(self) -> None:
        self._squares.zero_()
        self._sums.zero_()
        self._fresh: list[tuple[int, Tensor, Tensor]] = []

    def save(self) -> tuple[Tensor, Tensor]:
        self._fold()
        return self._squares.clone(), self._sums.clone()

    def restore(self, saved: tuple[Tensor, Tensor]) -> None:
        (self._squares, self._sums), self._fresh = saved, []

    def compare_samples(self, step: Step, gradients: Gradients, reduce: Reducer) -> Comparison:
        """Asks for what `rescaled` needs. The gradients must still be raw."""
        self._fold()
        chosen, final = self.workers.chosen, torch.zeros_like(self._sums)
        slots, values = [], []
        for position, samples in self._in_gradient.items():
            if (gradient := gradients.shards.reduced[chosen.rows[position]]) is not None:
                slots.append(samples.slots)
                values.append(self._read(gradient.to_dense(), samples))
        if slots:
            final[torch.cat(slots)] = torch.cat(values).double()
        is_partial = [position in self.partial for position in range(len(chosen.rows))]
        return Comparison(
            reduce.sum(self._sums.view(-1, _SAMPLES) * self._shares[:, None], over="ranks"),
            reduce.sum(final.view(-1, _SAMPLES) * step.unscaled(reduce._shares(), chosen)[:, None], "ranks"),
            reduce.sum(self._table.flags([step.is_trained[chosen.host_index], is_partial]), over="ranks"),
            1.0 if step.scales is None else step.scales.amax(),
        )

    def rescaled(self, comparison: Comparison) -> tuple[Tensor, Tensor]:
        """This rank's share of each parameter's sum of squared norms, and which parameters count.

        The norms are those of the micro-batches' gradients as they went into the step's, which is their sum.
        """
        is_trained, is_partial = comparison.flags.value > 0
        counted = is_trained & ~is_partial & ~self._is_left_out
        factors = self._factors(comparison, counted)
        return (self._squares * self._shares * factors.square()).where(counted, 0.0), counted

    def _factors(self, comparison: Comparison, counted: Tensor) -> Tensor:
        """For each parameter, the least-squares factor from the sum of micro-batches to the gradient."""
        summed, final = comparison.of_micro_batches.value, comparison.of_gradient.value
        product, summed_square, final_square = (
            (summed * final).sum(1),
            summed.square().sum(1),
            final.square().sum(1),
        )
        own = product / summed_square
        # Entries that are zero, not finite, or cancel down to rounding errors say nothing about the factor.
        is_clear = counted & (own > 0) & (own < math.inf) & (product * own > 0.999 * final_square)
        # Most parameters share a factor, which is found most precisely from all of them together.
        ordered = own.where(is_clear, math.inf).sort().values  # `nanmedian` would wait for a GPU.
        median = ordered.gather(0, is_clear.sum()[None] // 2)
        is_usual = is_clear & ((own / median - 1).abs() < 0.02)
        usual = product.where(is_usual, 0.0).sum() / summed_square.where(is_usual, 0.0).sum()
        self._usual_factor = torch.where(is_usual.any(), usual * comparison.loss_scale, self._usual_factor)
        factors = own.where(is_clear & ~is_usual, self._usual_factor / comparison.loss_scale)
        were_zeroed = (final_square.sum() == 0) & (summed_square.sum() > 0)
        return factors.where(~were_zeroed, 0.0)

    def _locate(self, entries: np.ndarray, region: ShardRegion, position: int) -> _Samples:
        held, offsets = region.find(entries)
        slots = held + position * _SAMPLES
        return _Samples(self._table.upload(slots, torch.int64), self._table.upload(offsets, torch.int64))

    def _read(self, shard: Tensor, samples: _Samples) -> Tensor:
        return move(shard.take(move(samples.offsets, shard.device)).real, self._table.device)

    def _fold(self) -> None:
        """Adds up what the hooks have left, in a few operators for all of it."""
        if self._fresh:
            positions, norms, values = zip(*self._fresh)
            self._squares.index_add_(0, self._table.upload(positions, torch.int64), torch.cat(norms).square())
            slots = torch.cat([self._in_hook[position].slots for position in positions])
            self._sums.index_add_(0, slots, torch.cat(values).double())
            self._fresh = []
