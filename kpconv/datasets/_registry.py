"""The data set that the settings name."""

from typing import Any

from kpconv.config import Config
from kpconv.datasets._benchmark import Benchmark
from kpconv.datasets._dataset import Dataset
from kpconv.datasets._outdoor import NPM3D, SENSATURBAN, TORONTO3D
from kpconv.datasets._s3dis import LARGE_RECIPE, S3DIS
from kpconv.datasets._semantic_kitti import SEMANTIC_KITTI
from kpconv.datasets._shapes import MODELNET40, SHAPENET_PART
from kpconv.datasets._user_files import UserFiles
from kpconv.datasets._user_shapes import UserShapeClasses, UserShapes
from kpconv.errors import SettingsError

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        S3DIS,
        NPM3D,
        TORONTO3D,
        SENSATURBAN,
        SEMANTIC_KITTI,
        MODELNET40,
        SHAPENET_PART,
    )
}
_LARGE_S3DIS = "S3DIS_large"
_OWN_DATA: dict[str, Dataset] = {
    "cloud_segmentation": UserFiles(),
    "slam_segmentation": UserFiles(),
    "part_segmentation": UserShapes(),
    "classification": UserShapeClasses(),
}


def find_benchmark(name: str) -> Benchmark | None:
    return next((b for known, b in BENCHMARKS.items() if known.lower() == name.lower()), None)


def dataset_for(config: Config) -> Dataset:
    if config.dataset is None:
        return _OWN_DATA[config.task]
    if benchmark := find_benchmark(config.dataset):
        return benchmark
    raise SettingsError(
        f"There is no data set {config.dataset!r}. There are: {', '.join(BENCHMARKS)}."
    )


def recipe_settings(name: str) -> dict[str, Any]:
    """A benchmark's published settings, or a task's defaults for one's own data."""
    if benchmark := find_benchmark(name):
        return {**benchmark.recipe, "dataset": benchmark.name}
    if name.lower() == _LARGE_S3DIS.lower():
        return dict(LARGE_RECIPE)
    if name in _OWN_DATA:
        return {"task": name}
    known = ", ".join([*BENCHMARKS, _LARGE_S3DIS, *_OWN_DATA])
    raise SettingsError(f"There is no recipe {name!r}. There are: {known}.")
