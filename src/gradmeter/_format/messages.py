"""Batches of steps as checksummed Arrow IPC messages."""

import io
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .batch import Batch
from .files import END_OF_STREAM

SCHEMA = pa.schema([("key", pa.string()), ("step", pa.list_(pa.int64())), ("value", pa.list_(pa.float64()))])
HEADER: bytes = SCHEMA.serialize().to_pybytes()

Notes = dict[bytes, bytes]

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class Message(NamedTuple):
    records: pa.RecordBatch
    notes: Notes
    end: int


def encode(batch: Batch, notes: Notes) -> bytes:
    """The message for a batch, without the schema before it and the end marker after it."""
    lists = (pa.ListArray.from_arrays(batch.offsets, column) for column in (batch.steps, batch.values))
    records = pa.record_batch([pa.array(batch.keys, pa.string()), *lists], schema=SCHEMA)
    stream = io.BytesIO()
    with pa.ipc.new_stream(stream, SCHEMA, options=_WRITE_OPTIONS) as writer:
        writer.write_batch(records, custom_metadata={**notes, b"crc32": _checksum(records, notes)})
    return stream.getvalue()[len(HEADER) : -len(END_OF_STREAM)]


def checked(data: bytes) -> Iterator[Message]:
    """The messages with which `data` starts, up to the first that is cut short or fails its checksum."""
    source = pa.BufferReader(HEADER + data)
    stream = pa.ipc.open_stream(source, options=_READ_OPTIONS)
    while True:
        try:
            records, metadata = stream.read_next_batch_with_custom_metadata()
            records.validate(full=True)
            notes = dict(metadata.items())
            if notes[b"crc32"] != _checksum(records, notes):
                return
        except Exception:  # Damage shows as many kinds of error.
            return
        yield Message(records, notes, source.tell() - len(HEADER))


def join(records: Sequence[pa.RecordBatch]) -> Batch:
    """As one batch, whose keys are in order of first appearance."""
    whole = (
        records[0] if len(records) == 1 else pa.Table.from_batches(records).combine_chunks().to_batches()[0]
    )
    names, steps, values = whole.columns
    offsets, columns = steps.offsets.to_numpy(), (steps.values.to_numpy(), values.values.to_numpy())
    if len(records) == 1:
        return Batch(_key_names(names), offsets, *columns)
    numbered = names.dictionary_encode()
    owners = np.repeat(numbered.indices.to_numpy(), np.diff(offsets))
    return Batch.sorted(_key_names(numbered.dictionary), owners, *columns)


def decode(data: bytes) -> Batch:
    """Messages that `checked` has passed before, as one batch."""
    stream = pa.ipc.open_stream(pa.BufferReader(HEADER + data), options=_READ_OPTIONS)
    return join(stream.read_all().to_batches())


def is_header(message: bytes) -> bool:
    try:
        return pa.ipc.open_stream(pa.BufferReader(message)).schema == SCHEMA
    except (pa.ArrowException, OSError):
        return False


def _checksum(records: pa.RecordBatch, notes: Notes) -> bytes:
    """A CRC-32 of the batch's notes, offsets and values."""
    crc = zlib.crc32(b"".join(name + b"=" + notes[name] for name in sorted(notes) if name != b"crc32"))
    for number, width in enumerate((1, 8, 8)):
        for part in _memory(records.column(number), width):
            crc = zlib.crc32(part, crc)
    return b"%08x" % crc


def _memory(column: pa.Array, width: int) -> tuple[memoryview, memoryview]:
    """A column's int32 offsets, and its items of `width` bytes, without Arrow's padding."""
    _, offsets, *_, items = column.buffers()
    bounds = memoryview(offsets)[: 4 * (len(column) + 1)]
    return bounds, memoryview(items or b"")[: width * bounds.cast("i")[-1]]


def _key_names(keys: pa.StringArray) -> tuple[str, ...]:
    return _decoded(*map(bytes, _memory(keys, 1)))


@lru_cache(maxsize=64)
def _decoded(offsets: bytes, text: bytes) -> tuple[str, ...]:
    """Cached so that batches with the same keys share one tuple."""
    return tuple(text[start:end].decode() for start, end in pairwise(memoryview(offsets).cast("i")))
