"""A user's own labelled files."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv._progress import progress
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data._labels import usable_points
from kpconv.data._positions import in_metres
from kpconv.data._proposal import propose
from kpconv.data._source import Source, sources_of_files
from kpconv.data._survey import Survey, survey_source
from kpconv.datasets._dataset import Split
from kpconv.errors import DataError
from kpconv.io._formats import find_clouds


class UserFiles:
    """Clouds with a label for each point."""

    def sources(self, config: Config, split: Split | None) -> list[Source]:
        training = split == "train"
        if config.val_data:
            return self.at(config.train_data if training else config.val_data, config)
        sources = self.at(config.train_data, config)
        return [
            _strip(source, survey, config, training)
            for source, survey in zip(sources, survey_all(sources, config), strict=True)
        ]

    def at(self, paths: list[str], config: Config) -> list[Source]:
        return sources_of_files(find_clouds(paths), config.columns)

    def is_root(self, paths: list[str], config: Config) -> bool:
        return False

    def propose(self, config: Config) -> Config:
        return propose(survey_all(self.at(config.train_data, config), config), config)

    def describe(self, config: Config, split: Split | None) -> str:
        return ", ".join(config.val_data) or (
            f"a strip along one side of each training file, with {config.holdout:.0%} of its points"
        )


def refuse_shared_files(training: list[Path], validation: list[Path]) -> None:
    by_size = defaultdict(list)
    for file in training:
        by_size[file.stat().st_size].append(file)
    for file in validation:
        for other in by_size[file.stat().st_size]:
            if filecmp.cmp(file, other, shallow=False):
                also = "" if file.samefile(other) else f" (as its copy {other})"
                raise DataError(
                    f"{file} is in both the validation and the training data{also}. "
                    "Its score would mean nothing: keep it in one."
                )


def survey_all(sources: list[Source], config: Config) -> list[Survey]:
    surveys = []
    with progress("Reading") as report:
        for source in sources:
            surveys.append(survey_source(source, config))
            report(len(surveys) / len(sources), source.name)
    return surveys


def _strip(source: Source, survey: Survey, config: Config, training: bool) -> Source:
    """The source cut across its longer side. Neither part sees a point of the other."""
    axis = int(survey.span(1) > survey.span(0))
    edge = float(np.interp(1 - config.holdout, np.linspace(0, 1, 101), survey.quantiles[axis]))

    def read() -> Iterator[Cloud]:
        for cloud in source.read():
            cloud = cloud[usable_points(cloud, config)]
            yield cloud[(in_metres(cloud, config)[:, axis] <= edge) == training]

    return replace(
        source,
        read=read,
        variant=f"{source.variant} {'xy'[axis]} {'<=' if training else '>'} {edge!r}",
    )
