"""`kpconv demo`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

_TRAINING_TILES = 3


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")] = None,
    minutes: Annotated[float, Option(metavar="N", help="How long to train.")] = 1.25,
) -> None:
    """Simulate an airborne survey, train on it, and label a tile that the model has not seen."""
    from kpconv.config import Config
    from kpconv.datasets._simulator import CLASSES, simulate_survey
    from kpconv.inference._predictor import Predictor
    from kpconv.io import write_cloud
    from kpconv.report._scan import scan_file
    from kpconv.report._tables import format_scores
    from kpconv.report._viewer import view_file
    from kpconv.training._run_folder import check_unused, new_folder_name
    from kpconv.training._runs import start_run

    out = out or new_folder_name("demo")
    check_unused(out)
    settings = {"classes": CLASSES, "minutes": minutes}
    Config(**settings)  # Refuses a wrong length before anything is written.
    typer.echo("This demo's data is simulated: its scores say nothing about real surveys.")
    tiles = [f"train/tile_{number}.laz" for number in range(_TRAINING_TILES)]
    for seed, name in enumerate([*tiles, "val/tile.laz", "unseen.laz"]):
        write_cloud(out / name, simulate_survey(seed))

    run = start_run({**settings, "train_data": out / "train", "val_data": out / "val"}, out / "run")
    Predictor(run).predict_file(out / "unseen.laz", out / "labelled.laz")

    if scores := scan_file(out / "labelled.laz", Config(), most=1).labels.scores():
        typer.echo(f"\nScores on the unseen simulated tile:\n{format_scores(scores)}\n")
    for name in ("labelled.png", "labelled.html"):
        view_file(out / "labelled.laz", out / name, Config(), [])
    typer.echo(
        f"The labelled tile: {out / 'labelled.laz'}\nIts picture:       {out / 'labelled.png'}\n"
        f"Open in a browser: {out / 'labelled.html'}"
    )
