"""`gradmeter demo`: starts the workers through torch's launcher, then shows what they measured."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .._format.files import MANIFEST, local_path
from .._format.manifest import read_manifest
from .._format.writer import reporting_unwritable
from .table import print_layers
from .text import read_text


def run_demo(steps: int, output: Path | None, text: Path | None, workers: int) -> Path:
    """Trains, prints a table of the layers' norms, and returns the run folder."""
    data = read_text(text)
    folder = _writable(output or _unused_folder())
    threads = max(1, (os.cpu_count() or 1) // workers)
    environment = {"OMP_NUM_THREADS": str(min(threads, 4)), **os.environ}
    if sys.platform == "linux":  # All workers are on this machine, whatever its name resolves to.
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "text")
        corpus.write_bytes(data)
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        worker = ["-m", f"{__name__}.train", str(steps), str(folder), str(corpus)]
        done = subprocess.run(
            [sys.executable, *launcher, f"--nproc-per-node={workers}", *worker], env=environment
        )
        if done.returncode:
            raise RuntimeError("The demo's training failed; the first error above says why")
    print_layers(folder)
    return folder


def _unused_folder() -> Path:
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())


def _writable(folder: Path) -> Path:
    """Fails now, and not after the workers have started."""
    folder = local_path(folder)
    with reporting_unwritable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    if (folder / MANIFEST).exists():
        read_manifest(folder)
    return folder
