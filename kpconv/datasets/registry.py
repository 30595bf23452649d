"""The data set that the settings name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.source import Source, sources_of_clouds
from kpconv.datasets.dataset import Benchmark, Dataset, Split
from kpconv.datasets.modelnet import FAST_RECIPE, MODELNET40
from kpconv.datasets.oakland import OAKLAND
from kpconv.datasets.outdoor import DALES, NPM3D, SENSATURBAN, TORONTO3D
from kpconv.datasets.pointcept import POINTCEPT, SCANNET
from kpconv.datasets.s3dis import LARGE_RECIPE, S3DIS
from kpconv.datasets.semantic_kitti import SEMANTIC_KITTI
from kpconv.datasets.shapes import SHAPENET_PART
from kpconv.datasets.user import UserFiles
from kpconv.datasets.user_shapes import UserShapeClasses, UserShapes
from kpconv.errors import DataError, SettingsError

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        S3DIS,
        NPM3D,
        TORONTO3D,
        SENSATURBAN,
        DALES,
        OAKLAND,
        SCANNET,
        POINTCEPT,
        SEMANTIC_KITTI,
        MODELNET40,
        SHAPENET_PART,
    )
}
_OTHER_RECIPES = {"S3DIS_large": LARGE_RECIPE, "ModelNet40_fast": FAST_RECIPE}
_OWN_DATA: dict[str, type[UserFiles]] = {
    "cloud_segmentation": UserFiles,
    "slam_segmentation": UserFiles,
    "part_segmentation": UserShapes,
    "classification": UserShapeClasses,
}


def find_benchmark(name: str) -> Benchmark | None:
    return next((b for known, b in BENCHMARKS.items() if known.lower() == name.lower()), None)


def dataset_for(config: Config) -> Dataset:
    if config.dataset is None:
        return _OWN_DATA[config.task]()
    if benchmark := find_benchmark(config.dataset):
        return benchmark
    raise SettingsError(
        f"There is no data set {config.dataset!r}. There are: {', '.join(BENCHMARKS)}."
    )


def dataset_of_clouds(
    config: Config, train: Sequence[Cloud] | None, val: Sequence[Cloud] | None
) -> Dataset:
    is_named = (train is not None and config.train_data) or (val is not None and config.val_data)
    if config.dataset or config.edits or is_named:
        raise SettingsError(
            "Clouds take the place of the settings train_data and val_data, and go with neither "
            "dataset nor edits. Give the one or the other."
        )
    training = None if train is None else sources_of_clouds(train, "train")
    validation = None if val is None else sources_of_clouds(val, "val")
    contents = {source.variant: source.name for source in training or ()}
    if shared := [source for source in validation or () if source.variant in contents]:
        raise DataError(
            f"{shared[0].name} and {contents[shared[0].variant]} are the same cloud. "
            "Its score would mean nothing: keep it in one split."
        )
    return _OWN_DATA[config.task](train=training, val=validation)


def recipe_settings(name: str) -> dict[str, Any]:
    """A benchmark's published settings, or a task's defaults for one's own data."""
    if benchmark := find_benchmark(name):
        return {**benchmark.recipe, "dataset": benchmark.name}
    for known, recipe in _OTHER_RECIPES.items():
        if name.lower() == known.lower():
            return dict(recipe)
    if name in _OWN_DATA:
        return {"task": name}
    known = ", ".join([*BENCHMARKS, *_OTHER_RECIPES, *_OWN_DATA])
    raise SettingsError(f"There is no recipe {name!r}. There are: {known}.")


def find_sources(
    config: Config, data: Sequence[Path], split: Split | None
) -> tuple[list[Source], str]:
    """The clouds in `data`, or else the run's own `split`; and what they are, in words.

    If `data` is the root of the run's benchmark, it stands for that benchmark's `split`.
    """
    dataset, paths = dataset_for(config), list(map(str, data))
    if dataset.is_root(paths, config):
        config, paths = config.replace(train_data=paths), []
    if paths:
        return dataset.at(paths, config), ", ".join(paths)
    return dataset.sources(config, split), dataset.describe(config, split)


def check_still_there(config: Config, remedy: str) -> None:
    """A run records where its data was, and projects get moved."""
    if gone := [path for path in config.val_data or config.train_data if not Path(path).exists()]:
        raise DataError(f"The run's data was at {gone[0]}, which does not exist now. {remedy}")
