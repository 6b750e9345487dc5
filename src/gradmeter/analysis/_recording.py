"""A run as the analysis sees it: its parameters, and its keys grouped into families."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._format.files import RunFolderError
from .._format.keys import is_whole_model, parse
from .._format.reader import RunReader
from .._format.run import Run, scalar_keys
from ._tables import Block, empty, tabulate

NORM = "grad/norm"
LAYER_NORMS = "grad/norm/*"
WORKER_NORMS = "workers/norm/*"
AGREEMENT = "workers/agreement/*"


class Parameter(NamedTuple):
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    trainable: bool = True

    @property
    def is_matrix(self) -> bool:
        return self.shape is None or sum(size > 1 for size in self.shape) > 1


class Recording:
    """What a run held when this was made.

    A family is a whole-model key such as `grad/norm`, or all subjects of one, written `grad/norm/*`.
    """

    def __init__(self, reader: RunReader) -> None:
        if (span := reader.step_range()) is None:
            raise RunFolderError(f"{reader.path} has no steps yet")
        self.reader = reader
        self.first_step, self.last_step = span
        description = reader.description if isinstance(reader.description, dict) else {}
        self.description = description
        self.ranks: int | None = _typed(description.get("ranks"), int)
        self.options: dict[str, Any] = _typed(description.get("options"), dict) or {}
        self.parameters = dict(_parameters(description.get("parameters")))
        self._subjects: dict[str, list[str]] = {}
        for key in scalar_keys(reader):
            source, metric, subject = parse(key)
            if is_whole_model(key):
                self._subjects[key] = [""]
            else:
                self._subjects.setdefault(f"{source}/{metric}/*", []).append(subject)
        for name in self.subjects(LAYER_NORMS):
            self.parameters.setdefault(name, Parameter())
        self._places = {name: place for place, name in enumerate(self.parameters)}
        for subjects in self._subjects.values():
            subjects.sort(key=self.model_order)

    def __contains__(self, family: str) -> bool:
        return family in self._subjects

    @property
    def whole_keys(self) -> list[str]:
        return [family for family, subjects in self._subjects.items() if subjects == [""]]

    @property
    def subject_families(self) -> list[str]:
        return [family for family, subjects in self._subjects.items() if subjects != [""]]

    @property
    def name(self) -> str:
        return self.reader.path.resolve().name

    def subjects(self, family: str) -> list[str]:
        """The names of a family's rows: parameters in model order, or ranks in order."""
        return self._subjects.get(family, [])

    def parameter(self, subject: str) -> Parameter:
        """What is known of a parameter, or of the stack that an expert belongs to."""
        return self.parameters.get(self._split_expert(subject)[0], Parameter())

    def model_order(self, subject: str) -> tuple[int, int]:
        name, expert = self._split_expert(subject)
        if name in self._places:
            return self._places[name], expert
        return len(self._places), rank_of(subject) or 0

    def blocks(self, families: Iterable[str], **span: int) -> Iterator[Block]:
        """The run in order, or what touches steps `first` to `last`. Each has a table for every family."""
        asked = list(families)
        keys = {
            family: [family[:-1] + subject if subject else family for subject in self._subjects[family]]
            for family in asked
            if family in self
        }
        absent = {family: empty(int(not family.endswith("/*"))) for family in asked if family not in self}
        for block in tabulate(self.reader.batches(None, **span), keys):
            yield absent | block

    def summary(self) -> str:
        facts = [f"steps {self.first_step:,} to {self.last_step:,}"]
        if self.parameters:
            facts.append(counted(len(self.parameters), "tensor"))
        if weights := sum(math.prod(p.shape) for p in self.parameters.values() if p.shape is not None):
            facts.append(counted(weights, "weight"))
        if self.ranks:
            facts.append(counted(self.ranks, "rank"))
        return ", ".join(facts)

    def _split_expert(self, subject: str) -> tuple[str, int]:
        if subject not in self.parameters and (match := re.fullmatch(r"(.*)\[(\d+)\]", subject, re.DOTALL)):
            return match[1], int(match[2])
        return subject, -1


def open_run(run: Run | str | os.PathLike[str]) -> Recording:
    if isinstance(run, Run):
        run._reader.refresh()
        return Recording(run._reader)
    if not isinstance(run, str | os.PathLike):
        raise TypeError(f"Expected a run folder's path or the result of gradmeter.load; got {run!r}")
    return Recording(RunReader(run))


def rank_of(subject: str) -> int | None:
    match = re.fullmatch(r"rank:(\d+)", subject)
    return int(match[1]) if match else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _typed(value: Any, kind: type) -> Any:
    return value if type(value) is kind else None


def _parameters(entries: Any) -> Iterator[tuple[str, Parameter]]:
    for entry in _typed(entries, list) or ():
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            sizes = _typed(entry.get("shape"), list)
            shape = tuple(sizes) if sizes is not None and all(type(size) is int for size in sizes) else None
            dtype = _typed(entry.get("dtype"), str)
            yield entry["name"], Parameter(shape, dtype, entry.get("trainable") is not False)
