"""What the writer and the reader of a run folder agree on. docs/run-format.md describes it."""

import os
import re
import sys
from pathlib import Path
from typing import IO, Any

VERSION = 2
MANIFEST = "run.json"
MESSAGE_START = b"\xff\xff\xff\xff"
END_OF_STREAM = MESSAGE_START + bytes(4)

Description = dict[str, Any]
"""The contents of `run.json`, as plain JSON values."""


class RunFolderError(ValueError):
    """A folder that holds no run that this version can read."""


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which `Path` would take for a folder named like `s3:`."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and gradmeter reads and writes local files only. Mount or copy it"
        )
    return Path(path).expanduser()


def is_still_at(file: IO[bytes], path: str | Path) -> bool:
    """False once an open file has been deleted, moved or replaced."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def launch_path(folder: Path, number: int) -> Path:
    return folder / f"launch-{number:06d}.arrows"


def launch_number(path: Path) -> int | None:
    match = re.fullmatch(r"launch-(\d+)\.arrows", path.name)
    return int(match[1]) if match else None


def launch_paths(folder: Path) -> dict[int, Path]:
    """The launches' files by number, earliest first."""
    numbered = ((launch_number(path), path) for path in folder.iterdir())
    return dict(sorted((number, path) for number, path in numbered if number is not None))


def require_known_version(version: int, path: Path) -> None:
    if version > VERSION:
        raise RunFolderError(
            f"{path} has run format {version}, and this gradmeter reads up to {VERSION}: upgrade it"
        )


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
