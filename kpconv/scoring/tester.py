"""Scores a trained network, and writes what viewers and the benchmarks' servers take."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kpconv.config import Config
from kpconv.data.cache import report_unlisted
from kpconv.data.cells import refuse_own_labels
from kpconv.data.loader import Loader, check_loaders
from kpconv.data.source import Source
from kpconv.datasets.dataset import Split
from kpconv.datasets.registry import check_still_there, dataset_for, find_sources
from kpconv.errors import DataError, SettingsError
from kpconv.inference.engine import Engine
from kpconv.inference.labelling import Labelling
from kpconv.inference.mosaics import with_footprints
from kpconv.inference.voting import plan_voting
from kpconv.io.formats import PathLike
from kpconv.metrics import Scores, pool_scores
from kpconv.model.checkpoint import CHECKPOINTS
from kpconv.model.loading import (
    change_for_use,
    check_settings_fit,
    load_checkpoint,
    load_weights,
    network_for,
)
from kpconv.nn.networks import with_outputs_of
from kpconv.progress import count_clouds, progress
from kpconv.runtime import choose_device
from kpconv.scoring.instances import InstanceJudge
from kpconv.scoring.results import SUBMISSION, all_codes, pack_submission, write_clouds
from kpconv.specs import SHAPE_TASKS
from kpconv.tasks import task_for
from kpconv.tasks.task import Tally, Task

_log = logging.getLogger(__name__)


class ModelTester:
    """Scores a network on every original point of a split.

    Args:
        net: Any module that maps a `Batch` to logits.
        config: The settings that it was trained with.
        chkp_path: A run folder or a checkpoint to load into `net`. By default, it is used as it is.
        device: Such as "cpu" or "cuda:1". By default, a GPU if there is one.

    Raises:
        ModelError: The checkpoint is missing or damaged, or does not fit `net`.
        SettingsError: The device cannot be used.
    """

    def __init__(
        self,
        net: nn.Module,
        config: Config,
        chkp_path: PathLike | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._weights, config = "the network's own weights", with_outputs_of(net, config)
        if chkp_path is not None:
            checkpoint = load_checkpoint(chkp_path)
            load_weights(net, checkpoint)
            check_settings_fit(config, checkpoint)
            self._weights = checkpoint.describe()
        self._engine = Engine(net, config, choose_device(device))

    def test(
        self,
        loader: Loader,
        votes: int | None = None,
        *,
        out: PathLike | None = None,
        ply: bool = True,
    ) -> Scores:
        """Label a loader's clouds as `Predictor` does, and pool them in one confusion matrix.

        Args:
            loader: From `prepare`. Its whole clouds are scored, not its crops.
            votes: Passes to average. Each one after the first is shifted and augmented. By default
                the setting `test_protocol` decides, whose own default is one pass.
            out: A folder for a benchmark's submission files.
            ply: Whether `out` also gets `predictions/` and `probs/`.

        Returns:
            The scores.

        Raises:
            DataError: A cloud cannot be read, or has no labels.
        """
        check_loaders(loader)
        return self._score(loader.sources, votes, Judge(self._engine.task), out, ply)

    def _score(
        self,
        sources: Sequence[Source],
        votes: int | None,
        judge: "Judge",
        out: PathLike | None,
        ply: bool,
    ) -> Scores:
        voting, submitted = plan_voting(votes, self._engine.config), []
        if voting.protocol != "single":
            message = "Testing %s: %s. That is about %.0f times the work of --votes 1."
            _log.info(message, count_clouds(len(sources)), voting.words, voting.work)
        points = 0
        with progress("Testing") as report:
            results = self._engine.label_all(sources, votes, labelled=True)
            for done, (source, labelling) in enumerate(results, 1):
                refuse_own_labels(source, labelling.counts)
                judge.add(source, labelling)
                judge.instances.add(source, labelling)
                points += len(labelling)
                if out is not None and ply:
                    write_clouds(Path(out), source, labelling)
                if out is not None and source.submit is not None:
                    submitted.append(source.submit(Path(out, SUBMISSION), all_codes(labelling)))
                report(done / len(sources), "")
        if out is not None and submitted and not all(source.labelled for source in sources):
            pack_submission(Path(out, SUBMISSION), submitted)
        report_unlisted(judge.unlisted, "test data")
        scores = judge.scores()
        if scores.accuracy is None and points and all(source.labelled for source in sources):
            raise DataError(
                f"There is nothing to score: no point of {sources[0].name} or any other cloud has "
                "a label of the model's classes. Give the files' own codes with --class, or "
                "their field with --set label_field=NAME."
            )
        details = judge.instances.scores() | scores.details
        return replace(scores, protocol=f"{self._weights}, {voting.words}", details=details)


class Judge:
    """Pools the points of labelled clouds into scores."""

    def __init__(self, task: Task) -> None:
        self.tally, self.unlisted = task.tally_type(task.config), Counter[int]()
        self.by_file: list[Scores] = []  # of scenes; shapes go straight to the tally
        self.instances = InstanceJudge(
            task.config, task.config, np.arange(len(task.config.classes))
        )

    def add(self, source: Source, labelling: Labelling) -> None:
        self.unlisted.update(dict(labelling.counts.unlisted))
        if self.tally.config.task in SHAPE_TASKS:
            labelling.add_to(self.tally)
        else:
            labelling.add_to(tally := Tally(self.tally.config))
            self.by_file.append(tally.scores_of_file(labelling.counts.las_codes))

    def scores(self) -> Scores:
        return pool_scores(self.by_file) if self.by_file else self.tally.scores()


def score_model(
    model: PathLike,
    data: Sequence[Path],
    votes: int | None,
    device: str | None,
    changes: dict[str, Any],
    split: Split | None = None,
    out: Path | None = None,
    ply: bool = True,
    judge_for: Callable[[Task], Judge] = Judge,
) -> Scores:
    """On `data`, or else on what the run held out. A benchmark's root stands for its `split`."""
    checkpoint = load_checkpoint(model)
    config = change_for_use(checkpoint.config, changes, on_own_data=not data)
    tester = ModelTester(network_for(checkpoint), config, model, device)
    sources, where = scored_sources(model, tester._engine, data, votes, split)
    scores = tester._score(sources, votes, judge_for(task_for(config)), out, ply)
    # The count shows a benchmark's split that is only partly there.
    return replace(scores, protocol=f"{scores.protocol}, on {where} ({count_clouds(len(sources))})")


def scored_sources(
    model: PathLike,
    engine: Engine,
    data: Sequence[Path],
    votes: int | None,
    split: Split | None = None,
) -> tuple[list[Source], str]:
    """The clouds, with their halos, and what they are in words."""
    config = engine.config
    if not (data or config.train_data or config.dataset):
        raise DataError(f"{model} does not record its validation data. Name the data to score.")
    if not data:
        check_still_there(config, "Name it again: as PATH... to test, or with --data to report.")
    sources, where = find_sources(config, data, split)
    are_files = data and not dataset_for(config).is_root(list(map(str, data)), config)
    if are_files or config.val_data or config.has_val_folders:
        sources = with_footprints(sources, config, engine.cutting(votes).halo)
    return sources, where


def output_names(models: Sequence[Path]) -> list[str]:
    """A folder name for each model: its run's, numbered where two are the same."""

    def name(model: Path) -> str:
        in_run = model.parent.name == CHECKPOINTS
        return model.parent.parent.name if in_run else model.name if model.is_dir() else model.stem

    names = [name(model.resolve()) for model in models]
    return [n if names.count(n) == 1 else f"{n}_{i}" for i, n in enumerate(names, 1)]


def named_runs(paths: Sequence[Path]) -> list[tuple[str, Path]]:
    """A name for each model's outputs. A folder of runs, as --seeds makes, gives them all."""
    models = []
    for path, name in zip(paths, output_names(paths), strict=True):
        is_run = (path / CHECKPOINTS).is_dir()
        runs = [] if is_run else sorted(found.parent for found in path.glob(f"*/{CHECKPOINTS}"))
        models += [(f"{name}/{run.name}", run) for run in runs] or [(name, path)]
    return models


def check_folds(models: Sequence[Path]) -> None:
    held_out = [load_checkpoint(model).config.held_out for model in models]
    counts = Counter(part for parts in held_out for part in parts)
    if not all(held_out) or max(counts.values()) > 1:
        parts = "; ".join(", ".join(parts) or "no named part" for parts in held_out)
        raise SettingsError(
            f"--pool needs runs that held out different parts. These have: {parts}."
        )
