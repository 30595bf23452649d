"""`kpconv test`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from kpconv.cli import _options as options
from kpconv.cli._console import print_json


def test(
    model: options.Model,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH...]", help="Labelled data; by default the run's validation data."),
    ] = None,
    votes: options.Votes = 1,
    device: options.Device = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Score a model on every point of labelled clouds."""
    from kpconv.inference._scoring import score_model
    from kpconv.report._tables import format_scores

    scores = score_model(model, paths or [], votes, device, options.parse_overrides(overrides))
    if json:
        print_json(scores.as_dict())
    else:
        typer.echo(format_scores(scores))
