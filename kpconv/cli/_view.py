"""`kpconv view`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import _options as options


def view(
    file: Annotated[Path, Argument(metavar="FILE", help="A cloud, or a prediction.")],
    out: Annotated[Path, Option(metavar="X.html|X.png", help="The page or the picture to write.")],
    color: Annotated[
        str,
        Option(
            metavar="A,B", help="Only these: prediction, truth, error, confidence, height, rgb."
        ),
    ] = "",
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    overrides: options.Overrides = None,
) -> None:
    """Draw a cloud, as a page to explore offline or as a picture."""
    from kpconv.report._viewer import view_file

    config = options.reading_config(classes, label_field, overrides)
    typer.echo(f"Wrote {out}: {view_file(file, out, config, options.listed(color))}")
