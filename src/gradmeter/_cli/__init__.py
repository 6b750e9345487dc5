"""The `gradmeter` command. Each command imports what it needs, so that `--help` answers at once."""

import io
import json
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from .._printable import printable

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, finished or still growing.")]

_MOST_FINDINGS = 40

app = typer.Typer(
    help="Explain a training run from the folder that gradmeter.attach(..., log=DIR) wrote.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradmeter {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def diagnose(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of all findings.")] = False,
) -> None:
    """Say what went wrong: at which step, in which layer, on which worker."""
    from ..analysis._findings import examine
    from ..analysis._recording import open_run
    from . import terminal

    recording = open_run(folder)
    findings = examine(recording)
    if as_json:
        print(json.dumps(findings, indent=2))
    else:
        terminal.print_findings(recording, findings, _MOST_FINDINGS)


@app.command()
def report(
    folder: Folder,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where to write it.  [default: DIR/report.html]"),
    ] = None,
) -> None:
    """Write the findings and plots as one HTML file that works offline."""
    from ..analysis._recording import open_run
    from ..analysis._report import write_report

    path, _ = write_report(open_run(folder), output)
    if path.is_file():
        print(printable(str(path)))


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The run folder to trust.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The run folder to check.")],
    tolerance: Annotated[
        float, typer.Option(metavar="REL", help="The relative difference that counts; try 0.02 for bf16.")
    ] = 1e-4,
) -> None:
    """Find the first step and the parameters at which two runs part.

    Exits with 0 if the gradients agree, and 1 if they part.
    """
    from ..analysis import _compare
    from ..analysis._recording import open_run
    from .compare import print_comparison

    runs = open_run(a), open_run(b)
    result = _compare.compare(*runs, tolerance)
    print_comparison(*runs, result)
    raise typer.Exit(1 if result.parted else 0)


@app.command()
def show(
    folder: Folder,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new steps and findings, until Ctrl-C.")
    ] = False,
) -> None:
    """Show a run's curves, largest gradients and findings in the terminal."""
    from .show import show

    try:
        show(folder, follow)
    except KeyboardInterrupt:
        if not follow:
            raise


@app.command()
def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Ends in .parquet, .csv or .jsonl.")],
) -> None:
    """Write rows of step, key and value as Parquet, CSV or JSON Lines."""
    from ..analysis._export import export
    from ..analysis._recording import counted, open_run

    print(printable(f"Wrote {counted(export(open_run(folder), file), 'row')} to {file}"))


@app.command()
def demo(
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps to train for.")] = 150,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder to write.")] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="A text file to train on.")] = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Data-parallel processes.")] = 2,
) -> None:
    """Train a small model with one bad batch, and explain the run."""
    from .._demo import run_demo
    from ..analysis._recording import open_run
    from ..analysis._report import write_report
    from . import terminal

    recording = open_run(run_demo(steps=steps, output=output, text=text, workers=workers))
    path, findings = write_report(recording, None)
    print()
    terminal.print_findings(recording, findings, _MOST_FINDINGS)
    terminal.say(f"The report is at {path}")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name may have letters that the terminal lacks.
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
        try:
            app(prog_name="gradmeter")
        except (OSError, ValueError, RuntimeError) as error:
            _complain(str(error))
            sys.exit(2)


def _complain(message: str) -> None:
    print(f"gradmeter: {printable(message)}", file=sys.stderr)
