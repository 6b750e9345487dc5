"""Reads one launch's file, which may be growing, cut short or damaged."""

import json
import warnings
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from . import files

_HEADER = files.SCHEMA.serialize().to_pybytes()
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_ALIGNMENT = 8  # Arrow starts every message at a multiple of this.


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


class Extent(NamedTuple):
    """Where a checked batch lies in its file, and what it holds."""

    start: int
    size: int
    keys: tuple[str, ...]
    first_step: int
    last_step: int
    crc: int
    """Of its bytes in the file, which is far quicker to check again than its contents."""


class Launch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.extents: list[Extent] = []
        self.first_step: int | None = None
        self.description: files.Description | None = None
        self._position = 0
        self._size = -1
        self._warned = False

    def refresh(self) -> None:
        """Checks and indexes what has been appended since the last call."""
        growing = files.is_in_use(self.path)
        size = self.path.stat().st_size
        if size == self._size:
            return
        self._size = size
        with self.path.open("rb") as file:
            for start in _message_starts(file, self._position, size):
                message = _read_message(file, start, size)
                if start == 0:  # The schema. It is fixed, so damage to it costs nothing.
                    self._position = len(message)
                if start == 0 or not self._index(message, start):
                    file.seek(start + _ALIGNMENT)
                    continue
                if start > self._position:
                    self._warn(f"is damaged at byte {self._position}")
                self._position = file.seek(start + len(message))
            file.seek(self._position)
            if not growing and file.read(len(files.END_OF_STREAM) + 1) != files.END_OF_STREAM:
                self._warn(f"is cut short or damaged at byte {self._position}, as when a job is killed")

    def read(self, extent: Extent) -> Batch:
        with self.path.open("rb") as file:
            file.seek(extent.start)
            message = file.read(extent.size)
        if zlib.crc32(message) != extent.crc:
            raise files.RunFolderError(f"{self.path} changed while it was being read; load the run again")
        return _unpack(extent.keys, _open(message).read_next_batch())

    def _index(self, message: bytes, start: int) -> bool:
        if (decoded := _decode(message)) is None:
            return False
        batch, notes = decoded
        require_known_version(int(notes[b"version"]), self.path)
        self.first_step = int(notes[b"first_step"])
        if b"run" in notes:
            self.description = json.loads(notes[b"run"])
        steps = batch.steps if len(batch.steps) else np.array([self.first_step])
        span = int(steps.min()), int(steps.max())
        self.extents.append(Extent(start, len(message), batch.keys, *span, zlib.crc32(message)))
        return True

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"{self.path} {problem}. The steps that are whole were read.", stacklevel=2)


def require_known_version(version: int, path: Path) -> None:
    if version > files.VERSION:
        raise files.RunFolderError(
            f"{path} has run format {version}, and this gradmeter reads up to {files.VERSION}: upgrade it"
        )


def _message_starts(file: IO[bytes], start: int, size: int) -> Iterator[int]:
    """Offsets at which a message may begin. The caller can seek forward to pass over one that it took."""
    file.seek(start)
    while (offset := file.tell()) + _ALIGNMENT <= size:
        word = file.read(_ALIGNMENT)
        if len(word) < _ALIGNMENT:
            return
        if word.startswith(files.MESSAGE_START) and 0 < int.from_bytes(word[4:], "little") < size - offset:
            yield offset


def _read_message(file: IO[bytes], start: int, size: int) -> bytes:
    """The bytes of the message at `start`; none if its header is unreadable or it runs past the end."""
    file.seek(start)
    try:
        pa.ipc.read_message(pa.PythonFile(_Bounded(file, size), mode="r"))
    except (pa.ArrowException, OSError, EOFError):
        return b""
    length = file.tell() - start
    file.seek(start)
    return file.read(length)


class _Bounded:
    """Keeps a damaged length from allocating more than the file holds."""

    closed = False

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def read(self, count: int) -> bytes:
        return self._file.read(count) if 0 <= count <= self._size - self._file.tell() else b""


def _decode(message: bytes) -> tuple[Batch, dict[bytes, bytes]] | None:
    """The batch in `message` with its notes, or None unless it passes its checksum."""
    try:
        batch, metadata = _open(message).read_next_batch_with_custom_metadata()
        batch.validate(full=True)
        notes = dict(metadata or {})
        if notes.get(b"crc32") != files.checksum(batch, notes):
            return None
    except (pa.ArrowException, OSError, StopIteration, MemoryError):
        return None
    return _unpack(_key_names(*files.key_bytes(batch.column(0))), batch), notes


def _open(message: bytes) -> pa.RecordBatchStreamReader:
    return pa.ipc.open_stream(pa.BufferReader(_HEADER + message), options=_READ_OPTIONS)


def _unpack(keys: tuple[str, ...], batch: pa.RecordBatch) -> Batch:
    steps, values = batch.column(1), batch.column(2)
    return Batch(keys, steps.offsets.to_numpy(), steps.values.to_numpy(), values.values.to_numpy())


@lru_cache(maxsize=64)
def _key_names(offsets: bytes, text: bytes) -> tuple[str, ...]:
    """Cached so that batches with the same keys share one tuple."""
    bounds = np.frombuffer(offsets, np.int32).tolist()
    return tuple(text[start:end].decode() for start, end in pairwise(bounds))
