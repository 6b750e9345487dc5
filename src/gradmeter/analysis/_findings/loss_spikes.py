"""`loss_spike`: the loss jumped and came back."""

import numpy as np

from .._catalog import LOSS, Catalog
from .._tables import Block, Table
from . import jumps
from .finding import Finding, finding
from .levels import OPENING_ROWS, hovers
from .lookback import Lookback
from .stretches import median

_WARNING_RISE = 0.08
_WARNING_DEVIATIONS = 12
_LASTING_ROWS = 4
_RL_SCALE = 0.25
"""A policy's loss has no size of its own. Advantages are about 1, and a mean of them is some part of that."""
_RL_SWING = 10
"""Only the advantages take such a loss below zero. They may lift it by this many times as much."""


class LossSpikes:
    """Finds jumps of the loss, and follows each to its end."""

    families = (LOSS,)

    def __init__(self, catalog: Catalog) -> None:
        self._lookback = Lookback(self._judge)
        self._catalog = catalog
        self._opening = np.empty(0)

    def add(self, block: Block) -> None:
        rows = block[LOSS].select(np.isfinite(block[LOSS].row))
        self._opening = np.append(self._opening, rows.row[: OPENING_ROWS - len(self._opening)])
        self._lookback.add(rows)

    def findings(self) -> list[Finding]:
        return self._lookback.findings()

    def _judge(self, window: Table, done: int, end: int) -> tuple[list[Finding], int]:
        found, losses = [], window.row
        for place, deviation in jumps.loss_jumps(
            losses, int(window.steps.searchsorted(done, side="right"))
        ).items():
            if place >= end or window.steps[place] <= done:
                continue
            usual = float(median(losses[max(0, place - jumps.LEVEL_ROWS) : place]))
            high = usual + max(3 * deviation, (losses[place] - usual) / 4)
            last, recovered = jumps.extent(losses[place : place + jumps.LONGEST_EVENT + 1] > high)
            done = int(window.steps[place + last])
            event = window.select(slice(place, place + last + 1))
            lowest = losses[max(0, place - jumps.PAST) : place + jumps.LONGEST_EVENT + 1].min()
            found.append(self._explain(event, usual, lowest, deviation, recovered))
        return found, max(done, int(window.steps[end - 1]))

    def _explain(
        self, event: Table, usual: float, lowest: float, deviation: float, recovered: bool
    ) -> Finding:
        peak, peak_step = event.row.max(), event.steps[event.row.argmax()]
        # A loss near zero leaps by large factors that mean nothing beside where it began.
        is_rl = hovers(self._catalog, self._opening)
        least_scale = _RL_SCALE if is_rl else abs(median(self._opening)) / 4
        is_large = peak - usual >= _WARNING_RISE * max(abs(usual), least_scale)
        stands_out = peak - usual >= _WARNING_DEVIATIONS * deviation or len(event.steps) >= _LASTING_ROWS
        is_swing = is_rl and peak < min(-_RL_SWING * lowest, 1)
        sentences = [
            f"the loss jumped from {usual:.3g} to {peak:.3g}"
            + (f" at step {peak_step:,}" if peak_step > event.steps[0] else "")
            + (", and came back." if recovered else ", and had not come back by then."),
            "Check the batches there, then the learning rate."
            if len(event.steps) > 1
            else "Check that step's batch.",
        ]
        return finding(
            "loss_spike",
            "warning" if is_large and stands_out and not is_swing else "note",
            (event.steps[0], event.steps[-1]),
            sentences,
            usual_loss=usual,
            peak_loss=peak,
            peak_step=peak_step,
            recovered=int(recovered),
        )
