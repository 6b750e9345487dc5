"""Reads a run folder: its launches, joined into one history."""

import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from .batch import Batch
from .files import Description, launch_paths
from .launch import Cache, Extent, Launch
from .manifest import read_manifest


class Reader(Protocol):
    """A run's numbers, from a run folder or from another tool's log."""

    path: Path

    @property
    def description(self) -> Description: ...

    @property
    def files(self) -> list[Path]: ...

    @property
    def remarks(self) -> list[str]:
        """Sentences on how the run was read, for the commands to print."""

    def refresh(self) -> None: ...

    def step_range(self) -> tuple[int, int] | None: ...

    def keys(self) -> list[str]: ...

    def batches(
        self, wanted: Callable[[tuple[str, ...]], bool] | None = None, first: int = 0, last: int = sys.maxsize
    ) -> Iterator[Batch]: ...


class RunReader:
    """Streams a run in step order, in bounded memory. `path` is a run folder or one launch's file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = read_manifest(self.path) if self.path.is_dir() else None
        self._launches: dict[Path, Launch] = {}
        self._cache = Cache()
        self.refresh()

    def refresh(self) -> None:
        """Takes in what has been written since the last call."""
        paths = launch_paths(self.path).values() if self.path.is_dir() else [self.path]
        self._launches = {path: self._launches.get(path) or Launch(path, self._cache) for path in paths}
        for launch in self._launches.values():
            launch.refresh()

    @property
    def description(self) -> Description:
        """The newest description of the run: parameters, ranks and options."""
        known = [launch.description for launch in self._launches.values() if launch.description]
        return known[-1] if known else self._manifest or {}

    @property
    def files(self) -> list[Path]:
        return list(self._launches)

    @property
    def remarks(self) -> list[str]:
        """Says which steps a later launch has put out of sight, and how to see them."""
        remarks = []
        for launch, end in self._ends():
            if launch.extents and (last := launch.extents[-1].last_step) >= end:
                first = max(end, launch.extents[0].first_step)
                steps = f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
                remarks.append(
                    f"{steps} of an earlier launch {'was' if first == last else 'were'} replaced by a "
                    "later one. "
                    f"To see why, run: gradmeter diagnose {shlex.quote(str(launch.path))}"
                )
        return remarks

    def step_range(self) -> tuple[int, int] | None:
        """The first and last step, or None before any is written."""
        visible = list(self._visible())
        if not visible:
            return None
        return visible[0][1].first_step, visible[-1][1].last_step

    def keys(self) -> list[str]:
        """Every key with a value, in order of first appearance."""
        found: dict[str, None] = {}
        seen = set()
        for launch, extent, end in self._visible():
            if extent.last_step >= end:
                batch = launch.read(extent).before(end)
                counts = batch.offsets[1:] - batch.offsets[:-1]
                found.update((key, None) for key, count in zip(batch.keys, counts) if count)
            elif id(extent.keys) not in seen:
                seen.add(id(extent.keys))
                found.update(dict.fromkeys(extent.keys))
        return list(found)

    def batches(
        self,
        wanted: Callable[[tuple[str, ...]], bool] | None = None,
        first: int = 0,
        last: int = sys.maxsize,
    ) -> Iterator[Batch]:
        """The batches that touch steps `first..last` and whose keys pass `wanted`. No step spans two."""
        for launch, extent, end in self._visible():
            if (
                extent.last_step >= first
                and extent.first_step <= last
                and (not wanted or wanted(extent.keys))
            ):
                batch = launch.read(extent)
                yield batch if extent.last_step < end else batch.before(end)

    def _visible(self) -> Iterator[tuple[Launch, Extent, int]]:
        """Each batch that counts, with the step from which a later launch replaces it."""
        for launch, end in self._ends():
            yield from ((launch, extent, end) for extent in launch.extents if extent.first_step < end)

    def _ends(self) -> Iterator[tuple[Launch, int]]:
        launches = list(self._launches.values())
        for number, launch in enumerate(launches):
            starts = (later.first_step for later in launches[number + 1 :] if later.first_step is not None)
            yield launch, min(starts, default=sys.maxsize)
