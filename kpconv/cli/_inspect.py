"""`kpconv inspect`."""

from typing import Annotated

import typer
from typer import Argument

from kpconv.cli import _options as options
from kpconv.cli._console import print_json
from kpconv.errors import DataError


def inspect(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Files, folders or models.")],
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Say what clouds, predictions or models hold, and what would go wrong in training."""
    from kpconv.report._inspection import inspect_paths
    from kpconv.report._inspection_text import format_inspection

    inspection = inspect_paths(paths, options.reading_config(classes, label_field, overrides))
    errors = [file["error"] for file in inspection["files"] if "error" in file]
    if len(errors) < len(inspection["files"]) + len(inspection["models"]):
        if json:
            print_json(inspection)
        else:
            typer.echo(format_inspection(inspection))
    if errors:
        raise DataError("\n".join(errors))
