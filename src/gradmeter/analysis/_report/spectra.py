"""The singular values that the report shows: each matrix at a few steps, spread over the run."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._format.batch import Batch
from ..._format.keys import parse
from .._recording import Recording
from .payload import Payload

_MOMENTS = 6
_MOST_POINTS = 64
_ALL_POINTS = 200_000


def spectra(recording: Recording, payload: Payload) -> dict[str, Any]:
    """For each matrix, its steps and the indices kept. `values` has a row for each step, matrix by matrix."""
    keys = set(filter(recording.reader.metrics.is_spectrum, recording.reader.keys()))
    points = min(max(_ALL_POINTS // (_MOMENTS * len(keys) + 1), 4), _MOST_POINTS)
    found: dict[str, dict[int, np.ndarray]] = {}
    for batch, target in _near_moments(recording, keys):
        for key, start, end in zip(batch.keys, batch.offsets, batch.offsets[1:]):
            if key in keys and end > start:
                steps = batch.steps[start:end]
                step = int(steps[abs(steps - target).argmin()])
                found.setdefault(key, {})[step] = batch.values[start:end][steps == step]
    matrices, values = [], [np.empty(0)]
    for key, by_step in found.items():
        length = min(map(len, by_step.values()))
        # Half evenly spaced, and half crowded at the head, where a spectrum falls fastest.
        spaced = [space(1, length, points // 2).round() for space in (np.linspace, np.geomspace)]
        indices = np.arange(1, length + 1) if length <= points else np.union1d(*spaced).astype(int)
        source, _, name = parse(key)
        matrices.append({"source": source, "name": name, "steps": list(by_step), "indices": indices.tolist()})
        values += [spectrum[indices - 1] for spectrum in by_step.values()]
    return {"matrices": matrices, "values": payload.floats(np.concatenate(values))}


def _near_moments(recording: Recording, keys: set[str]) -> Iterator[tuple[Batch, int]]:
    """A batch with spectra near each of some evenly spaced steps, without reading the whole run again."""

    def since(step: int) -> Iterator[Batch]:
        return recording.reader.batches(lambda present: not keys.isdisjoint(present), first=step)

    reached = recording.first_step
    for target in np.linspace(recording.first_step, recording.last_step, _MOMENTS)[:-1] if keys else ():
        if batch := next(since(int(target)), None):
            reached = int(target)
            yield batch, reached
    for batch in deque(since(reached) if keys else (), maxlen=1):
        yield batch, recording.last_step
