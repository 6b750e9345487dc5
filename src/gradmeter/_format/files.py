"""What the writer and the reader of a run folder agree on. docs/run-format.md describes it."""

import re
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

VERSION = 1
MANIFEST = "run.json"
SCHEMA = pa.schema([("key", pa.string()), ("step", pa.list_(pa.int64())), ("value", pa.list_(pa.float64()))])
MESSAGE_START = b"\xff\xff\xff\xff"
END_OF_STREAM = MESSAGE_START + bytes(4)

Description = dict[str, Any]
"""The contents of `run.json`, as plain JSON values."""


class RunFolderError(ValueError):
    """A folder that holds no run that this version can read."""


def launch_path(folder: Path, number: int) -> Path:
    return folder / f"launch-{number:06d}.arrows"


def launch_paths(folder: Path) -> dict[int, Path]:
    """The launches' files by number, earliest first."""
    found = (re.fullmatch(r"launch-(\d+)\.arrows", path.name) for path in folder.iterdir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def key_bytes(keys: pa.StringArray) -> tuple[bytes, bytes]:
    """The keys' int32 offsets and their text, without Arrow's padding."""
    _, offsets, text = keys.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(keys) + 1)
    return bounds.tobytes(), text[: bounds[-1]].to_pybytes()


def checksum(batch: pa.RecordBatch, notes: Mapping[bytes, bytes]) -> bytes:
    """A CRC-32 of the batch's notes, offsets and values."""
    keys, steps, values = batch.columns
    parts = [
        *(name + b"=" + notes[name] for name in sorted(notes) if name != b"crc32"),
        *key_bytes(keys),
        *(part.to_numpy() for column in (steps, values) for part in (column.offsets, column.values)),
    ]
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return b"%08x" % crc


def set_in_use(file: IO[bytes], in_use: bool) -> None:
    """Tells readers and other jobs whether `file` is still growing, where the file system has locks."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX if in_use else fcntl.LOCK_UN)
        except OSError:
            return


def is_in_use(path: Path) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
