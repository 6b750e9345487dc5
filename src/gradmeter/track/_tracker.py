"""The interface of all trackers."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._format.keys import Globs, is_due
from .._layout.entries import Model
from .._plan import Plan, Selector, Step
from .._plan.step import Owner
from .._state import State


class Tables(NamedTuple):
    """Float64 tables to be merged across ranks, or merged. All trackers' tables travel together."""

    sums: Sequence[Tensor] = ()
    largest: Sequence[Tensor] = ()
    smallest: Sequence[Tensor] = ()


Run = Generator[Tables | None, Tables, None]


class Setup(NamedTuple):
    plan: Plan
    model: Model
    owners: Sequence[Owner | None]


class Probe:
    """A tracker at work for one plan."""

    def __init__(self, plan: Plan, rows: list[int]) -> None:
        self.plan, self.rows = plan, rows
        self.names = [plan.names[row] for row in rows]
        self.index = plan.upload(rows, torch.int64)
        self.state: State = {}

    def expect(self, number: int) -> None:
        """Says which step the coming backward passes belong to."""

    def run(self, step: Step) -> Run:
        """One measured step, in three parts.

        Up to a first, bare `yield`, the gradients are raw and the weights are old. Then the optimizers have
        stepped, and a second `yield` sends `Tables` and gets them back merged. The rest adds the readings.
        """
        raise NotImplementedError

    def close(self) -> None:
        pass


class Tracker(Selector):
    """Options alone, so that one object can serve many meters."""

    def __init__(self, every: int, match: Globs | None, exclude: Globs | None) -> None:
        super().__init__(match, exclude)
        self._every = _checks.count(every, "every")

    def _probe(self, setup: Setup) -> Probe:
        """Every rank calls this, so it may use set-up collectives."""
        raise NotImplementedError

    def _is_due(self, number: int) -> bool:
        return is_due(number, self._every)


def ratio(above: Tensor, below: Tensor) -> Tensor:
    """The quotient, with 0/0 as 0."""
    return torch.where((above == 0) & (below == 0), 0.0, above / below)
