"""The commands that train a model: train and demo."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from kpconv.cli import options
from kpconv.cli.predict import deliver
from kpconv.cluster import torchrun_place
from kpconv.errors import SettingsError
from kpconv.specs import overlay


def train(
    paths: Annotated[
        list[Path] | None, Argument(metavar="PATH...", help="Labelled files, or folders of them.")
    ] = None,
    val: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH", help="Validation data. Without it, a strip of each file is held out."
        ),
    ] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="A new folder for the run.")] = None,
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    features: Annotated[
        str | None, Option(metavar="A,B", help="Such as one,above_terrain,returns,color,intensity.")
    ] = None,
    minutes: options.Minutes = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    tag: Annotated[
        str | None,
        Option(
            metavar="TEXT", help="Names the run's code. Runs with other tags are never averaged."
        ),
    ] = None,
    device: options.Device = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME", help="A benchmark, such as S3DIS, or a task, such as classification."
        ),
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings, as YAML.")] = None,
    overrides: options.Overrides = None,
    finetune: options.Finetune = None,
    edits: Annotated[
        list[Path] | None,
        Option(metavar="EDITS.json", help="Take the labels from the viewer's corrections."),
    ] = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Continue this run.")] = None,
) -> None:
    """Train a model on labelled point clouds; for 10 minutes unless told otherwise."""
    from kpconv.model.settings_file import read_settings

    if not (paths or config or recipe or resume):
        raise SettingsError("Name the training data: kpconv train PATH...")
    settings = read_settings(config) if config else {}
    settings |= options.given(
        train_data=paths,
        val_data=val,
        edits=edits,
        classes=options.parse_classes(classes or []),
        label_field=label_field,
        features=features,
        minutes=minutes,
        epochs=epochs,
        seed=seed,
        tag=tag,
    )
    settings = overlay(settings, options.parse_overrides(overrides))
    run_training(settings, out, device, recipe, finetune, resume)


def run_training(
    settings: dict[str, Any],
    out: Path | None,
    device: str | None = None,
    recipe: str | None = None,
    finetune: str | None = None,
    resume: Path | None = None,
) -> None:
    is_first = torchrun_place().rank == 0
    if not is_first:  # Under torchrun, one process speaks for all.
        logging.getLogger("kpconv").setLevel(logging.ERROR)
    if resume and finetune:
        raise SettingsError("Give either --resume or --finetune, not both.")
    from kpconv.training.runs import resume_run, start_run

    out = (
        resume_run(resume, settings, device, out)
        if resume
        else start_run(settings, out, device, recipe, finetune)
    )
    if is_first:
        typer.echo(f"The model is in {out}")


_TRAINING_TILES = 5


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")] = None,
    minutes: Annotated[float, Option(metavar="N", help="How long to train.")] = 1.25,
) -> None:
    """Simulate an airborne survey, train on it, and deliver a tile that it has not seen."""
    from kpconv.config import Config
    from kpconv.datasets.simulator import DEMO_CLASSES, simulate_demo
    from kpconv.inference.predictor import Predictor
    from kpconv.io import write_cloud
    from kpconv.report.summary import summarize_file
    from kpconv.report.tables import format_scores
    from kpconv.report.viewer import view_file
    from kpconv.training.run_folder import check_unused, new_folder_name
    from kpconv.training.runs import start_run

    out = out or new_folder_name("demo")
    check_unused(out)
    settings = {"classes": DEMO_CLASSES, "minutes": minutes}
    Config(**settings)  # Refuses a wrong length before anything is written.
    typer.echo("This demo's data is simulated: its scores say nothing about real surveys.")
    tiles = [f"train/tile_{number}.laz" for number in range(_TRAINING_TILES)]
    for seed, name in enumerate([*tiles, "val/tile.laz", "unseen.laz"]):
        write_cloud(out / name, simulate_demo(seed))

    run = start_run({**settings, "train_data": out / "train", "val_data": out / "val"}, out / "run")
    Predictor(run).predict_file(out / "unseen.laz", out / "labelled.laz")
    deliver([out / "unseen.laz"], out / "delivery", model=str(run))

    if scores := summarize_file(out / "labelled.laz", Config(), most=1).labels.scores():
        typer.echo(f"\nScores on the unseen simulated tile:\n{format_scores(scores)}\n")
    for name in ("labelled.png", "labelled.html"):
        view_file(out / "labelled.laz", out / name, Config(), [])
    typer.echo(
        f"The labelled tile: {out / 'labelled.laz'}\nIts picture:       {out / 'labelled.png'}\n"
        f"Its delivery:      {out / 'delivery/report.html'}\n"
        f"Open in a browser: {out / 'labelled.html'}"
    )
