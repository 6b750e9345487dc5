"""The gradient noise scale, and each worker's norm."""

import math
import warnings

import torch

from .. import _checks, _state
from .._format.keys import Globs
from .._plan import Step
from .._workers.noise import SquaredNorms, signal_and_variance
from .._workers.roster import Roster
from ._tracker import Probe, Run, Setup, Tables, Tracker, ratio


class Noise(Tracker):
    """Compares the pieces of a step, one for each worker and micro-batch, with their mean.

    Args:
        batch_size: The examples in one piece, which are the unit of `noise/scale`.
        smoothing: The decay of the moving averages behind `noise/scale`.
    """

    def __init__(
        self,
        batch_size: float,
        smoothing: float = 0.99,
        every: int = 1,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(every, match, exclude)
        self._batch_size = _checks.positive(batch_size, "batch_size")
        self._smoothing = _checks.decay(smoothing, "smoothing")

    def _probe(self, setup: Setup) -> Probe:
        return _Noise(setup, self._select(setup.plan.names), self)


class _Noise(Probe):
    def __init__(self, setup: Setup, rows: list[int], options: Noise) -> None:
        super().__init__(setup.plan, rows)
        self._options, self._has_warned = options, False
        self._roster = Roster(self.plan, rows, setup.model, "Noise")
        self._pieces = SquaredNorms(self._roster)
        # Both averages start from 0 and decay alike, so their ratio needs no debiasing.
        self.state = _state.zeros(
            self.plan.device, each_noise=(len(rows),), each_signal=(len(rows),), count=()
        )
        self._scale_keys = ("noise/scale", *self.plan.keys("noise/scale", rows))
        self._worker_keys = self._roster.keys("workers/norm")

    def expect(self, number: int) -> None:
        self._pieces.reset()
        self._pieces.is_listening = self._options._is_due(number)

    def close(self) -> None:
        self._pieces.close()

    def run(self, step: Step) -> Run:
        roster, own_count = self._roster, self._pieces.piece_count()
        if roster.count == 1 and own_count <= 1 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Noise needs at least two pieces in a step, so its keys are NaN. Use several workers, or "
                "accumulate gradients over several backward passes.",
                stacklevel=2,
            )
        squares, counted = self._pieces.calibrate(step)
        yield None
        tables = [roster.own_row(squares.sum()), roster.own_row(self.plan.upload(own_count))]
        (squares, by_worker), (counts,), _ = yield Tables([squares, tables[0]], [tables[1]])
        count = counts.sum()
        step.readings.add(self._worker_keys, count * ratio(by_worker, counts).sqrt())

        finals = step.norms[self.index].square().where(counted, 0.0)
        signal, variance = (
            x.where(count > 1, math.nan) for x in signal_and_variance(count * squares, finals, count)
        )
        variance, keep, old = variance * self._options._batch_size, self._options._smoothing, self.state
        step.readings.add(("noise/variance", "noise/signal"), torch.stack([variance.sum(), signal.sum()]))
        new = {
            "each_noise": keep * old["each_noise"] + (1 - keep) * variance,
            "each_signal": keep * old["each_signal"] + (1 - keep) * signal,
            "count": old["count"] + 1,
        }
        self.state = _state.choose(step.applied & (variance + signal).isfinite().all(), new, old)
        noise, signal = (
            torch.cat([x.sum()[None], x]) for x in (self.state["each_noise"], self.state["each_signal"])
        )
        scales = ratio(noise, signal).where((count > 1) & (self.state["count"] > 0), math.nan)
        step.readings.add(self._scale_keys, scales, torch.cat([counted.new_ones(1), counted]))
