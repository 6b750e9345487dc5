"""The sink that writes JSON Lines."""

import json
import math
import os
from collections.abc import Sequence

from .._format.files import Description, is_still_at, local_path
from .._format.keys import Globs
from .._format.writer import Row
from ._sink import Sink


class Jsonl(Sink):
    """Appends a line `{"step": 1, "grad/norm": ...}` for each step.

    JSON has only finite numbers, so the others are the strings "NaN", "Infinity" and "-Infinity".
    """

    _is_local = True

    def __init__(self, path: str | os.PathLike[str], *, every: int = 1, keys: Globs | None = None) -> None:
        super().__init__(every=every, keys=keys)
        self._path = local_path(path).absolute()

    def __repr__(self) -> str:
        return f"Jsonl({str(self._path)!r})"

    def _open(self, description: Description) -> None:
        self._open_file()

    def _open_file(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("ab")
        if self._path.is_file() and self._file.tell():
            with self._path.open("rb") as earlier:
                earlier.seek(-1, os.SEEK_END)
                if earlier.read() != b"\n":  # A killed job left half a line, which must not spoil the next.
                    self._file.write(b"\n")

    def _write(self, rows: Sequence[Row]) -> None:
        if not is_still_at(self._file, self._path):
            self._notice("was deleted or moved while the run went on. The later steps go into a new file")
            earlier = self._file
            self._open_file()
            earlier.close()
        for row in rows:
            values = {key: x if math.isfinite(x) else json.dumps(x) for key, x in row.as_dict().items()}
            values.pop("step", None)
            self._file.write(json.dumps({"step": row.step, **values}).encode() + b"\n")
        self._file.flush()

    def _close(self) -> None:
        self._file.close()
