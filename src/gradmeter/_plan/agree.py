"""The set-up collectives that turn each rank's parameters into one plan."""

from collections import Counter
from dataclasses import replace

import torch

from .._collectives import distinct, failing_together, gather
from .._layout.axis import Axis
from .._layout.entries import NAME_CLASH, Entry
from .._layout.orientation import orientation_of
from .._layout.spread import marks_of
from .plan import Parameter, Plan


def agree(known: list[Entry], team: Axis, pipeline: Axis | None) -> Plan:
    """Every rank of `team` calls this. Whatever is wrong on one of them raises on all."""
    with failing_together(team):
        _require_unique(known)
        for axis in (axis for entry in known for axis in entry.spread.split_axes):
            if not axis.rank_set <= team.rank_set:
                raise ValueError(
                    "A parameter is sharded over ranks outside group=, which must hold all of it"
                )
    with failing_together(team):
        entries, piece_counts = _follow_marks([replace(entry) for entry in known])
    with failing_together(team):
        if pipeline is not None:
            _require_distinct_stages(entries, pipeline)
    own = [_describe(entry, piece_counts[entry]) for entry in entries]
    parameters: dict[str, Parameter] = {}
    holders: Counter[str] = Counter()
    for described, indices in distinct(own, team):
        for parameter in described:
            first = parameters.setdefault(parameter.name, parameter)
            if first.shape != parameter.shape:
                raise ValueError(
                    f"{first.name} has shape {first.shape} on one rank and {parameter.shape} on another. "
                    "Mark pieces with gradmeter.mark_sharded, and give stages their own names."
                )
            parameters[first.name] = first._replace(is_split=first.is_split or parameter.is_split)
            holders[parameter.name] += len(indices)
    held = {entry.name: entry for entry in entries}
    ordered = [held.get(name) for name in parameters]
    return Plan(
        team,
        pipeline,
        entries[0].weights().device if entries else torch.device("cpu"),
        list(parameters.values()),
        ordered,
        [piece_counts[entry] if entry else 0 for entry in ordered],
        [holders[name] for name in parameters],
        known,
    )


def _describe(entry: Entry, piece_count: int) -> Parameter:
    held = entry.parameter
    shape, layout = entry.place.shape, str(entry.spread)
    is_split = piece_count > 1
    return Parameter(
        entry.name, shape, held.dtype, layout, held.requires_grad, orientation_of(entry), is_split
    )


def _require_unique(entries: list[Entry]) -> None:
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ValueError(NAME_CLASH.format(where="chunk of the model", name=name))


def _require_distinct_stages(entries: list[Entry], pipeline: Axis) -> None:
    own = [
        entry.name
        for entry in entries
        if not any(axis.crosses(pipeline) for axis in (*entry.spread.axes, *entry.spread.copied))
    ]
    for name, count in Counter(name for names in gather(own, pipeline) for name in names).items():
        if count > 1:
            raise ValueError(NAME_CLASH.format(where="pipeline stage", name=name))


def _follow_marks(entries: list[Entry]) -> tuple[list[Entry], dict[Entry, int]]:
    """Puts marked pieces in their places, and gives marked copies one name. Also counts each one's pieces."""
    entries = [entry for entry in entries if entry.spread.is_member]
    piece_counts = {entry: entry.spread.piece_count for entry in entries}
    marks = sorted(((mark, e) for e in entries for mark in marks_of(e.parameter)), key=lambda x: x[0].serial)
    by_axis: dict[Axis, list[tuple[int | None, Entry]]] = {}
    for mark, entry in marks:
        by_axis.setdefault(mark.axis, []).append((mark.dim, entry))
    problem = None
    for axis, marked in by_axis.items():
        copies = [entry for dim, entry in marked if dim is None]
        sizes = {entry.name: entry.place.shape[dim] for dim, entry in marked if dim is not None}
        everyone = gather(([entry.name for entry in copies], sizes), axis)
        if any(len(names) != len(copies) for names, _ in everyone):
            problem = "The ranks of a group gave different numbers of parameters to mark_replicated"
        for entry, name in zip(copies, everyone[axis.ranks.index(min(axis.ranks))][0]):
            entry.name = name
        for dim, entry in marked:
            if dim is not None:
                # Experts that have a name of their own on each rank are whole tensors there.
                found = [others.get(entry.name) for _, others in everyone]
                offset, size = (sum(filter(None, part)) for part in (found[: axis.index], found))
                entry.place = entry.place.within(dim, offset, size)
                entry.marked += ((dim, offset, size),)
                piece_counts[entry] = piece_counts[entry] // axis.size * (axis.size - found.count(None))
    if problem:  # Raised last, since other ranks are waiting in the groups still to come.
        raise ValueError(problem)
    return entries, piece_counts
