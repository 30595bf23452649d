"""A user's own labelled files, and the part of them that is held out."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.frame import in_metres
from kpconv.data.labels import find_label_field, read_codes, usable_points
from kpconv.data.proposal import propose
from kpconv.data.source import Source, sources_of_files
from kpconv.data.statistics import Statistics, measure_source
from kpconv.datasets.corrected import Corrected, classes_of_edits
from kpconv.datasets.dataset import Split
from kpconv.datasets.split_folders import Place, places_of
from kpconv.errors import DataError
from kpconv.io.finding import find_clouds
from kpconv.io.ownership import digest_of
from kpconv.progress import progress

_SPARSE = 0.25  # the share of labelled points below which a strip may hold none of them
_SQUARE_IN_CELLS = 8


@dataclass(frozen=True)
class UserFiles:
    """Clouds with a label for each point."""

    # What a program gave in place of the files of `train_data` and `val_data`.
    train: list[Source] | None = None
    val: list[Source] | None = None
    _listed: dict[tuple[str, ...], dict[Path, Place]] = field(default_factory=dict, init=False)

    def _places(self, paths: list[str]) -> dict[Path, Place]:
        """The files in `paths`. Each folder is searched once, as it may hold thousands."""
        if (key := tuple(paths)) not in self._listed:
            self._listed[key] = places_of(find_clouds(paths), paths)
        return self._listed[key]

    def _splits_in(self, paths: list[str]) -> set[Split | None]:
        return {place.split for place in self._places(paths).values()}

    def _has_val(self, config: Config) -> bool:
        return bool(self.val or config.val_data) or config.has_val_folders

    def sources(self, config: Config, split: Split | None) -> list[Source]:
        training = split == "train"
        if (self.val or config.val_data) and not training:
            return self.val or self.at(config.val_data, config)
        if self._has_val(config) and not training:
            return self._in_splits(config, {config.val_folders})
        corrected = self._corrected(config)
        sources = corrected.sources()
        if self._has_val(config) or config.holdout == 0:
            return sources
        if config.holdout_shape == "squares":
            parted = zip(sources, corrected.split(training), strict=True)
            return [part or _squares(source, config, training) for source, part in parted]
        return [
            _strip(source, statistics, config, training)
            for source, statistics in zip(sources, measure_all(sources, config), strict=True)
        ]

    def labelled(self, config: Config) -> list[Source]:
        return self._corrected(config).sources()

    def _corrected(self, config: Config) -> Corrected:
        if self.train:
            return Corrected(self.train, config)
        left_out = set() if config.val_folders == "none" else {"val", "test"}
        sources = self._in_splits(config, {None, "train", "val", "test"} - left_out)
        return Corrected(sources, config)

    def _in_splits(self, config: Config, splits: Set[str | None]) -> list[Source]:
        pairs = zip(
            self.at(config.train_data, config),
            self._places(config.train_data).values(),
            strict=True,
        )
        if chosen := [source for source, place in pairs if place.split in splits]:
            return chosen
        raise DataError(
            f"The settings validate on the {config.val_folders} folders beside train, and "
            f"{config.train_data[0]} has none. Add --set val_folders=none."
        )

    def with_val_folders(self, config: Config) -> Config:
        if config.val_folders is not None:
            return config
        splits = self._splits_in(config.train_data)
        return config.replace(val_folders=next((s for s in ("val", "test") if s in splits), "none"))

    def at(self, paths: list[str], config: Config) -> list[Source]:
        return sources_of_files(list(self._places(paths)), config.columns)

    def is_root(self, paths: list[str], config: Config) -> bool:
        has_folders = config.has_val_folders and not config.val_data
        return has_folders and config.val_folders in self._splits_in(paths)

    def propose(self, config: Config) -> Config:
        config = self.with_val_folders(config)
        if config.edits and not config.classes:
            config = config.replace(classes=classes_of_edits(config.edits))
        corrected = self._corrected(config)
        measured = measure_all(corrected.sources(), config)
        proposed = propose(measured, config)
        listed = {code for codes in proposed.classes.values() for code in codes}
        labels = sum(count for each in measured for code, count in each.codes if code in listed)
        # Squares hold out only the labels, and not the other fields that a loss may read.
        is_open = not (
            "holdout_shape" in config.model_fields_set
            or config.batch_fields
            or (self._has_val(config) and not config.val_data)
        )
        is_sparse = labels < _SPARSE * sum(each.points for each in measured)
        is_sparse |= corrected.has_only_strokes
        return proposed.replace(holdout_shape="squares") if is_open and is_sparse else proposed

    def describe(self, config: Config, split: Split | None) -> str:
        if self.val:
            return f"{len(self.val):,} clouds"
        if self._has_val(config) and not config.val_data:
            return f"the {config.val_folders} folders of {', '.join(config.train_data)}"
        if self._has_val(config) or config.holdout == 0:
            return ", ".join(config.val_data) or "none; the scores are of the training labels"
        if config.holdout_shape == "squares":
            if config.edits and self._corrected(config).has_only_strokes:
                return f"whole strokes, about {config.holdout:.0%} of those of each class"
            return f"small squares, with about {config.holdout:.0%} of the labels"
        return (
            f"a strip along one side of each training file, with {config.holdout:.0%} of its points"
        )


def refuse_shared_files(training: list[Path], validation: list[Path]) -> None:
    """Only files of a size that both splits have are read, and each of them once."""
    sizes = {file: file.stat().st_size for file in (*training, *validation)}
    shared = {sizes[file] for file in training} & {sizes[file] for file in validation}
    by_content = {digest_of(file): file for file in training if sizes[file] in shared}
    for file in validation:
        if sizes[file] in shared and (other := by_content.get(digest_of(file))):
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
