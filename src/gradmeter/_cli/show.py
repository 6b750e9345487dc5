"""`gradmeter show`: a run at a glance, and its new steps as they come."""

import time
from collections import deque
from pathlib import Path

import numpy as np
from rich.table import Table as Grid

from .._format.reader import RunReader
from ..analysis._bins import Bins
from ..analysis._findings import examine
from ..analysis._findings.finding import Finding
from ..analysis._findings.stretches import median
from ..analysis._recording import LAYER_NORMS, NORM, Recording, counted
from ..analysis._tables import Block, Table, join
from . import terminal
from .terminal import number, plain, say

_CURVES = ("loss", NORM, "clip/factor", "lr/0", "update/ratio", "noise/scale", "workers/correlation")
_RECENT = 50
_LAYERS = 10
_FINDINGS = 8
_POLL_SECONDS = 1.0


class Glance:
    """Each curve's outline and last values, and the findings, from one pass."""

    def __init__(self, recording: Recording, width: int) -> None:
        self.recording = recording
        curves = [key for key in _CURVES if key in recording]
        # The extreme of each bin, so that no spike is lost. For the clip factor that is the lowest.
        self._outlines = {
            k: Bins(recording, width, np.fmin if k == "clip/factor" else np.fmax) for k in curves
        }
        self._recent: dict[str, deque[Table]] = {key: deque(maxlen=_RECENT) for key in [*curves, LAYER_NORMS]}
        self.findings = examine(recording, self._recent, [self._add])

    def _add(self, block: Block) -> None:
        for key, outline in self._outlines.items():
            outline.add(block[key])
        for key, parts in self._recent.items():
            if count := len(block[key].steps):
                parts.append(block[key].select(np.arange(count)[-_RECENT:]))

    def _last(self, key: str) -> np.ndarray:
        return join(self._recent[key]).values[:, -_RECENT:]

    def print(self) -> None:
        out = terminal.console()
        out.print(plain(self.recording.name, "bold"), plain(self.recording.summary(), "dim"), sep="  ")
        out.print()
        curves = terminal.columns("", "whole run", "last")
        curves.columns[1].justify = "left"
        for key, bins in self._outlines.items():
            if (outline := bins.table()) is not None:
                line = plain(sparkline(outline.row, out.options.ascii_only), "cyan")
                curves.add_row(key, line, number(self._last(key)[0, -1]))
        out.print(curves, "", sep="\n")
        if self._recent[LAYER_NORMS]:
            out.print(self._largest_layers(), "", sep="\n")
        terminal.print_findings(self.recording, self.findings, _FINDINGS)

    def print_last_step(self) -> None:
        values = (f"{key} {number(self._last(key)[0, -1])}" for key in self._outlines if self._recent[key])
        say("  ".join([f"step {self.recording.last_step:,}", *values]))

    def _largest_layers(self) -> Grid:
        names, norms = self.recording.subjects(LAYER_NORMS), self._last(LAYER_NORMS)
        last, usual = norms[:, -1], median(np.where(np.isfinite(norms), norms, np.nan))
        with np.errstate(all="ignore"):
            shares = last**2 / np.nansum(last**2)
        title = (
            f"largest {_LAYERS} of {counted(len(names), 'gradient')}" if len(names) > _LAYERS else "gradient"
        )
        table = terminal.columns(title, "last", "share", f"median of {norms.shape[1]}")
        for row in np.argsort(-last, kind="stable")[:_LAYERS]:
            share = f"{shares[row]:.0%}" if np.isfinite(shares[row]) else "-"
            table.add_row(plain(names[row]), number(last[row]), share, number(usual[row]))
        return table


def sparkline(values: np.ndarray, ascii_only: bool) -> str:
    """A bar for each value, on a log scale if all are positive, and `!` for one that is not finite."""
    bars = "_.-:=+*#" if ascii_only else "▁▂▃▄▅▆▇█"
    finite = np.isfinite(values)
    heights = np.zeros(len(values), int)
    if finite.any():
        scaled = np.log(values[finite]) if values[finite].min() > 0 else values[finite] / 2
        heights[finite] = np.rint((scaled - scaled.min()) / (np.ptp(scaled) or 1) * (len(bars) - 1))
    return "".join(bars[height] if good else "!" for height, good in zip(heights, finite))


def show(folder: Path, follow: bool) -> None:
    reader = RunReader(folder)
    if follow and reader.step_range() is None:
        say("Waiting for the first step.", "dim")
        _wait_for_change(reader, None)
    width = min(max(terminal.console().width - 36, 10), 80)
    glance = Glance(Recording(reader), width)
    glance.print()
    told = set(map(_identity, glance.findings))
    while follow:
        _wait_for_change(reader, (glance.recording.first_step, glance.recording.last_step))
        started = time.process_time()
        glance = Glance(Recording(reader), width)
        glance.print_last_step()
        for finding in glance.findings:
            if _identity(finding) not in told:
                told.add(_identity(finding))
                terminal.print_finding(finding)
        # A long run takes seconds to read, and the training job may share this machine.
        time.sleep(4 * (time.process_time() - started))


def _wait_for_change(reader: RunReader, known: tuple[int, int] | None) -> None:
    while reader.step_range() in (known, None):
        time.sleep(_POLL_SECONDS)
        reader.refresh()


def _identity(finding: Finding) -> tuple[object, ...]:
    """The estimated start of a slow fault moves as the run grows, and it is still the same fault."""
    sudden = finding["kind"] in ("spike", "nonfinite", "drift", "skipping")
    return finding["kind"], finding["step"] if sudden else (finding["parameter"], finding["rank"])
