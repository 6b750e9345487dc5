"""The sink that writes a run folder."""

import os
from collections.abc import Sequence

from .._format.files import Description, local_path
from .._format.keys import Globs
from .._format.writer import Row, RunWriter
from ._sink import Sink


class Folder(Sink):
    """Writes the run folder that `gradmeter.load` and the commands read. An existing run is continued."""

    _patience = 2.0
    _is_local = True

    def __init__(self, path: str | os.PathLike[str], *, every: int = 1, keys: Globs | None = None) -> None:
        super().__init__(every=every, keys=keys)
        if not os.fspath(path):
            raise ValueError("The run folder's path is empty")
        self._path = local_path(path).absolute()

    def __repr__(self) -> str:
        return f"Folder({str(self._path)!r})"

    def _open(self, description: Description) -> None:
        self._writer = RunWriter(self._path, description)

    def _describe(self, description: Description) -> None:
        self._writer.describe(description)

    def _begin(self, step: int) -> None:
        if step == 1 and self._writer.has_earlier_steps:
            self._notice(
                "already holds a run, and this meter counts from step 1, "
                "so readers will see its steps in place of "
                "the earlier ones. To resume, load the meter's state_dict or pass step= to attach. For a new "
                "run, use a new folder. The earlier steps stay in their launch's file"
            )

    def _write(self, rows: Sequence[Row]) -> None:
        try:
            self._writer.write(rows)
        finally:
            if self._writer.was_deleted:
                self._notice("was deleted or moved while the run went on. The later steps go into a new one")

    def _close(self) -> None:
        self._writer.close()
