"""`nonfinite`: steps whose norm or loss is NaN or infinite, and where that began."""

from dataclasses import dataclass

import numpy as np

from .._recording import LAYER_NORMS, NORM, WORKER_NORMS, Recording, counted, rank_of
from .._tables import Block
from .finding import Finding, finding, layer_of, listed, worker_hint
from .stretches import clusters

_GAP = 3


@dataclass
class _Event:
    first_step: int
    sentences: list[str]
    advice: list[str]
    parameter: str | None
    rank: int | None
    tensors: int
    forward: bool
    last_step: int = 0
    last_place: int = 0
    steps: int = 0
    skipped: int = 0


class NonFinite:
    families = (NORM, "loss", "skip/skipped", LAYER_NORMS, WORKER_NORMS)

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._events: list[_Event] = []
        self._seen = 0

    def add(self, block: Block) -> None:
        steps = np.union1d(block[NORM].steps, block["loss"].steps)
        bad = np.isinf(block[NORM].at(steps)[0]) | np.isinf(block["loss"].at(steps)[0])
        skipped = block["skip/skipped"].at(steps)[0] == 1
        for places in clusters(np.flatnonzero(bad), _GAP):
            if not self._events or self._seen + places[0] - self._events[-1].last_place > _GAP:
                self._events.append(self._begin(block, steps[places[:1]]))
            event = self._events[-1]
            event.last_step, event.last_place = int(steps[places[-1]]), self._seen + int(places[-1])
            event.steps += len(places)
            event.skipped += int(skipped[places].sum())
        self._seen += len(steps)

    def finish(self) -> list[Finding]:
        return [
            finding(
                "nonfinite",
                (event.first_step, event.last_step),
                [*event.sentences, self._fate(event), *event.advice],
                event.parameter,
                event.rank,
                steps=event.steps,
                skipped=event.skipped,
                tensors=event.tensors,
            )
            for event in self._events
        ]

    def _begin(self, block: Block, step: np.ndarray) -> _Event:
        """Reads the cause off an event's first step, before it has spread to the weights."""
        norm, loss, _, layers, workers = (block[family].at(step)[:, 0] for family in self.families)
        names = [name for name, bad in zip(self._recording.subjects(LAYER_NORMS), np.isinf(layers)) if bad]
        ranks = [
            rank_of(self._recording.subjects(WORKER_NORMS)[row]) for row in np.flatnonzero(np.isinf(workers))
        ]
        forward, everywhere = np.isinf(loss[0]), len(names) > 1 and len(names) == (layers > 0).sum()
        what = " and ".join(["the loss"] * int(forward) + ["the gradient norm"] * int(np.isinf(norm[0])))
        sentences = [f"{what} {'were' if ' and ' in what else 'was'} not finite."]

        parameter = None
        if everywhere and forward:
            sentences.append("It began in the forward pass, and reached every layer.")
        elif names:
            # Backward carries a NaN towards the input, so the layer nearest the output met it first.
            parameter = next(name for name in names if layer_of(name) == layer_of(names[-1]))
            sentences.append(
                f"Only {parameter} had such values."
                if len(names) == 1
                else f"{counted(len(names), 'tensor')} had such values; {parameter} is nearest the output."
            )
        if 0 < len(ranks) < (~np.isnan(workers)).sum():
            sentences.append(f"It came from rank{'s' * (len(ranks) > 1)} {listed(list(map(str, ranks)))}.")
        rank = ranks[0] if len(ranks) == 1 < (~np.isnan(workers)).sum() else None

        batch = "that step's batch" if rank is None else f"the batch that rank {rank} read"
        advice = [
            f"Check {batch}, and the forward pass for overflow, log(0) or 0/0."
            if forward
            else f"Check {batch}, and the backward pass{' of that layer' * bool(parameter)} for overflow.",
            worker_hint(self._recording) if np.isnan(workers).all() else "",
        ]
        return _Event(int(step[0]), sentences, advice, parameter, rank, len(names), forward)

    def _fate(self, event: _Event) -> str:
        if event.skipped == event.steps:
            return "The step was skipped." if event.steps == 1 else f"All {event.steps:,} steps were skipped."
        if event.steps > 1 and event.last_place == self._seen - 1:
            return "The run has not recovered; skip=gradmeter.skip.NonFinite() protects the weights."
        return "" if event.forward else "With float16 loss scaling, an overflow now and then is normal."
