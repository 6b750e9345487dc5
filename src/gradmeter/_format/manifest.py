"""`run.json`, which marks a folder as a run and describes its first launch."""

import json
import uuid
import warnings
from pathlib import Path

from . import files


def read_manifest(folder: Path) -> files.Description | None:
    """The contents of `run.json`, or None if it is lost but the launches, which repeat it, are there."""
    path = folder / files.MANIFEST
    if (manifest := _parse(path)) is not None:
        files.require_known_version(manifest["version"], path)
        return manifest
    if files.launch_paths(folder):
        warnings.warn(f"{path} is missing or damaged. The copy in the launch files was read.", stacklevel=2)
        return None
    raise files.RunFolderError(not_a_run_folder(folder))


def is_gradmeters(path: Path) -> bool:
    return _parse(path) is not None


def not_a_run_folder(folder: Path) -> str:
    exists = (folder / files.MANIFEST).exists()
    reason = f"its {files.MANIFEST} is not gradmeter's" if exists else f"it has no {files.MANIFEST}"
    return f"{folder} is not a gradmeter run folder: {reason}"


def ensure_manifest(folder: Path, description: files.Description) -> None:
    """Writes `run.json`, whole or not at all. Refuses another program's folder, and a newer format."""
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / files.MANIFEST).exists():
        read_manifest(folder)
        return
    draft = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
        draft.replace(folder / files.MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


def _parse(path: Path) -> files.Description | None:
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    is_ours = isinstance(manifest, dict) and manifest.get("format") == "gradmeter"
    return manifest if is_ours and isinstance(manifest.get("version"), int) else None
