"""`attach`: checks the options on all ranks, and builds a meter."""

import os
from collections.abc import Iterable
from typing import Any

from .._collectives import distinct, failing_together
from .._layout import deepspeed
from .._layout.axis import Group, as_axis, whole_job
from .._layout.entries import Model, chunks_of
from ..clip._policy import Fixed, Limit, Policy
from ..log._delivery import Log, as_sinks
from ..skip import NonFinite
from ..track import Correlation, Noise
from ..track._tracker import Tracker
from .engine import Engine
from .meter import Meter, Options
from .optimizers import Optimizers
from .source import Source


def attach(
    model: Model,
    optimizer: Any = None,
    *,
    clip: Limit | Policy | Iterable[Limit | Policy] | None = None,
    skip: NonFinite | None = None,
    track: Tracker | Iterable[Tracker] = (),
    log: Log = None,
    pipeline: Group | None = None,
    scaler: Any = None,
    group: Group | None = None,
) -> Meter:
    """Measures, clips and logs the gradients from inside `optimizer.step()`.

    Every rank of `group` calls this with the same options, after the model is parallelised.

    Args:
        model: A module; or a list or a `{prefix: module}` dict of this rank's pipeline chunks; or a
            DeepSpeed engine, which needs no `optimizer`, and is measured inside `engine.step()`.
        optimizer: An optimizer, a wrapper of one, or a list. There is one norm over all of them.
        clip: A largest norm, a policy of `gradmeter.clip`, or a list of policies over separate parameters.
        skip: A rule of `gradmeter.skip`.
        track: Trackers of `gradmeter.track`.
        log: A run folder, a sink of `gradmeter.log`, a callable `(step, dict)`, or a list of these.
        pipeline: The process group or 1-D mesh whose ranks hold different stages.
        scaler: The `GradScaler`, if the loss is scaled.
        group: The ranks that train this model; all by default. The first of them writes the log.
    """
    team = whole_job() if group is None else as_axis(group, "group")
    with failing_together(team):
        stages = None if pipeline is None else as_axis(pipeline, "pipeline")
        if stages and not stages.rank_set <= team.rank_set:
            raise ValueError("pipeline has ranks that are not in group")
        options = checked_options(clip, skip, track)
        sinks = as_sinks(log)
        source = _source(model, optimizer, options, stages, scaler)
    own = {**options.describe(), "pipeline": stages and stages.size, "scaler": source.scaler is not None}
    (first, _), *others = distinct(own, team)
    for other, indices in others:
        name = next(name for name in own if first[name] != other[name])
        raise ValueError(
            f"All ranks must give attach the same options, but {name} is {first[name]} on rank "
            f"{team.ranks[0]} and {other[name]} on rank {team.ranks[indices[0]]}"
        )
    return Meter(source, options, sinks if team.index == 0 else [], team, stages)


def checked_options(clip: Any, skip: Any, track: Any) -> Options:
    return Options(_policies(clip), _skip_rule(skip), _trackers(track))


def _source(model: Any, optimizer: Any, options: Options, pipeline: object, scaler: Any) -> Source:
    if not deepspeed.is_engine(model):
        chunks = [chunk for _, chunk in chunks_of(model)]
        if any(map(deepspeed.is_engine, chunks)) or any(map(deepspeed.is_wrapper, _listed(optimizer))):
            raise TypeError(deepspeed.NEEDS_ENGINE)
        deepspeed.require_no_zero(parameter for chunk in chunks for parameter in chunk.parameters())
        return Optimizers(model, optimizer, scaler)
    for name, given in (("pipeline", pipeline), ("scaler", scaler)):
        if given is not None:
            raise ValueError(f"{name}= can't be used with a DeepSpeed engine: leave it out")
    for tracker in options.track:
        if isinstance(tracker, Noise | Correlation):
            raise ValueError(
                f"{type(tracker).__name__} needs each worker's own gradient, which a DeepSpeed engine does "
                "not show. Leave it out of track=, or train with DDP or FSDP2."
            )
    return Engine(model, _listed(optimizer), clips=bool(options.clip))


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _refuse_class(given: Any, argument: str) -> None:
    if isinstance(given, type):
        raise TypeError(f"{argument}= takes an instance, not a class: write {given.__name__}(...)")


def _policies(clip: Any) -> list[Policy]:
    for item in _listed(clip):
        _refuse_class(item, "clip")
        if not (isinstance(item, Policy) or callable(item) or hasattr(item, "__float__")):
            raise TypeError(
                f"clip= takes a number, a policy of gradmeter.clip or a list of them, not {item!r}"
            )
    return [item if isinstance(item, Policy) else Fixed(item) for item in _listed(clip)]


def _skip_rule(skip: Any) -> NonFinite | None:
    _refuse_class(skip, "skip")
    if not (skip is None or isinstance(skip, NonFinite)):
        raise TypeError(f"skip= takes gradmeter.skip.NonFinite() or gradmeter.skip.Outlier(), not {skip!r}")
    return skip


def _trackers(track: Any) -> list[Tracker]:
    for item in _listed(track):
        _refuse_class(item, "track")
        if not isinstance(item, Tracker):
            raise TypeError(f"track= takes trackers of gradmeter.track, not {item!r}")
    return [] if os.environ.get("GRADMETER_TRACK", "").strip() == "0" else _listed(track)
