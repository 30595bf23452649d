"""Scores a model on disk, as the command line asks for it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kpconv.data._loader import Loader
from kpconv.datasets._registry import dataset_for
from kpconv.errors import DataError
from kpconv.inference._tester import ModelTester
from kpconv.io._formats import PathLike
from kpconv.metrics import Scores
from kpconv.model._loading import build_network, load_checkpoint


def score_model(
    model: PathLike,
    paths: Sequence[Path],
    votes: int,
    device: str | None,
    changes: dict[str, Any],
    out: Path | None = None,
) -> Scores:
    """On `paths`, or else on the data that the run held out."""
    config = load_checkpoint(model).config.replace(**changes)
    dataset = dataset_for(config)
    if not paths and not config.train_data:
        raise DataError(f"{model} does not record its validation data. Name the data to score.")
    sources = dataset.at(list(map(str, paths)), config) if paths else dataset.sources(config, "val")
    tester = ModelTester(build_network(config), config, model, device)
    scores = tester.test(Loader(sources, config, training=False), votes, out=out)
    where = ", ".join(map(str, paths)) or dataset.describe_validation(config)
    return replace(scores, protocol=f"{scores.protocol}, on {where}")
