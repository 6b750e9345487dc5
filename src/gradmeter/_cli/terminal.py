"""Prints to a terminal. Names come from users, so they are never read as markup or control codes."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._printable import printable
from ..analysis._findings import unchecked
from ..analysis._findings.finding import Finding, most_urgent
from ..analysis._recording import Recording, counted

_URGENT = ("nonfinite", "spike", "drift")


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
    out = console()
    kind = plain(finding["kind"], "bold red" if finding["kind"] in _URGENT else "bold yellow")
    if not out.is_terminal:  # One line each, for grep.
        out.print(kind, plain(finding["message"]), sep="  ", soft_wrap=True)
        return
    grid = Table.grid(padding=(0, 2))
    grid.add_column(width=len("always_clipped"))
    grid.add_column(overflow="fold", max_width=100)
    grid.add_row(kind, plain(finding["message"]))
    out.print(grid, "", sep="\n")


def print_findings(recording: Recording, findings: Sequence[Finding], most: int) -> None:
    steps = f"in steps {recording.first_step:,} to {recording.last_step:,}"
    if findings:
        say(f"{counted(len(findings), 'finding')} {steps}", "bold")
    else:
        say(f"No findings {steps}", "bold green")
    for finding in most_urgent(findings, most):
        print_finding(finding)
    if len(findings) > most:
        say(f"{len(findings) - most:,} smaller or later ones are left out; diagnose --json lists all.")
    for line in unchecked(recording):
        say(line, "dim")
