"""`kpconv export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import _options as options


def export(
    model: options.Model,
    out: Annotated[Path, Option(metavar="X.onnx", help="The file to write.")],
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[PATH...]", help="Clouds to calibrate --int8 on; by default the training data."
        ),
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="Store and multiply the weights in 8 bits.")
    ] = False,
) -> None:
    """Write a model as one ONNX file, which predict and test also run."""
    from kpconv.inference._export import export_model

    export_model(model, out, int8, paths or [])
    typer.echo(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
