"""The sink that writes a run folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from .._format.files import Description
from .._format.keys import Globs
from .._format.writer import Row, RunWriter
from ._sink import Sink


class Folder(Sink):
    """Writes the run folder that `gradmeter.load` and the commands read. An existing run is continued."""

    _patience = 2.0

    def __init__(self, path: str | os.PathLike[str], *, every: int = 1, keys: Globs | None = None) -> None:
        super().__init__(every=every, keys=keys)
        if not os.fspath(path):
            raise ValueError("The run folder's path is empty")
        self._path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"Folder({str(self._path)!r})"

    def _open(self, description: Description) -> None:
        self._writer = RunWriter(self._path, description)

    def _describe(self, description: Description) -> None:
        self._writer.describe(description)

    def _write(self, rows: Sequence[Row]) -> None:
        self._writer.write(rows)

    def _close(self) -> None:
        self._writer.close()
