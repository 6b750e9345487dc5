"""The `gradmeter` command. Each command imports what it needs, so that `--help` answers at once."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__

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
def demo(
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps to train for.")] = 150,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder to write.")] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="A text file to train on.")] = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Data-parallel processes.")] = 2,
) -> None:
    """Train a small model with one bad batch, and explain the run."""
    from .._demo import run_demo

    print(run_demo(steps=steps, output=output, text=text, workers=workers))


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"gradmeter: warning: {message}\n"
    try:
        app(prog_name="gradmeter")
    except (OSError, ValueError, RuntimeError) as error:
        print(f"gradmeter: {error}", file=sys.stderr)
        sys.exit(2)
