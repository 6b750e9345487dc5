"""Reads one launch's file, which may be growing, cut short or damaged."""

import json
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from . import files, messages
from .batch import Batch

_CACHE_BYTES = 256 << 20
_SEARCH_BYTES = 1 << 12
_EXTENT_BYTES = 1 << 18  # Slow steps are written one at a time, and read far faster many at a time.


class Extent(NamedTuple):
    """Where some checked batches lie in their file, one after another, and what they hold."""

    start: int
    size: int
    keys: tuple[str, ...]
    first_step: int
    last_step: int
    crc: int
    """Of its bytes in the file, which is far quicker to check again than its contents."""


class Cache:
    """Keeps the first batches that it is offered. Reads go from first to last, so evicting would not pay."""

    def __init__(self) -> None:
        self.batches: dict[tuple[Path, int, int], Batch] = {}
        self._bytes = 0

    def offer(self, path: Path, extent: Extent, batch: Batch) -> None:
        if self._bytes < _CACHE_BYTES:
            self.batches[path, extent.start, extent.crc] = batch
            self._bytes += 2 * batch.values.nbytes + batch.offsets.nbytes + 4096


class Launch:
    """An index of the sound batches in one launch's file."""

    def __init__(self, path: Path, cache: Cache) -> None:
        self.path, self._cache = path, cache
        self._seen: object = None
        self._warned = False
        self._forget()

    def refresh(self) -> None:
        """Checks and indexes what has been appended since the last call."""
        try:
            growing, status = files.is_in_use(self.path), self.path.stat()
            if self._seen != (now := (growing, status.st_size, status.st_mtime_ns)):
                self._seen = now
                with self.path.open("rb") as file:
                    self._scan(file, status.st_size, growing)
        except OSError as error:
            self._warn(f"can't be read ({error.strerror})")

    def read(self, extent: Extent) -> Batch:
        if (batch := self._cache.batches.get((self.path, extent.start, extent.crc))) is not None:
            return batch
        with self.path.open("rb") as file:
            if (data := _reread(file, extent)) is None:
                raise files.RunFolderError(f"{self.path} changed while it was being read; load the run again")
        return messages.decode(data, self._key_lists)

    def _forget(self) -> None:
        self.extents: list[Extent] = []
        self.first_step: int | None = None
        self.description: files.Description | None = None
        self._position = self._number = 0
        self._key_lists = messages.KeyLists()

    def _scan(self, file: IO[bytes], size: int, growing: bool) -> None:
        if self.extents and _reread(file, self.extents[-1]) is None:  # Another run has taken the file's name.
            self._forget()
        for start in _message_starts(file, self._position, size):
            if not (bounds := self._take(file, start, size)):
                file.seek(start + 1)
                continue
            if start != self._position:
                self._warn(f"is damaged at byte {min(start, self._position)}")
            last_start, self._position = bounds
            # If no marker follows, the last message's length may be damaged, with the next message inside it.
            file.seek(self._position)
            after = file.read(len(files.MESSAGE_START))
            is_sound = after == files.MESSAGE_START or (growing and not after)
            file.seek(self._position if is_sound else last_start + 1)
        file.seek(self._position)
        if not growing and file.read(len(files.END_OF_STREAM) + 1) != files.END_OF_STREAM:
            self._warn(f"is cut short or damaged at byte {self._position}, as when a job is killed")

    def _take(self, file: IO[bytes], start: int, size: int) -> tuple[int, int] | None:
        """Indexes sound messages from `start` on, as one extent. Returns where the last starts and ends."""
        if not (length := _message_length(file, start, size)):
            return None
        file.seek(start)
        data = file.read(min(max(length, _EXTENT_BYTES), size - start))
        if start == 0 and messages.is_header(data[:length]):
            return 0, length
        if not (found := list(self._accepted(data))):
            return None
        *_, last_start, end = 0, *(message.end for message in found)
        batch = messages.join([message.records for message in found])
        steps = batch.steps
        first, last = (steps.min(), steps.max()) if len(steps) else [found[0].notes[b"first_step"]] * 2
        self.extents.append(Extent(start, end, batch.keys, int(first), int(last), zlib.crc32(data[:end])))
        self._cache.offer(self.path, self.extents[-1], batch)
        return start + last_start, start + end

    def _accepted(self, data: bytes) -> Iterator[messages.Message]:
        for message in messages.checked(data):
            files.require_known_version(int(message.notes[b"version"]), self.path)
            records = self._key_lists.expand(message.records, message.notes)
            if records is None or not self._accept(message):
                return
            yield message._replace(records=records)

    def _accept(self, message: messages.Message) -> bool:
        notes = message.notes
        number = int(notes[b"batch"])
        if number <= self._number:  # Whole, but a repeat, as a failed copy can leave.
            return False
        if number > self._number + 1:
            self._warn(f"is damaged before its batch {number}")
        self._number, self.first_step = number, int(notes[b"first_step"])
        if b"run" in notes:
            self.description = json.loads(notes[b"run"])
        return True

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"{self.path} {problem}. The steps that are whole were read.", stacklevel=2)


def _reread(file: IO[bytes], extent: Extent) -> bytes | None:
    file.seek(extent.start)
    data = file.read(extent.size)
    return data if zlib.crc32(data) == extent.crc else None


def _message_starts(file: IO[bytes], start: int, size: int) -> Iterator[int]:
    """Offsets at which a message may begin. The caller seeks to where the search is to go on."""
    file.seek(start)
    while (offset := file.tell()) < size and len(data := file.read(_SEARCH_BYTES)) >= 8:
        # A message starts with a marker and the length of its header, four bytes each.
        at = data.find(files.MESSAGE_START, 0, len(data) - 4)
        if at < 0:
            file.seek(offset + len(data) - 7)
        elif 0 < int.from_bytes(data[at + 4 : at + 8], "little") < size - offset - at:
            yield offset + at
        else:
            file.seek(offset + at + 1)


def _message_length(file: IO[bytes], start: int, size: int) -> int:
    """That of the message at `start`; 0 if its header is unreadable or it runs past the end."""
    file.seek(start)
    try:
        pa.ipc.read_message(pa.PythonFile(_Bounded(file, size), mode="r"))
    except (pa.ArrowException, OSError, EOFError):
        return 0
    return file.tell() - start


class _Bounded:
    """Keeps a damaged length from allocating more than the file holds."""

    closed = False

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def read(self, count: int) -> bytes:
        return self._file.read(count) if 0 <= count <= self._size - self._file.tell() else b""
