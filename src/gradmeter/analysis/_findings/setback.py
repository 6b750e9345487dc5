"""A stretch in which the loss is above the best that it has held, and what that amounts to."""

from typing import NamedTuple

import numpy as np

from .._tables import Table, empty, join
from .finding import Finding, Severity, finding, times
from .stretches import median

NORM_GROWTH = 3

_WARNING_RISE = 0.07
_FAILURE_RISE = 0.15
_FAILURE_STEP = 0.25
"""A clean step up needs more, since a change of data or objective looks the same."""
_OVERSHOOT = 0.2
_NORM_BLOW_UP = 100
_SETTLED_ROWS = 12
_PLAIN_RISE = 0.4
"""A rise that is beyond doubt before the setback has settled."""
_MOST_SAMPLES = 512


class Baseline(NamedTuple):
    """The best level so far. Rises above it are relative, except near zero, where ratios mean little."""

    unit: float
    """Under about this loss, the scale turns from logarithmic to linear."""
    floor: float
    """On that scale, with a margin for luck."""
    step: int
    loss: float
    norm: float
    noise: float
    first_loss: float
    hovers: bool

    def rise(self, losses: np.ndarray | float) -> np.ndarray:
        return np.arcsinh(np.divide(losses, self.unit)) - self.floor


class Setback:
    """Keeps evenly spaced samples of its rows, which hold the loss and the norm."""

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self.rows = self.onset = self._last_step = self._peak_step = 0
        self._peak, self._peak_norm = -np.inf, 0.0
        self._opening = self._samples = empty(2)
        self._stride = 1

    def add(self, rows: Table) -> None:
        if not self.rows:
            self.onset = int(rows.steps[0])
        if self.rows < 5:
            self._opening = join([self._opening, rows.select(slice(5 - self.rows))])
        self._samples = join(
            [self._samples, rows.select(slice(-self.rows % self._stride, None, self._stride))]
        )
        while len(self._samples.steps) > _MOST_SAMPLES:
            self._samples, self._stride = self._samples.select(slice(None, None, 2)), 2 * self._stride
        if rows.row.max() > self._peak:
            self._peak, self._peak_step = float(rows.row.max()), int(rows.steps[rows.row.argmax()])
        self._peak_norm = np.fmax.reduce(rows.values[1][np.isfinite(rows.values[1])], initial=self._peak_norm)
        self.rows, self._last_step = self.rows + len(rows.steps), int(rows.steps[-1])

    def finding(self, recent: Table) -> Finding | None:
        """What it is if the run ends here. `recent` are the run's last rows."""
        base = self.baseline
        loss, norm = self._now(recent)
        rise = float(base.rise(loss))
        has_grown = norm >= NORM_GROWTH * base.norm
        if rise < (0.01 if has_grown else _WARNING_RISE) or (
            self.rows < _SETTLED_ROWS and rise < _PLAIN_RISE
        ):
            return None
        if change := self.as_change_of_task(recent):
            return change
        if self._is_coming_back(rise):
            return self._loss_spike("warning", f"It is coming back down, and is now {loss:.3g}.")
        overshot = base.rise(self._peak) - rise >= max(_OVERSHOOT, 6 * base.noise)
        bar = _FAILURE_STEP if self._is_clean_step() and not overshot else _FAILURE_RISE
        has_failed = rise >= bar or has_grown or overshot or self._peak_norm >= _NORM_BLOW_UP * base.norm
        sentences = [
            f"the loss rose from {base.loss:.3g} to {loss:.3g}, and has not come back.",
            f"It peaked at {self._peak:.3g} at step {self._peak_step:,}." if overshot else "",
            f"The gradient norm grew {times(norm / base.norm)} times." if has_grown and base.norm > 0 else "",
            "Go back to a checkpoint from before that, and lower the learning rate. "
            "Check what changed there too."
            if has_failed
            else "Check whether the data or the schedule changed there. If not, lower the learning rate.",
        ]
        return finding(
            "diverged",
            "failure" if has_failed else "warning",
            (self.onset, self._last_step),
            sentences,
            usual_loss=base.loss,
            loss=loss,
            peak_loss=self._peak,
            peak_step=self._peak_step,
        )

    def as_change_of_task(self, recent: Table) -> Finding | None:
        """A clean step up, from which the model goes on learning, is new data or a new term in the loss."""
        if self.rows < _SETTLED_ROWS or not self._is_clean_step():
            return None
        first, second, _, last = self._quarters()
        still_falls = second - last >= max(0.05 * second, self._doubt())
        if not (still_falls and last <= 0.85 * first):
            return None
        return self._loss_spike(
            "warning",
            f"It has fallen steadily since, to {self._now(recent)[0]:.3g}.",
            "If the data, the objective or the learning rate changed there, that is to be expected.",
        )

    def as_hump(self) -> Finding | None:
        """What it was, now that the loss is back. Brief ones are left to the detector of jumps."""
        if self.rows < 2 * _SETTLED_ROWS:
            return None
        height = max(self._quarters().max(), self.baseline.rise(median(self._opening.row)))
        if height < max(_FAILURE_RISE, 3 * self.baseline.noise):
            return None
        return self._loss_spike("warning", "It came back. Check the learning rate and the data there.")

    def _now(self, recent: Table) -> np.ndarray:
        return median(recent.values[:, -min(max(self.rows // 4, 3), 64) :])

    def _quarters(self) -> np.ndarray:
        """The typical rise in each quarter of the setback."""
        return np.array([median(part) for part in np.array_split(self.baseline.rise(self._samples.row), 4)])

    def _doubt(self) -> float:
        """Two standard errors of the difference between two quarters."""
        return 7 * self.baseline.noise / len(self._samples.steps) ** 0.5

    def _is_coming_back(self, rise: float) -> bool:
        """Whether at its present pace it will be back in half the time that it has lasted."""
        *_, third, last = self._quarters()
        return bool(third - last >= max(rise / 2, self._doubt()))

    def _is_clean_step(self) -> bool:
        """At full height at once, with no blow-up of the norm, and most of what was learnt intact."""
        base = self.baseline
        at_once = base.rise(self._opening.row.max()) >= 0.7 * self._quarters().max()
        keeps_most = base.rise(self._peak) < base.rise(base.first_loss) / 2 + 3 * base.noise
        return bool(at_once and keeps_most and not self._peak_norm >= 5 * base.norm)

    def _loss_spike(self, severity: Severity, *sentences: str) -> Finding:
        rose = f"the loss rose from {self.baseline.loss:.3g} to {self._peak:.3g}."
        evidence = {"usual_loss": self.baseline.loss, "peak_loss": self._peak, "peak_step": self._peak_step}
        return finding(
            "loss_spike", severity, (self.onset, self._last_step), [rose, *sentences], None, None, **evidence
        )
