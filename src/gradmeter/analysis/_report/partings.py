"""Several runs in one report: what to call them, and where each parts from the first."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._catalog import LOSS, counted
from .._compare import WHOLE, compare
from .._recording import Recording


class Parting(NamedTuple):
    step: int | None
    message: str


def run_names(recordings: Sequence[Recording]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    paths = [recording.reader.path.resolve().parts for recording in recordings]
    for length in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*parts[-length:])) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{recording.name} ({number})" for number, recording in enumerate(recordings, 1)]


def parting(a: Recording, b: Recording, names: tuple[str, str], tolerance: float) -> Parting:
    try:
        result = compare(a, b, tolerance)
    except ValueError as error:  # They have no step or key in common, and can still be plotted together.
        return Parting(None, f"{names[1]} can't be compared with {names[0]}. {error}.")
    if not result.parted:
        agreed = counted(result.steps, "step")
        return Parting(None, f"{names[1]} agrees with {names[0]} within {tolerance:g} over {agreed}.")
    step = result.parted[0].step
    layers = [own.name for own in result.parted if own.name != WHOLE]
    if len(layers) > 1:
        where = f"{len(layers):,} of {counted(len(result.shared), 'parameter')}"
    else:
        where = layers[0] if layers else "the loss" if result.key == LOSS else "the gradient norm"
    factor = f", by a constant factor of {result.factor:.4g}" if layers and result.factor else ""
    before = (
        f"They agree within {tolerance:g} for {counted(result.steps, 'step')} before it."
        if result.steps
        else "That is the first step that both have."
    )
    return Parting(step, f"{names[1]} parts from {names[0]} at step {step:,}, in {where}{factor}. {before}")
