"""Runs the trackers that are due, and merges all their tables in at most two all-reduces."""

from collections import Counter
from contextlib import suppress
from itertools import islice

from .._collectives import extremes_over, sum_over
from .._plan import Step
from ..track._tracker import Probe, Run, Setup, Tables, Tracker


class Tracking:
    def __init__(self, setup: Setup, trackers: list[Tracker]) -> None:
        self._probes: list[tuple[Tracker, Probe]] = []
        self._runs: list[Run] = []
        try:
            for tracker in trackers:
                self._probes.append((tracker, tracker._probe(setup)))
        except BaseException:
            self.close()
            raise

    def stateful(self) -> dict[str, Probe]:
        """The probes that have state, under names that outlast a change of the other trackers."""
        found, counts = {}, Counter[str]()
        for tracker, probe in self._probes:
            if probe.state:
                kind = type(tracker).__name__
                found[f"{kind}{counts[kind] or ''}"] = probe
                counts[kind] += 1
        return found

    def expect(self, number: int) -> None:
        for _, probe in self._probes:
            probe.expect(number)

    def before(self, step: Step) -> None:
        self._runs = [probe.run(step) for tracker, probe in self._probes if tracker._is_due(step.number)]
        for run in self._runs:
            next(run)

    def after(self, step: Step) -> None:
        runs, self._runs = self._runs, []
        asked = [next(run) or Tables() for run in runs]
        sums, largest, smallest = ([x for tables in asked for x in tables[kind]] for kind in range(3))
        merged = [
            iter(x)
            for x in (sum_over(sums, step.plan.team), *extremes_over(largest, smallest, step.plan.team))
        ]
        for run, tables in zip(runs, asked):
            with suppress(StopIteration):
                run.send(Tables(*[list(islice(found, len(own))) for found, own in zip(merged, tables)]))

    def close(self) -> None:
        for _, probe in self._probes:
            probe.close()
