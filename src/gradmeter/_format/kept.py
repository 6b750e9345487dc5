"""The batches that a run folder keeps from the steps at which something happened."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

FOLDER = "batches"


class KeptBatch(NamedTuple):
    """One micro-batch. `path` is a file of `torch.save`, with a list of all that its rank had in the step."""

    rank: int
    position: int
    norm: float | None
    """That of its own gradient, where it was measured."""
    path: Path


def batches_path(run_folder: Path, step: int, rank: int) -> Path:
    return run_folder / FOLDER / f"step-{step:06d}-rank-{rank}.pt"


def write_norms(path: Path, norms: list[float | None]) -> None:
    """Beside the batches and after them, in a file that says they are whole and needs no torch to read."""
    texts = [norm if norm is None or math.isfinite(norm) else json.dumps(norm) for norm in norms]
    path.with_suffix(".json").write_text(json.dumps({"norms": texts}) + "\n", encoding="utf-8")


def kept_batches(run_folder: Path) -> dict[int, list[KeptBatch]]:
    """By step, in order of rank and position."""
    found: dict[int, list[KeptBatch]] = defaultdict(list)
    for notes in (run_folder / FOLDER).glob("*.json"):
        if match := re.fullmatch(r"step-(\d+)-rank-(\d+)", notes.stem):
            try:
                norms = [norm and float(norm) for norm in json.loads(notes.read_bytes())["norms"]]
            except (OSError, ValueError, KeyError, TypeError):  # The job was killed as it wrote this.
                continue
            path = notes.with_suffix(".pt")
            found[int(match[1])] += [KeptBatch(int(match[2]), *own, path) for own in enumerate(norms)]
    return {step: sorted(batches) for step, batches in found.items()}
