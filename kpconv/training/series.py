"""Several runs of one recipe, one after another: a benchmark's folds, or several seeds."""

import logging
from pathlib import Path
from typing import Any

from kpconv.cluster import torchrun_place
from kpconv.config import Config
from kpconv.datasets.dataset import Benchmark
from kpconv.datasets.registry import BENCHMARKS, dataset_for, recipe_settings
from kpconv.errors import ModelError, SettingsError
from kpconv.model.checkpoint import CHECKPOINTS, CURRENT
from kpconv.model.loading import load_checkpoint
from kpconv.specs import overlay
from kpconv.training.runs import resume_run, start_run
from kpconv.training.schedule import Schedule

_log = logging.getLogger(__name__)

Series = dict[str, dict[str, Any]]  # the folder of each run, and the settings that are its own


def plan_folds(recipe: str, settings: dict[str, Any]) -> Series:
    """Each fold's data is looked for now, and not after the hours that the first ones take."""
    config = Config(**overlay(recipe_settings(recipe), settings))
    benchmark: Benchmark = BENCHMARKS[config.dataset or recipe]
    if not benchmark.folds:
        raise SettingsError(f"{benchmark.name} has one split, and no folds. Use --seeds N.")
    if "held_out" in settings:
        raise SettingsError("--folds holds out each part in turn. Leave held_out out.")
    for fold in benchmark.folds:
        benchmark.sources(benchmark.propose(config.replace(held_out=[fold])), "val")
    return {fold: {"held_out": [fold]} for fold in benchmark.folds}


def plan_seeds(count: int, recipe: str, settings: dict[str, Any]) -> Series:
    """The data that the runs are to be scored on is looked for now."""
    config = Config(**overlay(recipe_settings(recipe), settings))
    dataset = dataset_for(config)
    dataset.sources(dataset.propose(config), None)
    return {f"seed_{seed}": {"seed": seed} for seed in range(config.seed, config.seed + count)}


def run_series(
    series: Series,
    settings: dict[str, Any],
    folder: Path,
    device: str | None,
    recipe: str,
    finetune: str | None,
    resume: bool,
) -> list[Path] | None:
    """The finished runs; or None if one was stopped, which stops the rest too."""
    if torchrun_place().ranks > 1:
        raise SettingsError(
            "--folds and --seeds run in one process. Under torchrun, start each run by itself."
        )
    begun = [name for name in series if (folder / name / CHECKPOINTS / CURRENT).exists()]
    if begun and not resume:
        raise ModelError(f"{folder / begun[0]} already exists. Add --resume, or name a new folder.")
    for number, (name, own) in enumerate(series.items(), 1):
        _log.info("Run %d of %d: %s", number, len(series), folder / name)
        if name in begun:
            resume_run(folder / name, settings | own, device, None)
        else:
            start_run(settings | own, folder / name, device, recipe, finetune)
        if not _is_finished(folder / name):
            _log.info(
                "To continue them all, give the same options with --resume, and %s as RUN.", folder
            )
            return None
    return [folder / name for name in series]


def _is_finished(run: Path) -> bool:
    checkpoint = load_checkpoint(run, last=True)
    assert checkpoint.progress is not None
    schedule = Schedule(
        checkpoint.config, checkpoint.epoch, *checkpoint.progress["step_and_seconds"]
    )
    return schedule.done == 1 and schedule.step == 0
