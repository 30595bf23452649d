"""Rebuilds the built-in model from the data. Run it again to resume. See docs/built-in.md."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import torch
from ruamel.yaml import YAML

from kpconv.datasets.simulator.recipe import read_recipe
from kpconv.datasets.simulator.training_tiles import write_tiles
from kpconv.io.files import write_text
from kpconv.model.catalogue import BUILT_IN
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import load_checkpoint
from kpconv.model.settings_file import read_settings
from kpconv.nn.networks import LAST_LAYER
from kpconv.runtime import claim_process
from kpconv.training.runs import resume_run, start_run

SETTINGS, TILES = (Path(__file__).with_name(name) for name in ("asprs.yaml", "asprs_tiles.yaml"))
# Classes are not as common in real surveys as in the tiles. These were chosen on validation.
ODDS = {"ground": 0.7, "water": 0.55, "bridge": 1.4, "other": 1.5}


def keep_recipe(work: Path) -> None:
    """A work folder keeps the recipe that it began with, since its tiles and run are of that."""
    work.mkdir(parents=True, exist_ok=True)
    for path in (SETTINGS, TILES):
        if not (kept := work / path.name).exists():
            write_text(kept, path.read_text(encoding="utf-8"))
        if YAML(typ="safe").load(kept) != YAML(typ="safe").load(path):
            raise SystemExit(f"{path} differs from {kept}. Undo the change, or name a new folder.")


def write_training_tiles(data: Path, tiles: Path, workers: int | None = None) -> list[Path]:
    """Write those tiles of asprs_tiles.yaml that the folder `tiles` still lacks."""
    return write_tiles(read_recipe(TILES), data, tiles, workers)


def is_finished(run: Path) -> bool:
    last = load_checkpoint(run, last=True)
    return last.epoch >= last.config.epochs


def train(run: Path, tiles: Path, data: Path, start: str | None) -> None:
    if not run.exists():
        folders = {"train_data": tiles, "val_data": [data / "surveys/val", data / "aerial/val"]}
        start_run(read_settings(SETTINGS) | folders, run, finetune=start)
    elif not is_finished(run):
        resume_run(run, {}, None, None)


def with_odds(model: Checkpoint) -> Checkpoint:
    """The model with the odds of its classes multiplied by ODDS."""
    shifts = torch.tensor([ODDS.get(name, 1.0) for name in model.config.classes]).log()
    _, bias = LAST_LAYER
    return replace(model, weights=model.weights | {bias: model.weights[bias] + shifts})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the tiles, the run and the model")
    parser.add_argument("--data", type=Path, required=True, help="with aerial/ and surveys/ in it")
    parser.add_argument("--start", metavar="MODEL", default="asprs", help="first weights, or none")
    parser.add_argument("--install", action="store_true", help="make the result the built-in")
    parser.add_argument("--tiles-only", action="store_true", help="write the tiles, and stop")
    parser.add_argument("--workers", type=int, help="processes that write tiles; one for each core")
    arguments = parser.parse_args()
    claim_process()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    data, tiles, run = arguments.data, arguments.work / "tiles", arguments.work / "run"

    keep_recipe(arguments.work)
    written = write_training_tiles(data, tiles, arguments.workers)
    logging.info("%s has its %d tiles.", tiles, len(written))
    if arguments.tiles_only:
        return
    train(run, tiles, data, None if arguments.start == "none" else arguments.start)
    if not is_finished(run):
        raise SystemExit("The training is not finished. Run the same command again to resume it.")
    path = BUILT_IN["asprs"].weights if arguments.install else arguments.work / "asprs.tar"
    # The run validates on a few crops, so its score says little, and its "best" is the luckiest.
    last = replace(load_checkpoint(run, last=True), score=None)
    with_odds(last).without_paths().save(path)
    logging.info("The model is %s.", path)


if __name__ == "__main__":
    main()
