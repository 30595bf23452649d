"""A user's own labelled files: scenes, shapes with parts, or shapes in a folder for each class."""

import filecmp
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.edits import read_edits, with_edits
from kpconv.data.frame import in_metres
from kpconv.data.labels import find_label_field, read_codes, usable_points
from kpconv.data.proposal import propose, propose_shape_cell
from kpconv.data.source import Source, sources_of_files
from kpconv.data.statistics import Statistics, measure_source
from kpconv.datasets.dataset import Split
from kpconv.errors import DataError
from kpconv.io.finding import find_clouds
from kpconv.progress import progress

_SPARSE = 0.25  # the share of labelled points below which a strip may hold none of them
_SQUARE_IN_CELLS = 8


@dataclass(frozen=True)
class UserFiles:
    """Clouds with a label for each point."""

    # What a program gave in place of the files of `train_data` and `val_data`.
    train: list[Source] | None = None
    val: list[Source] | None = None

    def _has_val(self, config: Config) -> bool:
        return bool(self.val or config.val_data)

    def sources(self, config: Config, split: Split | None) -> list[Source]:
        training = split == "train"
        if self._has_val(config) and not training:
            return self.val or self.at(config.val_data, config)
        sources = self.labelled(config)
        if self._has_val(config) or config.holdout == 0:
            return sources
        if config.holdout_shape == "squares":
            return [_squares(source, config, training) for source in sources]
        return [
            _strip(source, statistics, config, training)
            for source, statistics in zip(sources, measure_all(sources, config), strict=True)
        ]

    def labelled(self, config: Config) -> list[Source]:
        return self.train or with_edits(self.at(config.train_data, config), config.edits, config)

    def at(self, paths: list[str], config: Config) -> list[Source]:
        return sources_of_files(find_clouds(paths), config.columns)

    def is_root(self, paths: list[str], config: Config) -> bool:
        return False

    def propose(self, config: Config) -> Config:
        if config.edits and not config.classes:
            rounds = [read_edits(Path(path)).all_classes for path in config.edits]
            config = config.replace(classes=functools.reduce(operator.or_, rounds))
        measured = measure_all(self.labelled(config), config)
        proposed = propose(measured, config)
        listed = {code for codes in proposed.classes.values() for code in codes}
        labels = sum(count for each in measured for code, count in each.codes if code in listed)
        # Squares hold out only the labels, and not the other fields that a loss may read.
        is_open = not (
            "holdout_shape" in config.model_fields_set or config.batch_fields or self.val
        )
        is_sparse = labels < _SPARSE * sum(each.points for each in measured)
        return proposed.replace(holdout_shape="squares") if is_open and is_sparse else proposed

    def describe(self, config: Config, split: Split | None) -> str:
        if self.val:
            return f"{len(self.val):,} clouds"
        if self._has_val(config) or config.holdout == 0:
            return ", ".join(config.val_data) or "none; the scores are of the training labels"
        if config.holdout_shape == "squares":
            return f"small squares, with about {config.holdout:.0%} of the labels"
        return (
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


def measure_all(sources: list[Source], config: Config) -> list[Statistics]:
    measured = []
    with progress("Reading") as report:
        for source in sources:
            measured.append(measure_source(source, config))
            report(len(measured) / len(sources), source.name)
    return measured


def _strip(source: Source, statistics: Statistics, config: Config, training: bool) -> Source:
    """The source cut across its longer side. Neither part sees a point of the other."""
    axis = int(statistics.span(1) > statistics.span(0))
    edge = float(np.interp(1 - config.holdout, np.linspace(0, 1, 101), statistics.quantiles[axis]))

    def read() -> Iterator[Cloud]:
        for cloud in source.read():
            cloud = cloud[usable_points(cloud, config)]
            yield cloud[(in_metres(cloud, config)[:, axis] <= edge) == training]

    return replace(
        source,
        read=read,
        variant=f"{source.variant} {'xy'[axis]} {'<=' if training else '>'} {edge!r}",
    )


def _squares(source: Source, config: Config, training: bool) -> Source:
    """The whole source, with the labels of only one side of a scatter of squares."""

    def read() -> Iterator[Cloud]:
        for cloud in source.read():
            cloud = cloud[usable_points(cloud, config)]
            x, y = in_metres(cloud, config)[:, :2].T // (_SQUARE_IN_CELLS * config.cell_size)
            # Steps by these irrational numbers spread evenly, so even a small patch is shared.
            is_held = (0.7548776662 * x + 0.5698402910 * y) % 1 < config.holdout
            codes = np.where(is_held != training, read_codes(cloud, config), IGNORED)
            yield replace(
                cloud, fields=cloud.fields | {find_label_field(cloud, config) or "": codes}
            )

    variant = f"{source.variant} squares {config.holdout} {config.cell_size} {training}"
    return replace(source, read=read, variant=variant)


class UserShapes(UserFiles):
    """Shapes with a label for each point. Whole files are held out."""

    def sources(self, config: Config, split: Split | None) -> list[Source]:
        if self._has_val(config) or config.holdout == 0:
            return super().sources(config, split)
        by_folder = defaultdict(list)
        for source in self.train or self.at(config.train_data, config):
            by_folder[tuple(file.parent for file in source.files)].append(source)
        training, held_out = [], []
        for sources in by_folder.values():
            count = min(max(round(config.holdout * len(sources)), 1), len(sources) - 1)
            order = np.random.default_rng(0).permutation(len(sources))
            held_out += [sources[i] for i in sorted(order[:count])]
            training += [sources[i] for i in sorted(order[count:])]
        if not held_out:
            raise DataError("No folder has two shapes, so none can be held out. Give --val.")
        return training if split == "train" else held_out

    def propose(self, config: Config) -> Config:
        measured = measure_all(self.labelled(config), config)
        proposal = {"features": ["one"], "cell_size": propose_shape_cell(measured, config)}
        proposal |= {"crops_per_batch": 16, "crop_radius": 1.0}
        given = config.model_dump(exclude_unset=True)
        return propose(measured, config.replace(**{**proposal, **given}))

    def describe(self, config: Config, split: Split | None) -> str:
        if self._has_val(config):
            return super().describe(config, split)
        return f"{config.holdout:.0%} of the shapes in each folder"


class UserShapeClasses(UserShapes):
    """Each shape takes the label of its folder."""

    def at(self, paths: list[str], config: Config) -> list[Source]:
        sources = []
        for source in super().at(paths, config):
            file = source.files[0]
            name = _class_of(file, paths)
            if name not in config.classes:
                raise DataError(
                    f"{file} is in the folder {name!r}, which is none of the classes "
                    f"({', '.join(config.classes)})."
                )
            code = config.classes[name][0]
            read = functools.partial(_read, source, code, config.label_field or "label")
            sources.append(replace(source, read=read, variant=f"{source.variant} {code}"))
        return sources

    def propose(self, config: Config) -> Config:
        if not (config.classes or self.train):
            names = {_class_of(file, config.train_data) for file in find_clouds(config.train_data)}
            if len(names) < 2:
                raise DataError(
                    "Classification needs a folder of shapes for each of two classes or more."
                )
            config = config.replace(classes=sorted(names))
        return super().propose(config)


def _class_of(file: Path, paths: list[str]) -> str:
    """The folder just below the one named, or else the file's own."""
    for path in paths:
        if file.is_relative_to(path) and len(parts := file.relative_to(path).parts) > 1:
            return parts[0]
    return file.absolute().parent.name


def _read(source: Source, code: int, label_field: str) -> Iterator[Cloud]:
    for cloud in source.read():
        fields = {**cloud.fields, label_field: np.full(len(cloud), code)}
        yield replace(cloud, fields=fields, las_codes=False)
