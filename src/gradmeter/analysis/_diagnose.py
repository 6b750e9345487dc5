"""`gradmeter.diagnose`: one pass over a run, through a detector for each kind of finding."""

import os
from collections.abc import Callable, Iterable

from .._format.run import Run
from ._findings.diagnosis import Diagnosis
from ._findings.finding import Finding
from ._recording import Recording, open_run
from ._tables import Block


def diagnose(run: Run | str | os.PathLike[str]) -> list[Finding]:
    """What went wrong in a run, in step order. `run` is a path, or the result of `gradmeter.load`.

    Each finding is a dict of `kind`, `step`, `parameter`, `rank`, `evidence`, `message` and `severity`.
    """
    return examine(open_run(run)).findings()


def examine(
    recording: Recording, families: Iterable[str] = (), also: Iterable[Callable[[Block], None]] = ()
) -> Diagnosis:
    """Reads a whole run. Each of `also` sees every block, with `families` added, and so shares this pass."""
    diagnosis = Diagnosis(recording)
    for block in recording.blocks([*diagnosis.families, *families]):
        for add in (diagnosis.add, *also):
            add(block)
    return diagnosis
