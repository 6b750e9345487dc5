"""Decides which steps of each launch belong to a run's history, and says which do not."""

import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .launch import Launch

_LONGEST_FALSE_START = 10
_MOST_REMARKS = 3


class Part(NamedTuple):
    """A launch's steps from `first` up to, but not including, `end`."""

    launch: Launch
    first: int
    end: int


def parts_of(launches: Sequence[Launch]) -> list[Part]:
    """Each launch replaces the earlier ones from its first step on."""
    parts: list[Part] = []
    for launch in launches:
        if launch.first_step is None:
            continue
        first = launch.first_step
        if first == 1 and parts:
            first = _after_false_start(launch, max(part.launch.extents[-1].last_step for part in parts))
        parts = [
            *(part._replace(end=min(part.end, first)) for part in parts),
            Part(launch, first, sys.maxsize),
        ]
    return parts


def remarks_on(parts: Sequence[Part]) -> list[str]:
    """A sentence for each launch that has steps out of sight, with the command that shows them."""
    remarks = []
    for launch, first, end in parts:
        lowest, highest = launch.extents[0].first_step, launch.extents[-1].last_step
        command = f"gradmeter diagnose {shlex.quote(str(launch.path))}"
        if highest >= end:
            steps = _steps(max(end, lowest), highest)
            remarks.append(f"A later launch replaced {steps}. To see what happened in them, run: {command}")
        elif lowest < first:
            remarks.append(
                f"Steps taken before a checkpoint was loaded are left out. To see them, run: {command}"
            )
    if (more := len(remarks) - _MOST_REMARKS) > 1:
        return [f"Steps of {more} earlier launches are out of sight too.", *remarks[-_MOST_REMARKS:]]
    return remarks


def _steps(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def _after_false_start(launch: Launch, reached: int) -> int:
    """The step at which a launch that counts from 1 resumes a run that had `reached` some step; else 1.

    Loading torch's distributed checkpoints steps a fresh optimizer once, and some scripts take a few steps to
    warm up. The count then jumps to the checkpoint's, and what came before the jump replaces nothing.
    """
    batches = [launch.read(extent) for extent in launch.extents[: _LONGEST_FALSE_START + 2]]
    steps = np.unique(np.concatenate([batch.steps for batch in batches]))[: _LONGEST_FALSE_START + 2]
    is_dummy = batches[0].between(1, 2).series("grad/norm")[1].tolist() == [0]
    if is_dummy and len(steps) == 1:
        return sys.maxsize
    gaps = np.diff(steps)
    # A gap is a jump if the next is smaller; a sink that writes every Nth step has gaps all along.
    for gap, step, spacing in zip(
        gaps, steps[1:], [*gaps[1:], 1 if is_dummy and len(gaps) == 1 else sys.maxsize]
    ):
        if gap > spacing and step - spacing <= reached:
            return int(step)
    return 1
