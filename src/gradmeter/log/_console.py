"""The sink that prints."""

import os
import stat
import sys
from collections.abc import Sequence
from typing import TextIO

from .._format.keys import Globs
from .._format.writer import Row
from .._printable import printable
from ._sink import Sink, keep_keys


class Console(Sink):
    """Prints a line for a step: the whole model's keys, or those that `keys` picks."""

    def __init__(self, *, every: int = 1, keys: Globs | None = None) -> None:
        super().__init__(every=every, keys=keys)

    def _select(self, row: Row) -> Row:
        return keep_keys(row, self._metrics.is_whole_model) if self._keys is None else super()._select(row)

    def _write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            numbers = (f"{printable(key)} {value:.5g}" for key, value in row.as_dict().items())
            _print("  ".join([f"step {row.step}", *numbers]) + "\n")


def _print(line: str) -> None:
    if not _is_pipe(sys.stdout):
        print(line, end="", flush=True)
        return
    # Past Python's buffer. Text left there by a closed pipe changes the exit status, and a thread that a full
    # pipe has stopped inside it makes the interpreter abort at exit.
    rest = memoryview(line.encode(sys.stdout.encoding, "backslashreplace"))
    while rest:
        rest = rest[os.write(sys.stdout.fileno(), rest) :]


def _is_pipe(stream: TextIO) -> bool:
    """Whether it is the process's own output, and a pipe or a socket."""
    if stream is None or stream is not sys.__stdout__:
        return False
    mode = os.fstat(stream.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
