"""A user's own shapes: with a label for each point, or in a folder for each class."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.proposal import are_aligned, propose, propose_shape_cell
from kpconv.data.source import Source
from kpconv.data.statistics import measure_shapes
from kpconv.datasets.dataset import Split
from kpconv.datasets.split_folders import SPLIT_OF_NAME, Place
from kpconv.datasets.user import UserFiles
from kpconv.errors import DataError
from kpconv.settings import ClassScheme
from kpconv.specs import overlay

# Chosen on a fifth of ModelNet40's training shapes, for runs of minutes.
CLASSIFIER: dict[str, Any] = {
    "network": "kpconvd_shapes",
    "features": ["one", "crop_position"],
    "crops_per_batch": 32,
    "sampling": "clouds",
    "class_weights": "none",
    "label_smoothing": 0.2,
    "augment_scale": (0.85, 1.15),
}


class UserShapes(UserFiles):
    """Shapes with a label for each point. Whole files are held out."""

    def sources(self, config: Config, split: Split | None) -> list[Source]:
        if self._has_val(config) or config.holdout == 0:
            return super().sources(config, split)
        by_folder = defaultdict(list)
        for source in self.train or self.at(config.train_data, config):
            by_folder[tuple(file.parts[:-1] for file in source.files)].append(source)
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
        config = self.with_val_folders(config)
        measured = measure_shapes(self.labelled(config), config)
        given = config.model_dump(exclude_unset=True)
        config = Config(**overlay(self._defaults(config), given))
        is_coarse = config.task == "classification" and config.network == CLASSIFIER["network"]
        proposal = {
            "cell_size": propose_shape_cell(measured, config, 16 if is_coarse else 100),
            "augment_rotation": "none" if are_aligned(measured) else "vertical",
            "crop_radius": 1.0,
        }
        return propose(measured, config.replace(**proposal | given))

    def _defaults(self, config: Config) -> dict[str, Any]:
        return {"features": ["one"], "crops_per_batch": 16}

    def describe(self, config: Config, split: Split | None) -> str:
        if self._has_val(config) or config.holdout == 0:
            return super().describe(config, split)
        return f"{config.holdout:.0%} of the shapes in each folder"


class UserShapeClasses(UserShapes):
    """Each shape takes the label of its folder."""

    def at(self, paths: list[str], config: Config) -> list[Source]:
        sources, names = super().at(paths, config), _classes_of(self._places(paths), config)
        labelled = []
        for source, (file, name) in zip(sources, names.items(), strict=True):
            if name not in config.classes:
                raise DataError(
                    f"{file} is in the folder {name!r}, which is none of the classes "
                    f"({', '.join(config.classes)})."
                )
            labelled.append(with_label(source, config.classes[name][0], config))
        return labelled

    def propose(self, config: Config) -> Config:
        if not (config.classes or self.train):
            if len(names := set(_classes_of(self._places(config.train_data), config).values())) < 2:
                raise DataError(
                    "Classification needs a folder of shapes for each of two classes or more."
                )
            config = config.replace(classes=sorted(names))
        return super().propose(config)

    def _defaults(self, config: Config) -> dict[str, Any]:
        defaults = dict(CLASSIFIER)
        if "architecture" in config.model_fields_set:
            del defaults["network"]
        # A position in the world says nothing of a shape.
        return defaults if config.normalize_shapes else defaults | {"features": ["one"]}


def _classes_of(places: dict[Path, Place], config: Config) -> dict[Path, str]:
    """The folder just below the one named, or else the file's own. A split's folder is none."""
    one_each = {file.parts[:-1]: file for file in places}.values()
    are_splits = all(file.absolute().parent.name.lower() in SPLIT_OF_NAME for file in one_each)

    def own_folder(file: Path) -> str:
        folder = file.absolute().parent
        is_class_above = folder.parent.name in config.classes or not config.classes
        return folder.parent.name if are_splits and is_class_above else folder.name

    return {
        file: place.folders[0] if place.folders else own_folder(file)
        for file, place in places.items()
    }


def with_label(source: Source, code: int, scheme: ClassScheme) -> Source:
    """The same shape, with that code as the label of every point."""
    read = functools.partial(_read, source, code, scheme.label_field or "label")
    return replace(source, read=read, variant=f"{source.variant} {code}")


def _read(source: Source, code: int, label_field: str) -> Iterator[Cloud]:
    for cloud in source.read():
        fields = {**cloud.fields, label_field: np.full(len(cloud), code)}
        yield replace(cloud, fields=fields, las_codes=False)
