"""`dead`: a trainable layer whose gradient is exactly zero for a long time."""

from collections import defaultdict

import numpy as np

from .._recording import LAYER_NORMS, NORM, Recording, counted
from .._tables import Block
from .finding import Finding, finding, layer_of, listed

_LEAST_TO_THE_END = 10
_LEAST_IF_IT_RETURNS = 30
_LEAST_RUN = 5
_MOST_FINDINGS_A_STEP = 6


class DeadLayers:
    """Tracks each layer's longest silence, and its second longest, which tells a rarely used expert apart."""

    families = (NORM, LAYER_NORMS)

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._names = recording.subjects(LAYER_NORMS)
        self._steps: list[np.ndarray] = []
        self._seen = 0
        # Silences are counted in measured steps. `_open` is the length of one that still goes on.
        self._open, self._longest, self._second, self._end = np.zeros((4, len(self._names)), np.int64)

    def add(self, block: Block) -> None:
        table = block[LAYER_NORMS]
        usable = ~np.isinf(block[NORM].at(table.steps)[0])
        silent = (table.values == 0)[:, usable]
        for row in np.flatnonzero(silent.any(axis=1) | (self._open > 0)).tolist():
            ends = np.append(np.flatnonzero(~silent[row]), silent.shape[1])
            lengths = np.diff(ends, prepend=-1 - self._open[row]) - 1
            for closed in np.argsort(lengths[:-1])[-2:]:
                self._close(row, lengths[closed], self._seen + ends[closed])
            self._open[row] = lengths[-1]
        self._steps.append(table.steps[usable])
        self._seen += silent.shape[1]

    def finish(self) -> list[Finding]:
        spans: dict[tuple[int, int], list[str]] = defaultdict(list)
        for row, name in enumerate(self._names):
            self._close(row, self._open[row], self._seen)
            length, end = int(self._longest[row]), int(self._end[row])
            least = _LEAST_TO_THE_END if end == self._seen else _LEAST_IF_IT_RETURNS
            parameter = self._recording.parameter(name)
            if (
                (length >= max(least, 5 * self._second[row]) or length == self._seen >= _LEAST_RUN)
                and parameter.trainable
                and 0 not in (parameter.shape or ())
            ):
                spans[end - length, end].append(name)
        found = []
        for span, names in spans.items():
            layers = defaultdict(list)
            for name in names:
                layers[layer_of(name)].append(name)
            groups = list(layers.values())
            if len(groups) > _MOST_FINDINGS_A_STEP:  # One cut in the graph silences every layer before it.
                groups = [[name for group in reversed(groups) for name in group]]
            found += [self._explain(group, *span) for group in groups]
        return found

    def _close(self, row: int, length: int, end: int) -> None:
        self._second[row] = max(self._second[row], min(self._longest[row], length))
        if length > self._longest[row]:
            self._longest[row], self._end[row] = length, end

    def _explain(self, names: list[str], start: int, end: int) -> Finding:
        steps = np.concatenate(self._steps)
        sentences = [
            f"{listed(names)} had no gradient for {counted(end - start, 'step')}, though trainable.",
            "Check for a detach(), a branch that is never taken, or an activation stuck at zero.",
            "If it is unused on purpose, set requires_grad=False." if end - start == self._seen else "",
        ]
        span = steps[start], steps[end - 1]
        return finding("dead", span, sentences, names[0], steps=end - start, tensors=len(names))
