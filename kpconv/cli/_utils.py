"""The command lines of utils/."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import _options as options
from kpconv.cli._console import run_alone
from kpconv.cli._inspect import inspect
from kpconv.cli._view import view

_File = Annotated[Path, Argument(metavar="FILE", help="A point cloud.")]
_Picture = Annotated[Path, Option(metavar="X.png", help="The picture to write.")]


def inspect_ply(arguments: Sequence[str] | None = None) -> None:
    def command(
        file: _File,
        png: Annotated[Path | None, Option(metavar="X.png", help="Also draw it.")] = None,
        html: Annotated[Path | None, Option(metavar="X.html", help="Also write a viewer.")] = None,
    ) -> None:
        """Print a prediction's class counts, and its IoU when the truth is in the file too."""
        inspect([str(file)])
        for out in filter(None, (png, html)):
            view(file, out)

    run_alone(command, arguments)


def plot_convergence(arguments: Sequence[str] | None = None) -> None:
    def command(runs: options.Runs, out: _Picture = Path("convergence.png")) -> None:
        """Draw the loss, the validation score and the speed of runs."""
        from kpconv.report._curves import save_convergence

        save_convergence(runs, out)
        typer.echo(f"Wrote {out}")

    run_alone(command, arguments)


def visualize_deformations(arguments: Sequence[str] | None = None) -> None:
    def command(
        model: options.Model,
        file: _File,
        at: Annotated[
            tuple[float, float, float] | None,
            Option(metavar="X Y Z", help="The place; by default the cloud's middle."),
        ] = None,
        layer: Annotated[int, Option(metavar="N", help="Of the deformable ones, from 0.")] = 0,
        out: _Picture = Path("deformation.png"),
    ) -> None:
        """Draw a deformable kernel's rigid points against its shifted ones."""
        from kpconv.report._deformations import save_deformation

        typer.echo(f"{save_deformation(model, file, at, layer, out)}\nWrote {out}")

    run_alone(command, arguments)
