"""Scores a model on disk, as the command line asks for it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kpconv.config import Config
from kpconv.data._loader import Loader
from kpconv.data._source import Source
from kpconv.datasets._dataset import Split
from kpconv.datasets._registry import dataset_for
from kpconv.errors import DataError, SettingsError
from kpconv.inference._margins import with_margins
from kpconv.inference._tester import ModelTester
from kpconv.io._formats import PathLike
from kpconv.metrics import Scores
from kpconv.model._checkpoint import CHECKPOINTS
from kpconv.model._loading import change_for_use, load_checkpoint, network_for


def score_model(
    model: PathLike,
    data: Path | Sequence[Path] | None,
    votes: int,
    device: str | None,
    changes: dict[str, Any],
    split: Split | None = None,
    out: Path | None = None,
    ply: bool = True,
) -> Scores:
    """On `data`, or else on what the run held out. A benchmark's root stands for its `split`."""
    checkpoint = load_checkpoint(model)
    config = change_for_use(checkpoint.config, changes)
    sources, where = scored_sources(model, config, data, split)
    tester = ModelTester(network_for(checkpoint), config, model, device)
    scores = tester.test(Loader(sources, config, training=False), votes, out=out, ply=ply)
    return replace(scores, protocol=f"{scores.protocol}, on {where}")


def scored_sources(
    model: PathLike, config: Config, data: Path | Sequence[Path] | None, split: Split | None = None
) -> tuple[list[Source], str]:
    """The clouds, and what they are in words."""
    dataset = dataset_for(config)
    paths = [str(path) for path in ([data] if isinstance(data, Path) else data or [])]
    if dataset.is_root(paths, config):
        config, paths = config.replace(train_data=paths), []
    if not (paths or config.train_data or config.dataset):
        raise DataError(f"{model} does not record its validation data. Name the data to score.")
    sources = dataset.at(paths, config) if paths else dataset.sources(config, split)
    if paths or config.val_data:
        sources = with_margins(sources, config)
    return sources, ", ".join(paths) or dataset.describe(config, split)


def output_names(models: Sequence[Path]) -> list[str]:
    """A folder name for each model: its run's, numbered where two are the same."""

    def name(model: Path) -> str:
        in_run = model.parent.name == CHECKPOINTS
        return model.parent.parent.name if in_run else model.name if model.is_dir() else model.stem

    names = [name(model.resolve()) for model in models]
    return [n if names.count(n) == 1 else f"{n}_{i}" for i, n in enumerate(names, 1)]


def check_folds(models: Sequence[Path]) -> None:
    held_out = [load_checkpoint(model).config.held_out for model in models]
    counts = Counter(part for parts in held_out for part in parts)
    if not all(held_out) or max(counts.values()) > 1:
        parts = "; ".join(", ".join(parts) or "no named part" for parts in held_out)
        raise SettingsError(
            f"--pool needs runs that held out different parts. These have: {parts}."
        )
