"""Batches of steps as checksummed Arrow IPC messages."""

import io
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .files import END_OF_STREAM

SCHEMA = pa.schema([("key", pa.string()), ("step", pa.list_(pa.int64())), ("value", pa.list_(pa.float64()))])
HEADER: bytes = SCHEMA.serialize().to_pybytes()

Notes = dict[bytes, bytes]

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class Batch(NamedTuple):
    """Some steps of a run. Key `i` owns `offsets[i]:offsets[i + 1]` of `steps` and `values`."""

    keys: tuple[str, ...]
    offsets: np.ndarray
    steps: np.ndarray
    values: np.ndarray

    def before(self, step: int) -> "Batch":
        keep = self.steps < step
        kept_before = np.concatenate([[0], np.cumsum(keep)])
        return Batch(self.keys, kept_before[self.offsets], self.steps[keep], self.values[keep])


def encode(
    keys: Sequence[str], offsets: np.ndarray, steps: np.ndarray, values: np.ndarray, notes: Notes
) -> bytes:
    """The message for a `Batch`, without the schema before it and the end marker after it."""
    lists = (pa.ListArray.from_arrays(offsets, column) for column in (steps, values))
    batch = pa.record_batch([pa.array(keys, pa.string()), *lists], schema=SCHEMA)
    stream = io.BytesIO()
    with pa.ipc.new_stream(stream, SCHEMA, options=_WRITE_OPTIONS) as writer:
        writer.write_batch(batch, custom_metadata={**notes, b"crc32": _checksum(batch, notes)})
    return stream.getvalue()[len(HEADER) : -len(END_OF_STREAM)]


def decode(message: bytes) -> tuple[Batch, Notes] | None:
    """The batch in `message` with its notes, or None unless it passes its checksum."""
    try:
        batch, metadata = _open(message).read_next_batch_with_custom_metadata()
        batch.validate(full=True)
        notes = dict(metadata or {})
        if notes.get(b"crc32") != _checksum(batch, notes):
            return None
    except Exception:  # Damage shows as many kinds of error, from Arrow and from NumPy.
        return None
    return _unpack(_key_names(*_key_bytes(batch.column(0))), batch), notes


def decode_again(message: bytes, keys: tuple[str, ...]) -> Batch:
    """The batch in a message that `decode` has passed before."""
    return _unpack(keys, _open(message).read_next_batch())


def is_header(message: bytes) -> bool:
    try:
        return pa.ipc.open_stream(pa.BufferReader(message)).schema == SCHEMA
    except (pa.ArrowException, OSError):
        return False


def _open(message: bytes) -> pa.RecordBatchStreamReader:
    return pa.ipc.open_stream(pa.BufferReader(HEADER + message), options=_READ_OPTIONS)


def _unpack(keys: tuple[str, ...], batch: pa.RecordBatch) -> Batch:
    steps, values = batch.column(1), batch.column(2)
    return Batch(keys, steps.offsets.to_numpy(), steps.values.to_numpy(), values.values.to_numpy())


def _checksum(batch: pa.RecordBatch, notes: Mapping[bytes, bytes]) -> bytes:
    """A CRC-32 of the batch's notes, offsets and values."""
    keys, steps, values = batch.columns
    parts = [
        *(name + b"=" + notes[name] for name in sorted(notes) if name != b"crc32"),
        *_key_bytes(keys),
        *(part.to_numpy() for column in (steps, values) for part in (column.offsets, column.values)),
    ]
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return b"%08x" % crc


def _key_bytes(keys: pa.StringArray) -> tuple[bytes, bytes]:
    """The keys' int32 offsets and their text, without Arrow's padding."""
    _, offsets, text = keys.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(keys) + 1)
    return bounds.tobytes(), text[: bounds[-1]].to_pybytes()


@lru_cache(maxsize=64)
def _key_names(offsets: bytes, text: bytes) -> tuple[str, ...]:
    """Cached so that batches with the same keys share one tuple."""
    bounds = np.frombuffer(offsets, np.int32).tolist()
    return tuple(text[start:end].decode() for start, end in pairwise(bounds))
