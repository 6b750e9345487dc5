"""How alike the workers' gradients are, and how alike one step's is to the last, from sketches."""

import itertools
import math
import warnings

import torch
from torch import Tensor

from .._collectives import sum_over
from .._format.keys import Globs, is_due
from .._kernels import Column, TensorBatch
from .._plan import Step
from .._workers.correlation import mean_over_pairs
from .._workers.listener import Listener
from .._workers.roster import Roster
from .._workers.sketch import SIZE, Sketch, as_real
from ._tracker import Probe, Run, Setup, Tables, Tracker, ratio


class Correlation(Tracker):
    """The workers' mean correlation and cosine, each one's agreement, and `grad/cosine_previous`."""

    def __init__(self, every: int = 100, *, match: Globs | None = None, exclude: Globs | None = None) -> None:
        super().__init__(every, match, exclude)

    def _probe(self, setup: Setup) -> Probe:
        return _Correlation(setup, self._select(setup.plan.names), self._every)

    def _is_due(self, number: int) -> bool:
        return is_due(number, self._every) or is_due(number + 1, self._every)  # To have the step before.


class _WorkerSketch(Listener):
    """This rank's part of the sum of its worker's pieces.

    The ranks of a worker sketch into different places, so that their inner products simply add up.
    """

    def __init__(self, roster: Roster) -> None:
        self._sizes = [
            tap.place.numel * (1 + tap.entry.parameter.is_complex()) if tap else 0 for tap in roster.taps
        ]
        first = roster.slot * (SIZE // roster.slots + (SIZE << 32))
        self._starts = list(itertools.accumulate(self._sizes, initial=first))
        super().__init__(roster)

    def reset(self) -> None:
        super().reset()
        self._sketch = Sketch(self.roster.plan.device)
        self._total = self.roster.plan.upload(0.0)

    def take(self, position: int, piece: Tensor) -> None:
        piece, weight = as_real(piece), self._weight(position)
        self._sketch.add(piece, self._starts[position], math.sqrt(weight))
        self._total = self._total + weight * TensorBatch([piece], self._total.device).stats()[0, Column.SUM]

    def finish(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """The sketches of the gradient and of all ones; and the sum and the number of the entries."""
        ones, size, one = Sketch(self._total.device), 0.0, self._total.new_ones((), dtype=torch.float32)
        for position, row in enumerate(self.roster.rows):
            if self._sizes[position] and step.trained(row) and position not in self.pending:
                weight = self._weight(position)
                shape = self._shape(position)
                ones.add(one.expand(shape), self._starts[position], math.sqrt(weight))
                size += weight * self._sizes[position]
        return self._sketch.vector(), ones.vector(), torch.stack([self._total, self.roster.plan.upload(size)])

    def _weight(self, position: int) -> float:
        return tap.weight if (tap := self.roster.taps[position]) else 0.0

    def _shape(self, position: int) -> tuple[int, ...]:
        tap = self.roster.taps[position]
        assert tap
        return tap.place.box + (2,) * tap.entry.parameter.is_complex()


class _Correlation(Probe):
    def __init__(self, setup: Setup, rows: list[int], every: int) -> None:
        super().__init__(setup.plan, rows)
        self._every = every
        self._roster = Roster(self.plan, rows, setup.model, "Correlation")
        if self._roster.count == 1:
            warnings.warn(
                "Correlation has only one worker to compare, so its workers/ keys are NaN.", stacklevel=2
            )
        self._pieces = _WorkerSketch(self._roster)
        self._previous: tuple[int, Tensor] | None = None
        self._keys = ("workers/correlation", "workers/cosine", *self._roster.keys("workers/agreement"))

    def expect(self, number: int) -> None:
        if self._pieces.is_listening:
            self._pieces.reset()
        self._pieces.is_listening = is_due(number, self._every) and self._roster.count > 1

    def close(self) -> None:
        self._pieces.close()

    def run(self, step: Step) -> Run:
        previous, current = self._previous, self._sketch_of_final(step)
        self._previous = step.number, current
        own = self._pieces.finish(step) if is_due(step.number, self._every) else None
        yield None
        if own is None:
            yield Tables()
            return
        units, counts = self._units(*own)
        totals = sum_over([units], self.plan.team)[0]
        tables = [self._roster.own_row(units[1] @ totals[1])]
        if previous and previous[0] == step.number - 1:
            tables.append(torch.stack([current @ previous[1], current @ current, previous[1] @ previous[1]]))
        (dots, *products), _, _ = yield Tables(tables)
        squares = totals.square().sum(1)
        # A unit vector against the sum of the others, which is the sum of all less itself.
        others = (squares[1] - 2 * dots + 1).clamp(min=0).sqrt()
        agreement = torch.where((others < 1e-6) | (dots == 0), 0.0, (dots - 1) / others).clamp(-1, 1)
        step.readings.add(
            self._keys,
            torch.cat([mean_over_pairs(squares, counts), agreement.where(counts[1] > 1, math.nan)]),
        )
        for both, now, before in products:
            step.readings.add(("grad/cosine_previous",), ratio(both, now.sqrt() * before.sqrt()))

    def _units(self, sketch: Tensor, ones: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's part of its worker's centred and plain unit vectors, and how many workers have each."""
        own = torch.cat([sums, torch.stack([sketch @ sketch, sketch @ ones, ones @ ones])])
        total, size, plain, mixed, flat = sum_over([self._roster.own_row(own)], self.plan.team)[0].T
        mean = total / size
        squares = torch.stack([plain - 2 * mean * mixed + mean.square() * flat, plain])
        has_direction = ~(squares <= 1e-12 * plain) | ~plain.isfinite()
        scales = torch.where(has_direction, squares.rsqrt(), 0.0)[:, self._roster.index, None]
        return torch.stack([sketch - mean[self._roster.index] * ones, sketch]) * scales, has_direction.sum(1)

    def _sketch_of_final(self, step: Step) -> Tensor:
        plan, sketch, start = self.plan, Sketch(self.plan.device), 0
        weights = step.unscaled((plan.pieces / plan.holders).sqrt())
        for row in self.rows:
            if (gradient := step.gradients.settled[row]) is not None:
                sketch.add(as_real(gradient), start, weights[row])
            if entry := plan.entries[row]:
                start += entry.place.numel * (1 + entry.parameter.is_complex())
        return sketch.vector()
