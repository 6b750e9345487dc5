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
    """A batch as it was read, with its metadata and the offset at which it ends."""

    records: pa.RecordBatch
    notes: Notes
    end: int


class KeyLists:
    """The lists of keys that a launch has named, which its compact batches refer to."""

    def __init__(self) -> None:
        self._lists: dict[bytes, pa.StringArray] = {}

    def expand(self, records: pa.RecordBatch, notes: Notes) -> pa.RecordBatch | None:
        """The batch with a row for each key. None if the batches that had its keys were lost."""
        if b"names_keys" in notes:
            self._lists[notes[b"names_keys"]] = records["key"]
        if b"keys" not in notes:
            return records
        if (keys := self._lists.get(notes[b"keys"])) is None:
            return None
        steps = records["step"].values.to_numpy()
        offsets = np.arange(len(keys) + 1) * len(steps)
        columns = _array(np.tile(steps, len(keys)), pa.int64()), records["value"].values
        return pa.record_batch([keys, *(_lists(offsets, column) for column in columns)], schema=SCHEMA)


def encode(batch: Batch, notes: Notes) -> bytes:
    """The message for a batch, without the schema before it and the end marker after it.

    If `notes` refer to `keys`, every key has the same steps, and the batch is stored in one row without them.
    """
    steps, values = _array(batch.steps, pa.int64()), _array(batch.values, pa.float64())
    if b"keys" in notes:
        count = batch.offsets[1]
        columns = (
            _strings([""]),
            _lists([0, count], _array(batch.steps[:count], pa.int64())),
            _lists([0, len(values)], values),
        )
    else:
        columns = _strings(batch.keys), _lists(batch.offsets, steps), _lists(batch.offsets, values)
    records = pa.record_batch(list(columns), schema=SCHEMA)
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


def decode(data: bytes, key_lists: KeyLists) -> Batch:
    """Messages that `checked` has passed before, as one batch."""
    stream = pa.ipc.open_stream(pa.BufferReader(HEADER + data), options=_READ_OPTIONS)
    found = stream.iter_batches_with_custom_metadata()
    return join([key_lists.expand(records, dict(notes.items())) for records, notes in found])


def is_header(message: bytes) -> bool:
    try:
        return pa.ipc.open_stream(pa.BufferReader(message)).schema == SCHEMA
    except (pa.ArrowException, OSError):
        return False


def _array(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    """From its memory, since `pa.array` imports pandas, which can take seconds on a busy machine."""
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


def _lists(offsets: Sequence[int] | np.ndarray, items: pa.Array) -> pa.Array:
    buffers = [None, pa.py_buffer(np.array(offsets, np.int32))]
    return pa.Array.from_buffers(pa.list_(items.type), len(offsets) - 1, buffers, children=[items])


def _strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(texts), [None, *map(pa.py_buffer, (offsets, b"".join(encoded)))]
    )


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
