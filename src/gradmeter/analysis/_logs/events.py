"""Reads the scalars of TensorBoard event files."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from ..._extras import require
from .columns import Collector, Columns, LogError

STEP = "step"
"""The field that holds each event's own step."""

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_FLOATS = (1, 2)
"""TensorBoard's numbers for float32 and float64."""


def is_event_file(path: Path, head: bytes) -> bool:
    """It starts with a record's length. The record names the format, unless the file has been trimmed."""
    return b"\0\0" in head[:_LENGTH_BYTES] and (b"brain.Event:" in head or "tfevents" in path.name)


def read_events(paths: Sequence[Path]) -> Columns:
    try:
        event_type = require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
    except ModuleNotFoundError as error:
        raise LogError(f"is a TensorBoard event file. {error}") from None
    to_array = require("tensorboard.util.tensor_util", "tensorboard").make_ndarray
    decode_error = require("google.protobuf.message", "tensorboard").DecodeError
    collector, rows = Collector(), count()
    for path in paths:
        try:
            for event in map(event_type.FromString, _records(path)):
                for value in event.summary.value:
                    names = STEP, f"{value.tag} (logged)" if value.tag == STEP else value.tag
                    if value.HasField("simple_value"):
                        collector.add([next(rows)], names, (event.step, value.simple_value))
                    elif value.tensor.dtype in _FLOATS and not value.tensor.tensor_shape.dim:
                        collector.add([next(rows)], names, (event.step, float(to_array(value.tensor))))
        except (decode_error, EOFError):
            warnings.warn(f"{path} is cut short or damaged. The events before that were read.", stacklevel=2)
    return collector.columns()


def _records(path: Path) -> Iterator[bytes]:
    """Without their checksums, which TensorBoard's own reader works out in Python at about 1 MB a second."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_LENGTH_BYTES + _CHECKSUM_BYTES):
            length = int.from_bytes(header[:_LENGTH_BYTES], "little")
            if length + _CHECKSUM_BYTES > size - file.tell():
                raise EOFError
            yield file.read(length + _CHECKSUM_BYTES)[:length]
