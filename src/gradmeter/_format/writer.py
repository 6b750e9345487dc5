"""Appends steps to a run folder."""

import io
import json
import os
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from . import files
from .reader import read_manifest


class Row(NamedTuple):
    """One step's numbers. `values[i]` belongs to `keys[i]`."""

    step: int
    keys: tuple[str, ...]
    values: np.ndarray
    spectra: Mapping[str, np.ndarray] = {}

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.keys, self.values.tolist()))


class RunWriter:
    """One launch's file in a run folder. Opening fails at once if the folder can't take it."""

    def __init__(self, folder: Path, description: files.Description) -> None:
        self._folder = folder
        self._last_step: int | None = None
        self.describe(description)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._write_manifest()
            if any(map(files.is_in_use, files.launch_paths(folder).values())):
                warnings.warn(
                    f"Another job is writing to the run folder {folder}. Each keeps its own file, but this "
                    "one hides the other's steps from readers. Give each job a folder of its own.",
                    stacklevel=2,
                )
            self._start_launch()
        except OSError as error:
            reason = "it is a file" if folder.is_file() else error.strerror
            raise type(error)(f"The run folder {folder} can't be written: {reason}") from error

    def describe(self, description: files.Description) -> None:
        """Sets the description that goes out with the next batch."""
        self._description = {"format": "gradmeter", "version": files.VERSION, **description}
        self._described = False

    def write(self, rows: Sequence[Row]) -> None:
        """Appends the rows. A step that goes back, as after loading a checkpoint, starts a new launch."""
        start = 0
        for end, row in enumerate(rows):
            if self._last_step is not None and row.step <= self._last_step:
                self._write_batch(rows[start:end])
                self.close()
                self._start_launch()
                start = end
            self._last_step = row.step
        self._write_batch(rows[start:])

    def close(self) -> None:
        with self._file:
            files.set_in_use(self._file, False)  # A forked child would keep the lock alive.
            self._append(files.END_OF_STREAM)

    def _write_manifest(self) -> None:
        manifest = self._folder / files.MANIFEST
        if manifest.exists():
            read_manifest(self._folder)  # Refuses another program's folder, and a newer format.
            return
        draft = self._folder / f".{uuid.uuid4().hex}.tmp"
        try:
            draft.write_text(json.dumps(self._description, indent=1) + "\n", encoding="utf-8")
            draft.replace(manifest)
        finally:
            draft.unlink(missing_ok=True)

    def _start_launch(self) -> None:
        number = max(files.launch_paths(self._folder), default=0) + 1
        while True:
            try:
                self._file = files.launch_path(self._folder, number).open("xb", buffering=0)
                break
            except FileExistsError:
                number += 1
        files.set_in_use(self._file, True)
        self._first_step: int | None = None
        self._last_step = None
        self._described = False
        self._append(files.SCHEMA.serialize().to_pybytes())

    def _write_batch(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        if self._first_step is None:
            self._first_step = rows[0].step
        notes = {b"version": b"%d" % files.VERSION, b"first_step": b"%d" % self._first_step}
        if not self._described:
            notes[b"run"] = json.dumps(self._description).encode()
        self._append(_encode(_to_batch(rows), notes))
        self._described = True

    def _append(self, data: bytes) -> None:
        """All of `data` or none, so that a disk that was full for a while leaves a valid stream."""
        start, rest = self._file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        except OSError:
            self._file.truncate(start)
            self._file.seek(start)
            raise


def _to_batch(rows: Sequence[Row]) -> pa.RecordBatch:
    """Turns a row for each step into a row for each key."""
    numbers: dict[str, int] = {}
    columns: dict[tuple[str, ...], np.ndarray] = {}
    parts = []
    for row in rows:
        if (column := columns.get(row.keys)) is None:
            column = np.array([numbers.setdefault(key, len(numbers)) for key in row.keys], np.int32)
            columns[row.keys] = column
        parts.append((column, row.step, row.values))
        for key, spectrum in row.spectra.items():
            number = numbers.setdefault(key, len(numbers))
            parts.append((np.full(len(spectrum), number, np.int32), row.step, spectrum))
    owners, steps, values = zip(*parts)
    owner = np.concatenate(owners)
    order = np.argsort(owner, kind="stable")
    offsets = np.searchsorted(owner[order], np.arange(len(numbers) + 1)).astype(np.int32)
    lists = (
        np.repeat(np.array(steps, np.int64), list(map(len, owners))),
        np.concatenate(values, dtype=float),
    )
    return pa.record_batch(
        [pa.array(list(numbers), pa.string()), *(pa.ListArray.from_arrays(offsets, x[order]) for x in lists)],
        schema=files.SCHEMA,
    )


def _encode(batch: pa.RecordBatch, notes: dict[bytes, bytes]) -> bytes:
    """The batch's IPC message, without the schema before it and the end marker after it."""
    stream = io.BytesIO()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(stream, files.SCHEMA, options=options) as writer:
        writer.write_batch(batch, custom_metadata={**notes, b"crc32": files.checksum(batch, notes)})
    return stream.getvalue()[files.SCHEMA.serialize().size : -len(files.END_OF_STREAM)]
