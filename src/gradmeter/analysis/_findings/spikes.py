"""`spike`: a sudden rise of the norm, with the layer and the worker that it came from."""

import numpy as np

from .._recording import LAYER_NORMS, NORM, WORKER_NORMS, Recording, rank_of
from .._tables import Block, Table, join
from . import jumps
from .finding import Finding, finding, largest_rise, times, worker_hint
from .stretches import median

_WHOLE = (NORM, "loss", "clip/factor", "skip/skipped")
_MARGIN = jumps.REACH + jumps.LEVEL_STEPS + jumps.SETTLED


class Spikes:
    """Keeps a window of steps, and judges each once enough of the following ones have come."""

    families = (*_WHOLE, LAYER_NORMS, WORKER_NORMS)

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._names = recording.subjects(LAYER_NORMS)
        self._workers = recording.subjects(WORKER_NORMS)
        self._layer_rows = slice(len(_WHOLE), len(_WHOLE) + len(self._names))
        self._worker_rows = slice(self._layer_rows.stop, None)
        self._pending: list[Table] = []
        self._judged = -1
        self._found: list[Finding] = []

    def add(self, block: Block) -> None:
        norm = block[NORM]
        steps = norm.steps[np.isfinite(norm.row) & (norm.row > 0)]
        self._pending.append(Table(steps, np.vstack([block[family].at(steps) for family in self.families])))
        if sum(len(table.steps) for table in self._pending) > 4 * _MARGIN:
            window = join(self._pending)
            self._judge(window, len(window.steps) - _MARGIN)
            self._pending = [window.select(slice(-2 * _MARGIN, None))]

    def finish(self) -> list[Finding]:
        if self._pending and len((window := join(self._pending)).steps):
            self._judge(window, len(window.steps))
        return self._found

    def _judge(self, window: Table, end: int) -> None:
        """Judges the columns before `end`. Each jump is followed in the row in which it was seen."""
        rows: dict[int, int] = {}
        for part, workers in ((self._layer_rows, False), (self._worker_rows, True)):
            for place, row in jumps.part_jumps(window.values[part], workers).items():
                rows[place] = part.start + row
        rows |= dict.fromkeys(jumps.norm_jumps(*window.values[:2]).tolist(), 0)
        for place, row in sorted(rows.items()):
            if place >= end or window.steps[place] <= self._judged:
                continue
            last, recovered = jumps.extent(window.values[row], place)
            if not recovered and last - place >= jumps.SETTLED:
                if row or self._unfrozen(window, place):  # A new level for one part is no spike.
                    self._judged = window.steps[place + jumps.LEVEL_STEPS]
                    continue
                last = place + jumps.LEVEL_STEPS
            self._found.append(self._explain(window, row, slice(place, last + 1), recovered))
            self._judged = window.steps[last]
        self._judged = max(self._judged, window.steps[end - 1])

    def _unfrozen(self, window: Table, place: int) -> bool:
        """Whether the rise is in layers that had no gradient before."""
        layers = window.values[self._layer_rows]
        new = (layers[:, max(0, place - jumps.SETTLED) : place] == 0).all(axis=1)
        return bool(np.linalg.norm(layers[new, place]) > 0.7 * window.row[place])

    def _explain(self, window: Table, row: int, event: slice, recovered: bool) -> Finding:
        now = window.values[:, event.start]
        usual = median(window.values[:, max(0, event.start - jumps.SETTLED) : event.start])
        ratios, steps = now / usual, window.steps[event]
        peak = int(window.values[row, event].argmax())
        peak_ratio = window.values[row, event][peak] / usual[row]
        rank, worker_ratio, origin = self._origin(now[self._worker_rows], usual[self._worker_rows])

        name = share = None
        if self._layer_rows.start <= row < self._layer_rows.stop:
            name = self._names[row - self._layer_rows.start]
            what = f"the gradient of {name} was {times(ratios[row])} times its usual size"
        else:
            whose = "one worker's" if row else "the"
            what = f"{whose} gradient norm was {times(ratios[row])} times its usual size"
            if largest := largest_rise(usual[self._layer_rows], now[self._layer_rows]):
                name, share = self._names[largest[0]], largest[1]
        if peak:
            what += f", and {times(peak_ratio)} times at step {steps[peak]}"
        if row:
            what += f" (the whole norm: {times(ratios[0])} times)"

        if share is None:
            where = origin and f"{origin[0].upper()}{origin[1:]}."
        else:
            where = f"{share:.0%} of the rise is in {name}"
            if share < 0.5:
                where = f"The rise is spread over many layers, led by {name} ({share:.0%})"
            where += f", and {origin}." if origin else "."
        sentences = [
            f"{what}.",
            where,
            f"The loss rose from {usual[1]:.3g} to {now[1]:.3g}." if 1.25 <= ratios[1] < np.inf else "",
            _fate(factor=now[2], skipped=now[3] == 1),
            "" if recovered or len(steps) == 1 else "The norm did not come back down.",
            _advice(rank, one_layer=share is None or share >= 0.8, lasting=len(steps) > 3),
            worker_hint(self._recording) if np.isnan(now[self._worker_rows]).all() else "",
        ]
        return finding(
            "spike",
            (steps[0], steps[-1]),
            sentences,
            name,
            rank,
            norm=now[0],
            usual_norm=usual[0],
            ratio=ratios[row],
            peak_step=steps[peak],
            peak_ratio=peak_ratio,
            share=share,
            worker_ratio=worker_ratio,
            clip_factor=now[2],
        )

    def _origin(self, now: np.ndarray, usual: np.ndarray) -> tuple[int | None, float | None, str]:
        """The rank that stands out from the rest, by how much, and how to say it."""
        if np.isfinite(now).sum() < 2:
            return None, None, ""
        # Against each worker's own past where it has one, since workers may differ all along.
        ratios = np.nan_to_num(now / usual if (usual > 0).all() else now, nan=0)
        second, first = np.argsort(ratios)[-2:]
        if ratios[first] >= 2 * ratios[second]:
            rank = rank_of(self._workers[first])
            return rank, now[first] / median(np.delete(now, first)), f"it came from rank {rank}"
        return None, None, "no single worker stands out"


def _fate(factor: float, skipped: bool) -> str:
    if skipped:
        return "The step was skipped."
    if factor < 1:
        return "The step was clipped."
    return "The step was not clipped." if factor == 1 else "gradmeter did not clip the step."


def _advice(rank: int | None, one_layer: bool, lasting: bool) -> str:
    checks = [f"the batch that rank {rank} read" if rank is not None else "that step's batch"]
    if one_layer:
        checks.append("that layer's inputs")
    if lasting:
        checks.append("the learning rate")
    return f"Check {', then '.join(checks)}."
