"""A meter's `state_dict`: the same on every rank, and keyed by name so that any layout can load it."""

from collections.abc import Mapping
from typing import Any

from .. import _state
from .._plan import Plan
from .control import Control
from .tracking import Tracking

VERSION = 1


def save(step: int, plan: Plan, control: Control, tracking: Tracking) -> dict[str, Any]:
    clips = zip(control.clip_states, control.shares)
    return {
        "version": VERSION,
        "step": step,
        **_identity(plan, control),
        "clip": {
            str(number): _state.export(state, share.names) for number, (state, share) in enumerate(clips)
        },
        "skip": _state.export(control.skip_state, ()),
        "track": {
            name: _state.export(probe.state, probe.names) for name, probe in tracking.stateful().items()
        },
    }


def load(saved: Any, plan: Plan, control: Control, tracking: Tracking) -> int:
    """Returns the saved step. Nothing is changed until all of the state has been checked."""
    if not isinstance(saved, Mapping) or type(saved.get("version")) is not int or saved["version"] < 1:
        raise ValueError("This is not the state_dict of a gradmeter Meter")
    if saved["version"] > VERSION:
        raise ValueError(f"The state has format {saved['version']}; this gradmeter reads up to {VERSION}")
    if type(saved.get("step")) is not int or not 0 <= saved["step"] < 2**62:
        raise ValueError(f"The saved step should be a count, not {saved.get('step')!r}")
    _require_same(saved, _identity(plan, control))
    # A distributed checkpoint keeps no empty dict, so a part that is absent counts as empty.
    clips, tracks = (_part(saved, name) for name in ("clip", "track"))
    # A policy's state is made of norms. A negative one would turn gradients around.
    clip_states = [
        _state.restore(clips.get(str(number), {}), state, share.names, repr(policy), signed=False)
        for number, (policy, share, state) in enumerate(
            zip(control.policies, control.shares, control.clip_states)
        )
    ]
    skip_state = _state.restore(_part(saved, "skip"), control.skip_state, (), repr(control.rule))
    # Trackers only measure, so they may come and go between launches.
    probes = {name: probe for name, probe in tracking.stateful().items() if name in tracks}
    track_states = [_state.restore(tracks[name], p.state, p.names, name) for name, p in probes.items()]
    control.clip_states, control.skip_state = clip_states, skip_state
    for probe, state in zip(probes.values(), track_states):
        probe.state = state
    return saved["step"]


def _identity(plan: Plan, control: Control) -> dict[str, list[str]]:
    # Lists of strings, which a distributed checkpoint loads whole, whatever the loading meter expects.
    return {
        "parameters": sorted(f"{parameter.name} {list(parameter.shape)}" for parameter in plan.parameters),
        "policies": [type(policy).__name__ for policy in control.policies],
        "skip_rule": [type(control.rule).__name__] if control.rule else [],
    }


def _require_same(saved: Mapping[str, Any], own: dict[str, list[str]]) -> None:
    found = {name: saved.get(name, []) for name in own}
    for name, texts in found.items():
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"The saved {name!r} should be a list of strings")
    there, here = set(found["parameters"]), set(own["parameters"])
    if there != here:
        raise ValueError(
            f"The state is from another model. Only it has the parameters {sorted(there - here)[:3]}, "
            f"and only this model has {sorted(here - there)[:3]}."
        )
    for name, what in (("policies", "clip policy"), ("skip_rule", "skip rule")):
        if found[name] != own[name]:
            was, now = (", ".join(texts) or "none" for texts in (found[name], own[name]))
            raise ValueError(
                f"The state is from another {what}: it was saved with {was}, and this meter has {now}"
            )


def _part(saved: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    part = saved.get(name, {})
    if not isinstance(part, Mapping):
        raise ValueError(f"The saved {name!r} should be a dict, not a {type(part).__name__}")
    return part
