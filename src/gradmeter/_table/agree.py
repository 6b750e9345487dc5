"""The set-up collectives that turn each rank's parameters into one table."""

from collections import Counter
from dataclasses import replace

from .._collectives import distinct, failing_together, gather
from .._layout.axis import Axis
from .._layout.orientation import orientation_of
from .._layout.params import NAME_CLASH, LocalParam
from .table import Parameter, ParamTable


def agree(known: list[LocalParam], world: Axis, pipeline: Axis | None) -> ParamTable:
    """Every rank of `world` calls this. Whatever is wrong on one of them raises on all."""
    with failing_together(world):
        _require_unique(known)
        for axis in (axis for param in known for axis in param.sharding.split_axes):
            if not axis.rank_set <= world.rank_set:
                raise ValueError(
                    "A parameter is sharded over ranks outside group=, which must hold all of it"
                )
    params = [replace(param) for param in known if param.sharding.is_member]
    with failing_together(world):
        _follow_marks(params)
    with failing_together(world):
        if pipeline is not None:
            _require_distinct_stages(params, pipeline)
    parameters: dict[str, Parameter] = {}
    for described, _ in distinct(list(map(_describe, params)), world):
        for parameter in described:
            first = parameters.setdefault(parameter.name, parameter)
            if first.shape != parameter.shape:
                raise ValueError(
                    f"{first.name} has shape {first.shape} on one rank and {parameter.shape} on another. "
                    "Mark shards with gradmeter.mark_sharded, and give stages their own names."
                )
    held = {param.name: param for param in params}
    return ParamTable(world, pipeline, list(parameters.values()), list(map(held.get, parameters)), known)


def _describe(param: LocalParam) -> Parameter:
    held, shape, layout = param.parameter, param.region.shape, str(param.sharding)
    return Parameter(param.name, shape, held.dtype, layout, held.requires_grad, orientation_of(param))


def _require_unique(params: list[LocalParam]) -> None:
    for name, count in Counter(param.name for param in params).items():
        if count > 1:
            raise ValueError(NAME_CLASH.format(where="chunk of the model", name=name))


def _require_distinct_stages(params: list[LocalParam], pipeline: Axis) -> None:
    own = [
        param.name
        for param in params
        if not any(axis.crosses(pipeline) for axis in (*param.sharding.axes, *param.sharding.replicated))
    ]
    for name, count in Counter(name for names in gather(own, pipeline) for name in names).items():
        if count > 1:
            raise ValueError(NAME_CLASH.format(where="pipeline stage", name=name))


def _follow_marks(params: list[LocalParam]) -> None:
    """Moves marked shards to their regions of the whole, and gives marked replicas one name."""
    marks = [(mark, param) for param in params for mark in param.marks()]
    by_axis: dict[Axis, list[tuple[int | None, LocalParam]]] = {}
    for mark, param in sorted(marks, key=lambda pair: pair[0].serial):
        by_axis.setdefault(mark.axis, []).append((mark.dim, param))
    problem = None
    for axis, marked in by_axis.items():
        replicas = [param for dim, param in marked if dim is None]
        shards = [(dim, param) for dim, param in marked if dim is not None]
        own_sizes = {param.name: param.region.shape[dim] for dim, param in shards}
        names, sizes = zip(*gather(([param.name for param in replicas], own_sizes), axis))
        if any(len(others) != len(replicas) for others in names):
            problem = "The ranks of a group gave different numbers of parameters to mark_replicated"
        for param, name in zip(replicas, names[axis.ranks.index(min(axis.ranks))]):
            param.name = name
        for dim, param in shards:
            lengths = [others.get(param.name, 0) for others in sizes]
            offset, size = sum(lengths[: axis.index]), sum(lengths)
            param.region = param.region.within(dim, offset, size)
            param.marked += ((dim, offset, size),)
            param.marked_ranks += ((axis, sum(param.name in others for others in sizes)),)
    if problem:  # Raised last, since other ranks are waiting in the groups still to come.
        raise ValueError(problem)
