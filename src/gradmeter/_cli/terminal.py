"""Prints to a terminal. Names come from users, so they are never read as markup or control codes."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._printable import printable
from ..analysis._catalog import counted
from ..analysis._findings.diagnosis import Diagnosis
from ..analysis._findings.finding import KINDS, SEVERITIES, Finding
from ..analysis._findings.verdict import most_urgent, tally, verdict, without_aftershocks, worst_severity
from ..analysis._recording import Recording

_STYLES = {"failure": "bold red", "warning": "bold yellow", "note": "bold"}


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def say(text: object, style: str = "") -> None:
    """A line that only the terminal wraps, so that a path in it can be copied."""
    console().print(plain(text, style), soft_wrap=True)


def columns(*headers: str) -> Table:
    """A table whose first column is a name, and whose others are numbers."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(headers[0], overflow="fold")
    for header in headers[1:]:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def number(value: float) -> str:
    return "not finite" if value == float("inf") else "-" if value != value else f"{value:.4g}"


def print_finding(finding: Finding) -> None:
    out, style = console(), _STYLES[finding["severity"]]
    kind, message = plain(finding["kind"], style), plain(finding["message"])
    if not out.is_terminal:  # One line each, for grep.
        out.print(kind, message, plain(f"[{finding['severity']}]"), sep="  ", soft_wrap=True)
        return
    grid = Table.grid(padding=(0, 2))
    grid.add_column(width=max(map(len, KINDS)))
    grid.add_column(overflow="fold", max_width=100)
    grid.add_row(Text("\n").join([kind, plain(finding["severity"], "dim")]), message)
    out.print(grid, "", sep="\n")


def print_diagnosis(recording: Recording, diagnosis: Diagnosis, most: int, with_notes: bool = False) -> None:
    """The verdict, up to `most` findings, and what they rest on."""
    findings = diagnosis.findings()
    worst = worst_severity(findings)
    say(
        verdict(findings, recording.span), _STYLES[worst] if worst in ("failure", "warning") else "bold green"
    )
    if findings and console().is_terminal:
        say("")
    notes = [finding for finding in findings if finding["severity"] == "note" and not with_notes]
    unfolded = [finding for finding in findings if finding["severity"] != "note" or with_notes]
    shown = most_urgent(unfolded if with_notes else without_aftershocks(unfolded), most)
    for finding in sorted(shown, key=lambda finding: SEVERITIES.index(finding["severity"])):
        print_finding(finding)
    if left_out := len(unfolded) - len(shown):
        ones = "one is" if left_out == 1 else "ones are"
        say(f"{left_out:,} smaller or later {ones} left out; diagnose --json lists all.")
    if notes:
        say(
            f"{counted(len(notes), 'note')} on ordinary things ({tally(notes)}); diagnose --notes shows them."
        )
    for line in recording.reader.remarks:
        say(line)
    for line in diagnosis.coverage(findings).sentences():
        say(line, "dim")


def print_remarks(recording: Recording) -> None:
    """On stderr, for a command whose output is data or a path."""
    for line in recording.reader.remarks:
        print(printable(line), file=sys.stderr)
