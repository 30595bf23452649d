"""`kpconv report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kpconv.cli import _options as options


def report(
    runs: options.Runs,
    out: Annotated[Path, Option(metavar="X.html", help="The page to write.")] = Path("report.html"),
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help="In place of the runs' validation data.")
    ] = None,
    mistakes: Annotated[
        bool, Option(help="Run each model, for its confusion matrix and its worst areas.")
    ] = True,
    device: options.Device = None,
) -> None:
    """Write one page that compares runs: their curves, their scores and their mistakes."""
    from kpconv.report._run_report import write_report

    write_report(runs, out, data or [], device, mistakes)
    typer.echo(f"Wrote {out}")
