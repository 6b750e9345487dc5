"""Takes a meter's trackers through their phases. All that they ask for travels in two all-reduces."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._backends import Backend
from .._format.keys import Metric
from .._kernels import TensorBatch
from .._plugins.state import State
from .._plugins.views import GradientsView, Totals
from .._reduce import AllReduces
from .._table import Gradients, OptimizerGroup, ParamTable, Step
from ..track._auto import AUTO, automatic
from ..track._correlation import Correlation
from ..track._forward.tracker import ForwardTracker
from ..track._tracker import Tracker
from ..track._views import ReportView, TrackerSetup, UpdateView


class Running(NamedTuple):
    """A tracker at work on one table."""

    tracker: Tracker
    setup: TrackerSetup
    state: State


class Tracking:
    """The trackers of one meter."""

    def __init__(self, table: ParamTable, backend: Backend, trackers: list[Tracker | str]) -> None:
        self._table = table
        self._running: list[Running] = []
        self._due: list[Running] = []
        self._old_weights: dict[int, Tensor] = {}
        chosen = [tracker for tracker in trackers if isinstance(tracker, Tracker)]
        if AUTO in trackers:
            given = set(map(type, chosen))
            chosen += [x for x in automatic(TrackerSetup(table.everything, backend)) if type(x) not in given]
        try:
            for tracker in map(copy.copy, chosen):
                made = tracker.setup(setup := TrackerSetup(tracker._select(table), backend))
                state = State(made, setup.names, table.device, type(tracker).__name__, tracker._least_state)
                self._running.append(Running(tracker, setup, state))
        except BaseException:
            self.close()
            raise

    def metrics(self) -> list[Metric]:
        return [own.metric for running in self._running for own in running.setup._declared.values()]

    def states(self) -> dict[str, State]:
        """Those that are not empty, under names that outlast a change of the other trackers."""
        found, counts = {}, Counter[str]()
        for tracker, _, state in self._running:
            if state.tensors:
                kind = type(tracker).__name__
                found[f"{kind}{counts[kind] or ''}"] = state
                counts[kind] += 1
        return found

    def before_forward(self, number: int) -> None:
        self._due = [running for running in self._running if running.tracker.is_due(number)]
        self._old_weights, self._has_early_weights = {}, False
        for running in self._running:
            running.tracker.before_forward(number)

    def miss_passes(self) -> None:
        """The coming step's forward and backward passes have already run, with no hooks in place."""
        for tracker, _, _ in self._due:
            if isinstance(tracker, ForwardTracker):
                tracker.close()
        self._due = [own for own in self._due if not isinstance(own.tracker, ForwardTracker | Correlation)]

    def wants_weights(self) -> bool:
        return any(running.setup._keeps_weights for running in self._due)

    def keep_weights(self, groups: Sequence[OptimizerGroup | None]) -> None:
        """Copies the weights before the gradients are complete, where they may not be the same by then."""
        params = zip(self._table.params, groups)
        self._copy_weights(
            [bool(param and group and param.parameter.requires_grad) for param, group in params]
        )
        self._has_early_weights = True

    def before_norms(self, step: Step, gradients: Gradients) -> None:
        """What needs much memory comes before the all-reduce, so that one rank can fail and try again."""
        if not self._due:
            return
        self._all_reduces = AllReduces(self._table.world)
        if not self._has_early_weights:
            self._copy_weights(step.is_trained.tolist())
        for tracker, setup, _ in self._due:
            tracker._before_norms(GradientsView(step, setup._selection, self._all_reduces, gradients))

    def on_gradients(self, step: Step, gradients: Gradients) -> None:
        for tracker, setup, _ in self._due:
            tracker.on_gradients(view := GradientsView(step, setup._selection, self._all_reduces, gradients))
            view._require_unchanged(tracker)

    def after_clip(self, step: Step, gradients: Gradients) -> None:
        for tracker, setup, _ in self._due:
            tracker._after_clip(GradientsView(step, setup._selection, self._all_reduces, gradients))

    def on_update(self, step: Step, totals: Totals) -> None:
        old_weights, self._old_weights = self._old_weights, {}
        for tracker, setup, _ in self._due:
            old = old_weights if setup._keeps_weights else None
            tracker.on_update(view := UpdateView(step, setup._selection, self._all_reduces, totals, old))
            view._require_unchanged(tracker)

    def report(self, step: Step, totals: Totals) -> None:
        if self._due:
            self._all_reduces.flush()
        for tracker, setup, state in self._due:
            tracker.report(ReportView(step, setup, self._all_reduces, totals, state.tensors))
            state.commit()

    def close(self) -> None:
        for running in self._running:
            running.tracker.close()

    def _copy_weights(self, is_trained: list[bool]) -> None:
        """One copy serves all trackers."""
        self._old_weights = {}
        rows = {row for _, setup, _ in self._due if setup._keeps_weights for row in setup._selection.rows}
        held = {row: own for row in sorted(rows) if is_trained[row] and (own := self._table.params[row])}
        copies = TensorBatch([param.weights() for param in held.values()], self._table.device).clone()
        self._old_weights = {row: old for row, old in zip(held, copies) if old is not None}
