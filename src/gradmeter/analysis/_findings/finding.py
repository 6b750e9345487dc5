"""What a finding is, and the wording that the kinds share."""

import math
from collections.abc import Sequence
from typing import Literal, TypedDict

import numpy as np

from .._catalog import WORKER_NORMS, Catalog

Severity = Literal["failure", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("failure", "warning", "note")

KINDS = (
    "diverged",
    "nonfinite",
    "no_gradient",
    "zero_lr",
    "not_optimized",
    "not_zeroed",
    "same_data",
    "state_reset",
    "eval_mode",
    "stalled",
    "spike",
    "loss_spike",
    "drift",
    "skipping",
    "attention_growth",
    "activation_growth",
    "growth",
    "odd_worker",
    "dead",
    "idle_experts",
    "under_eps",
    "rank_collapse",
    "lost_updates",
    "update_ratio",
    "always_clipped",
)
"""The most urgent first."""
SUDDEN = ("spike", "loss_spike", "nonfinite", "skipping")

TRACKERS = {
    "same_data": "gradmeter.track.Noise(batch_size)",
    "update_ratio": "gradmeter.track.Stats()",
    "lost_updates": "gradmeter.track.Stats()",
    "rank_collapse": 'gradmeter.track.MatrixNorms(metrics="all")',
    "odd_worker": "gradmeter.track.Noise(batch_size)",
    "drift": "gradmeter.track.Drift()",
    "attention_growth": "gradmeter.track.Attention()",
    "activation_growth": "gradmeter.track.Activations()",
    "idle_experts": "gradmeter.track.Router()",
    "under_eps": "gradmeter.track.Adam()",
}


class Finding(TypedDict):
    """One event in a run. docs/findings.md describes the fields."""

    kind: str
    step: int
    parameter: str | None
    rank: int | None
    evidence: dict[str, float]
    message: str
    severity: Severity


def finding(
    kind: str,
    severity: Severity,
    span: tuple[int, int],
    sentences: Sequence[str],
    parameter: str | None = None,
    rank: int | None = None,
    **evidence: float | np.number | None,
) -> Finding:
    """`span` is the event's first and last step. Evidence that is unknown or not finite is left out."""
    first, last = map(int, span)
    when = f"Step {first}" if first == last else f"Steps {first} to {last}"
    numbers = {
        name: np.asarray(value).item()
        for name, value in {"last_step": last, **evidence}.items()
        if value is not None and math.isfinite(value)
    }
    message = f"{when}: {' '.join(filter(None, sentences))}"
    return Finding(
        kind=kind,
        step=first,
        parameter=parameter,
        rank=rank,
        evidence=numbers,
        message=message,
        severity=severity,
    )


def times(ratio: float) -> str:
    """A ratio as people say it: 4.2, 41, 1,300."""
    if ratio >= 1e6 or ratio < 1:
        return f"{ratio:.2g}"
    return f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:,.0f}"


def listed(names: Sequence[str], most: int = 3) -> str:
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def layer_of(name: str) -> str:
    """The module that holds a weight and its bias. Any other parameter stands alone."""
    module, _, leaf = name.rpartition(".")
    return module if leaf in ("weight", "bias") else name


def largest_rise(before: np.ndarray, after: np.ndarray) -> tuple[int, float] | None:
    """The layer whose squared norm rose most, and its share of all the layers' rise."""
    before, after = (np.where(np.isfinite(norms), norms, 0) for norms in (before, after))
    unit = after.max(initial=0)
    rises = ((after / unit) ** 2 - (before / unit) ** 2).clip(min=0)
    return (int(rises.argmax()), float(rises.max() / rises.sum())) if rises.sum() > 0 else None


def worker_hint(catalog: Catalog) -> str:
    """What to turn on, for a step that has no workers' norms."""
    if catalog.ranks == 1 or catalog.is_foreign:
        return ""
    if WORKER_NORMS in catalog:
        return "Workers were not measured on this step: give Noise every=1 to name the rank."
    return f"To name the rank, add {TRACKERS['odd_worker']} to track=."
