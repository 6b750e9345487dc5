"""`dead`: a trainable layer whose gradient is exactly zero for a long time."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .._catalog import LAYER_NORMS, NORM, Catalog, counted
from .._tables import Block, padded
from .finding import Finding, finding, layer_of, listed

_LEAST_TO_THE_END = 10
_LEAST_IF_IT_RETURNS = 30
_LEAST_RUN = 5
_MOST_FINDINGS_A_STEP = 6


class _Silence(NamedTuple):
    """Measured steps in a row on which a layer had no gradient."""

    length: int
    first_step: int
    last_step: int


class DeadLayers:
    """Tracks each layer's longest silence, and its second longest, which tells a rarely used expert apart."""

    families = (NORM, LAYER_NORMS)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._seen = self._first_step = 0
        # A row of `_Silence` for each layer: the one that still goes on, and the two longest that have ended.
        self._open = np.zeros((0, 3), np.int64)
        self._longest: dict[int, list[_Silence]] = defaultdict(list)

    def add(self, block: Block) -> None:
        table = block[LAYER_NORMS]
        norms = block[NORM].at(table.steps)[0]
        usable = ~np.isinf(norms) & (norms != 0)  # A step with no gradient at all is another kind of fault.
        steps, silent = table.steps[usable], (table.values == 0)[:, usable]
        if not len(steps):
            return
        self._open = padded(self._open, len(silent), 0)
        for row in np.flatnonzero(silent.any(axis=1) | (self._open[:, 0] > 0)).tolist():
            ends = np.append(np.flatnonzero(~silent[row]), len(steps))
            starts = np.append(0, ends[:-1] + 1)
            silences = np.column_stack(
                [ends - starts, steps[starts.clip(max=len(steps) - 1)], steps[ends - 1]]
            )
            if (before := self._open[row])[0]:
                silences[0] = before[0] + ends[0], before[1], silences[0, 2] if ends[0] else before[2]
            ended = silences[:-1][np.argsort(-silences[:-1, 0], kind="stable")[:2]]
            self._longest[row] = _two_longest([*self._longest[row], *map(_Silence._make, ended.tolist())])
            self._open[row] = silences[-1]
        self._first_step = self._first_step if self._seen else int(steps[0])
        self._seen += len(steps)

    def findings(self) -> list[Finding]:
        dead: dict[tuple[_Silence, bool], list[str]] = defaultdict(list)
        names = self._catalog.subjects(LAYER_NORMS)
        for row in sorted(self._longest, key=lambda row: self._catalog.model_order(names[row])):
            ongoing, parameter = _Silence(*self._open[row].tolist()), self._catalog.parameter(names[row])
            longest, second = _two_longest([*self._longest[row], ongoing, _Silence(0, 0, 0)])
            least = _LEAST_TO_THE_END if longest == ongoing else _LEAST_IF_IT_RETURNS
            is_long = (
                longest.length >= max(least, 5 * second.length) or longest.length == self._seen >= _LEAST_RUN
            )
            if is_long and parameter.trainable and 0 not in (parameter.shape or ()):
                was_unfrozen = longest.first_step == self._first_step and longest != ongoing
                dead[longest, parameter.was_frozen or was_unfrozen].append(names[row])
        return [self._explain(group, *key) for key, own in dead.items() for group in _by_layer(own)]

    def _explain(self, names: list[str], silence: _Silence, is_frozen: bool) -> Finding:
        what = f"{listed(names)} had no gradient for {counted(silence.length, 'step')}"
        sentences = [
            f"{what}, though trainable.",
            "Check for a detach(), a branch that is never taken, or an activation stuck at zero.",
            "If it is unused on purpose, set requires_grad=False." if silence.length == self._seen else "",
        ]
        return finding(
            "dead",
            "note" if is_frozen else "warning",
            (silence.first_step, silence.last_step),
            [f"{what}, as when a layer is frozen on purpose."] if is_frozen else sentences,
            names[0],
            steps=silence.length,
            tensors=len(names),
        )


def _two_longest(silences: list[_Silence]) -> list[_Silence]:
    return sorted(silences, key=lambda silence: -silence.length)[:2]


def _by_layer(names: list[str]) -> list[list[str]]:
    layers = defaultdict(list)
    for name in names:
        layers[layer_of(name)].append(name)
    if len(layers) > _MOST_FINDINGS_A_STEP:  # One cut in the graph silences every layer before it.
        return [[name for group in reversed(layers.values()) for name in group]]
    return list(layers.values())
