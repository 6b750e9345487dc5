"""The sink that prints."""

from collections.abc import Sequence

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
            print("  ".join([f"step {row.step}", *numbers]) + "\n", end="", flush=True)
