"""`gradmeter.load`: finds the run at a path: a run folder, another tool's log, or a folder of one."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .._format import files
from .._format.manifest import is_gradmeters, not_a_run_folder
from .._format.reader import Reader, RunReader
from .._format.run import Run
from ._logs import LogReader
from ._logs.columns import LogError, NoSeriesError
from ._logs.fields import Wanted, quoted

_DEEPEST = 4
_MOST_FILES = 20_000
_MOST_TRIED = 30
_LOG_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".out", ".txt")


def load(
    folder: str | os.PathLike[str],
    *,
    step: str | None = None,
    loss: str | None = None,
    norm: str | None = None,
) -> Run:
    """Opens a run, finished or still growing.

    `folder` is a run folder, one launch's file, another tool's log, or a folder that holds one of those. In a
    log, `step`, `loss` and `norm` name the fields to take for the step, `loss` and `grad/norm`.
    """
    return Run(open_readers([folder], Wanted(step, loss, norm))[0])


def open_readers(paths: list[str | os.PathLike[str]] | list[Path], wanted: Wanted) -> list[Reader]:
    readers = [_open(files.local_path(path), wanted) for path in paths]
    if any(wanted) and not any(isinstance(reader, LogReader) for reader in readers):
        raise ValueError(
            f"{readers[0].path} is a run folder; --step, --loss and --norm are for other tools' logs"
        )
    return readers


def _open(path: Path, wanted: Wanted) -> Reader:
    if not path.exists():
        raise FileNotFoundError(f"There is no run folder or log at {path}")
    if path.is_dir():
        return RunReader(path) if _is_run_folder(path) else _search(path, wanted)
    if not path.is_file():
        raise LogError(f"{path} is a pipe or a device. Save its output in a file first")
    return RunReader(path) if files.launch_number(path) is not None else LogReader(path, [path], wanted)


def _is_run_folder(folder: Path) -> bool:
    return bool(files.launch_paths(folder)) or is_gradmeters(folder / files.MANIFEST)


def _search(folder: Path, wanted: Wanted) -> Reader:
    """The one run in a folder. Where it was logged in several ways, the richest is taken."""
    found = list(islice(_files_under(folder, _DEEPEST), _MOST_FILES))
    parents = dict.fromkeys(path.parent for path in found if path.name == files.MANIFEST)
    if runs := [[parent] for parent in parents if _is_run_folder(parent)]:
        return RunReader(_only(folder, runs)[0])
    if logs := _trainer_states(found) or _event_files(found):
        return LogReader(folder, _only(folder, logs), wanted)
    others = [path for path in found if path.suffix.lower() in _LOG_SUFFIXES]
    if len(others) > _MOST_TRIED:
        raise LogError(f"{folder} has {len(others):,} files that may be logs. Name one")
    if logs := [[path] for path in others if len(others) == 1 or _has_series(folder, path, wanted)]:
        try:
            return LogReader(folder, _only(folder, logs), wanted)
        except NoSeriesError:
            if logs[0][0].name != files.MANIFEST:
                raise
    raise files.RunFolderError(f"{not_a_run_folder(folder)}, and it holds no other tool's log")


def _files_under(folder: Path, depth: int) -> Iterator[Path]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    yield from filter(Path.is_file, entries)
    for entry in entries if depth else ():
        if entry.is_dir() and not entry.is_symlink() and os.access(entry, os.R_OK | os.X_OK):
            yield from _files_under(entry, depth - 1)


def _trainer_states(paths: list[Path]) -> list[list[Path]]:
    """For each output folder of a Trainer, the state that it saved last."""
    saved = defaultdict(list)
    for path in paths:
        if path.name == "trainer_state.json":
            checkpoint = re.fullmatch(r"checkpoint-(\d+)", path.parent.name)
            output, step = (
                (path.parent.parent, int(checkpoint[1])) if checkpoint else (path.parent, float("inf"))
            )
            saved[output].append((step, path))
    return [[max(states)[1]] for states in saved.values()]


def _event_files(paths: list[Path]) -> list[list[Path]]:
    """Those in one folder are one run. Their names start with the time at which they were begun."""
    runs = defaultdict(list)
    for path in paths:
        if "tfevents" in path.name and path.suffix != ".html" and path.stat().st_size:
            runs[path.parent].append(path)
    return list(runs.values())


def _has_series(folder: Path, path: Path, wanted: Wanted) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first, last = LogReader(folder, [path], wanted).step_range()
    except NoSeriesError:
        return False
    except LogError:  # It is a log, and the reader will say what is unclear in it.
        return True
    return last > first


def _only(folder: Path, runs: list[list[Path]]) -> list[Path]:
    if len(runs) > 1:
        names = [str((run[0] if len(run) == 1 else run[0].parent).relative_to(folder)) for run in runs]
        raise LogError(f"{folder} holds several runs or logs: {quoted(names)}. Name one")
    return runs[0]
