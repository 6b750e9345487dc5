"""`run.json`, which marks a folder as a run and describes its first launch."""

import json
import uuid
import warnings
from pathlib import Path

from . import files


def read_manifest(folder: Path) -> files.Description | None:
    """The contents of `run.json`, or None if it is lost but the launches, which repeat it, are there."""
    path = folder / files.MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        manifest = None
    if (
        isinstance(manifest, dict)
        and manifest.get("format") == "gradmeter"
        and isinstance(manifest.get("version"), int)
    ):
        files.require_known_version(manifest["version"], path)
        return manifest
    if files.launch_paths(folder):
        warnings.warn(f"{path} is missing or damaged. The copy in the launch files was read.", stacklevel=2)
        return None
    reason = f"its {files.MANIFEST} is not gradmeter's" if path.exists() else f"it has no {files.MANIFEST}"
    raise files.RunFolderError(f"{folder} is not a gradmeter run folder: {reason}")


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
