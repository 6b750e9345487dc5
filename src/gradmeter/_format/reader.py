"""Reads a run folder: its launches, joined into one history."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from . import files
from .batch import Batch
from .launch import Cache, Extent, Launch
from .manifest import read_manifest


class RunReader:
    """Streams a run in step order, in bounded memory. `path` is a run folder or one launch's file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise FileNotFoundError(f"There is no run folder at {self.path}")
        if self.path.is_file() and self.path not in files.launch_paths(self.path.parent).values():
            raise files.RunFolderError(f"{self.path} is a file, not a gradmeter run folder")
        self._manifest = read_manifest(self.path) if self.path.is_dir() else None
        self._launches: dict[Path, Launch] = {}
        self._cache = Cache()
        self.refresh()

    def refresh(self) -> None:
        """Takes in what has been written since the last call."""
        paths = files.launch_paths(self.path).values() if self.path.is_dir() else [self.path]
        self._launches = {path: self._launches.get(path) or Launch(path, self._cache) for path in paths}
        for launch in self._launches.values():
            launch.refresh()

    @property
    def description(self) -> files.Description:
        """The newest description of the run: parameters, ranks and options."""
        known = [launch.description for launch in self._launches.values() if launch.description]
        return known[-1] if known else self._manifest or {}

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
        launches = list(self._launches.values())
        for number, launch in enumerate(launches):
            starts = (later.first_step for later in launches[number + 1 :] if later.first_step is not None)
            end = min(starts, default=sys.maxsize)
            yield from ((launch, extent, end) for extent in launch.extents if extent.first_step < end)
