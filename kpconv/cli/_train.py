"""`kpconv train`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from kpconv._architectures import overlay
from kpconv.cli import _options as options
from kpconv.errors import SettingsError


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
        str | None, Option(metavar="A,B", help="Such as one,height,returns,color,intensity.")
    ] = None,
    minutes: options.Minutes = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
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
    resume: Annotated[Path | None, Option(metavar="RUN", help="Continue this run.")] = None,
) -> None:
    """Train a model on labelled point clouds; for 10 minutes unless told otherwise."""
    from kpconv.model._settings_file import read_settings

    if not (paths or config or recipe or resume):
        raise SettingsError("Name the training data: kpconv train PATH...")
    settings = read_settings(config) if config else {}
    settings |= options.given(
        train_data=paths,
        val_data=val,
        classes=options.parse_classes(classes or []),
        label_field=label_field,
        features=features,
        minutes=minutes,
        epochs=epochs,
        seed=seed,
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
    is_first = os.environ.get("RANK", "0") == "0"
    if not is_first:  # Under torchrun, one process speaks for all.
        logging.getLogger("kpconv").setLevel(logging.ERROR)
    if resume and finetune:
        raise SettingsError("Give either --resume or --finetune, not both.")
    from kpconv.training._runs import resume_run, start_run

    out = (
        resume_run(resume, settings, device, out)
        if resume
        else start_run(settings, out, device, recipe, finetune)
    )
    if is_first:
        typer.echo(f"The model is in {out}")
