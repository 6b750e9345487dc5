"""A meter's `state_dict`: the same on every rank, and keyed by name so that any layout can load it."""

from collections.abc import Mapping
from typing import Any

from .._table import ParamTable
from .control import Control
from .tracking import Tracking

VERSION = 1


def save(step: int, table: ParamTable, control: Control, tracking: Tracking) -> dict[str, Any]:
    return {
        "version": VERSION,
        "step": step,
        **_identity(table, control),
        "clip": {str(number): clipper.state.export() for number, clipper in enumerate(control.clippers)},
        "skip": control.skip_state.export(),
        "track": {name: state.export() for name, state in tracking.states().items()},
    }


def load(saved: Any, table: ParamTable, control: Control, tracking: Tracking) -> int:
    """Returns the saved step. Nothing is changed until all of the state has been checked."""
    if not isinstance(saved, Mapping) or type(saved.get("version")) is not int or saved["version"] < 1:
        raise ValueError("This is not the state_dict of a gradmeter Meter")
    if saved["version"] > VERSION:
        raise ValueError(f"The state has format {saved['version']}; this gradmeter reads up to {VERSION}")
    if type(saved.get("step")) is not int or not 0 <= saved["step"] < 2**62:
        raise ValueError(f"The saved step should be a count, not {saved.get('step')!r}")
    _require_same(saved, _identity(table, control))
    # A distributed checkpoint keeps no empty dict, so a part that is absent counts as empty.
    clips, tracks = (_part(saved, name) for name in ("clip", "track"))
    pairs = [(clipper.state, clips.get(str(number), {})) for number, clipper in enumerate(control.clippers)]
    pairs.append((control.skip_state, _part(saved, "skip")))
    # Trackers only measure, so they may come and go between launches.
    pairs += [(state, tracks[name]) for name, state in tracking.states().items() if name in tracks]
    for state, parsed in [(state, state.parse(part)) for state, part in pairs]:
        state.load(parsed)
    return saved["step"]


def _identity(table: ParamTable, control: Control) -> dict[str, list[str]]:
    # Lists of strings, which a distributed checkpoint loads whole, whatever the loading meter expects.
    return {
        "parameters": sorted(f"{parameter.name} {list(parameter.shape)}" for parameter in table.parameters),
        "policies": [type(clipper.policy).__name__ for clipper in control.clippers],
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
