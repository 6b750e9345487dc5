"""`idle_experts`: experts that get no token, or no gradient, for a long stretch."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._catalog import EXPERT_NORMS, LAYER_NORMS, NORM, Catalog
from .._tables import Block, Table
from .finding import Finding, Severity, finding, listed
from .stretches import holding, median
from .trends import Trends

IDLE = "router/idle/*"

_LEAST_STEPS = 100
_SETTLING_STEPS = 200
_MANY = 0.25
"""A batch has only so many tokens, so a few of many experts go without by chance."""
_EXPERT = re.compile(r"(.*experts)\.(\d+)\..*|(.*)\[(\d+)\]", re.DOTALL)


class _Idleness(NamedTuple):
    """One mixture's idle experts over a stretch."""

    first: int
    last: int
    name: str
    idle: float
    experts: int | None
    severity: Severity


class IdleExperts:
    """Counts each mixture's idle experts: as its router says, or else from their gradients."""

    families = (NORM, IDLE, EXPERT_NORMS, LAYER_NORMS)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._trends: dict[tuple[str, str], Trends] = defaultdict(partial(Trends, catalog))
        self._mixtures: dict[str, tuple[int, dict[str, dict[str, list[int]]]]] = {}

    def add(self, block: Block) -> None:
        for name, row in zip(self._catalog.subjects(IDLE), block[IDLE].values):
            self._take(block, IDLE, name, Table(block[IDLE].steps, row[None]))
        for family in (EXPERT_NORMS, LAYER_NORMS):
            steps, norms = block[family]
            for name, experts in self._grouped(family).items() if len(steps) else ():
                largest = np.stack([np.fmax.reduce(norms[rows]) for rows in experts.values()])
                idle = np.where(np.isnan(largest).all(axis=0), np.nan, (largest == 0).sum(axis=0))
                self._take(block, family, name, Table(steps, idle[None]))

    def findings(self) -> Iterator[Finding]:
        found = [own for key in self._trends if (own := self._idleness(*key))]
        of_routers = [own for own in found if own.name in self._catalog.subjects(IDLE)]
        # Gradients are a second view of the same mixtures, so they speak only for those with no router here.
        covered = tuple(name.rpartition(".")[0] + "." for name in self._catalog.subjects(IDLE))
        of_gradients = [own for own in found if own not in of_routers and not own.name.startswith(covered)]
        for group, what in ((of_routers, "token"), (of_gradients, "gradient")):
            if group:
                group.sort(key=lambda own: (own.severity == "note", own.first, -own.idle))
                yield _explain([own for own in group if own.severity == group[0].severity], what)

    def _take(self, block: Block, family: str, name: str, idle: Table) -> None:
        norm = block[NORM].at(idle.steps)[0]
        usable = ~np.isinf(norm) & (norm != 0)  # A step with no sound gradient is another kind of fault.
        self._trends[family, name].take(IDLE, idle.select(usable))

    def _grouped(self, family: str) -> dict[str, dict[str, list[int]]]:
        """For each mixture and each of its experts, the rows of that expert's trainable tensors."""
        subjects = self._catalog.subjects(family)
        if self._mixtures.get(family, (-1,))[0] != len(subjects):
            mixtures: dict[str, dict[str, list[int]]] = defaultdict(partial(defaultdict, list))
            for row, subject in enumerate(subjects):
                parameter = self._catalog.parameter(subject)
                if (match := _EXPERT.fullmatch(subject)) and parameter.trainable and not parameter.was_frozen:
                    name, expert = filter(None, match.groups())
                    mixtures[name][expert].append(row)
            self._mixtures[family] = len(subjects), mixtures
        return self._mixtures[family][1]

    def _idleness(self, family: str, name: str) -> _Idleness | None:
        if (table := self._trends[family, name].means(IDLE)) is None:
            return None
        steps, idle = table
        experts = self._count(name) if family == IDLE else len(self._grouped(family).get(name, ()))
        for bar, is_many in ((max(1.0, _MANY * experts) if experts else 2.0, True), (1.0, False)):
            for stretch in holding(idle >= bar, 2):
                first, last = int(steps[stretch.first]), int(steps[stretch.last])
                if last - first >= _LEAST_STEPS:
                    # A new router often starts on a few experts, until the balance loss has taken hold.
                    was_a_phase = last < _SETTLING_STEPS and steps[-1] - last >= _LEAST_STEPS
                    severity: Severity = "warning" if is_many and not was_a_phase else "note"
                    return _Idleness(
                        first, last, name, median(idle[0, stretch.columns]).item(), experts, severity
                    )
        return None

    def _count(self, router: str) -> int | None:
        """A router's last matrix has a row for each expert."""
        shapes = (
            own.shape for name, own in self._catalog.parameters.items() if name.startswith(f"{router}.")
        )
        return next((shape[0] for shape in reversed(list(shapes)) if shape and len(shape) == 2), None)


def _explain(group: list[_Idleness], what: str) -> Finding:
    worst, others = group[0], [own.name for own in group[1:]]
    sentences = [
        f"{worst.idle:.0f} of the {f'{worst.experts} ' if worst.experts else ''}experts of {worst.name}",
        f"got no {what} on a typical step.",
        f"The same goes for {listed(others)}." if others else "",
        "Add a balance loss or raise its weight, add a z-loss on the router, or lower the learning rate.",
    ]
    span = worst.first, max(own.last for own in group)
    evidence = {"idle": worst.idle, "experts": worst.experts, "modules": len(group)}
    return finding("idle_experts", worst.severity, span, sentences, worst.name, None, **evidence)
