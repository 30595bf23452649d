"""`kpconv predict`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import _options as options


def predict(
    model: options.Model,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, or folders of them.")],
    out: Annotated[Path, Option(metavar="FILE_OR_DIR", help="A file, or a folder for several.")],
    votes: options.Votes = 1,
    device: options.Device = None,
) -> None:
    """Write point clouds again with a class and a confidence for every point."""
    from kpconv.inference._folders import pair_outputs
    from kpconv.inference._predictor import Predictor

    pairs = pair_outputs(paths, out)
    predictor = Predictor(model, device)
    for path, output in pairs.items():
        predictor.predict_file(path, output, votes)
        typer.echo(f"Wrote {output}")
