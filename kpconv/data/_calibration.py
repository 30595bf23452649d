"""The settings that are measured on a bounded sample of crops."""

from collections.abc import Sequence

import numpy as np

from kpconv.config import Config
from kpconv.data._augment import Augmentation
from kpconv.data._batching import make_batch
from kpconv.data._cells import Crop
from kpconv.data._clouds import CloudSet
from kpconv.data._sampling import make_sampler

_MOST_CROPS = 64
_MOST_POINTS = 250_000
_WHOLE_NEIGHBORHOODS = 0.9
_TALL_SCENE = 4  # how many spheres' worth of points a cylinder may hold


def calibrate(clouds: CloudSet, config: Config) -> Config:
    """Fill in the densities, crop shape, point budget and neighbour limits that were not given."""
    given = config.model_fields_set
    if "trained_density" not in given and config.crop_shape != "whole":
        bounds = min(clouds.densities), max(clouds.densities)
        config = config.replace(trained_density=[float(f"{bound:.2g}") for bound in bounds])
    if "crop_shape" not in given:
        # A cylinder sees the ground under each point, so it wins unless the scene is many
        # storeys tall.
        cylinders, spheres = (
            _mean_size(_sample(clouds, config.replace(crop_shape=shape)))
            for shape in ("cylinder", "sphere")
        )
        shape = "sphere" if cylinders > _TALL_SCENE * spheres else "cylinder"
        config = config.replace(crop_shape=shape)
    if "batch_points" in given and config.neighbor_limits:
        return config
    crops = _sample(clouds, config)
    if "batch_points" not in given:
        # Filling stops, on average, half a crop short of the budget.
        budget = round(_mean_size(crops) * (config.crops_per_batch + 0.5))
        config = config.replace(batch_points=budget)
    return config.replace(neighbor_limits=config.neighbor_limits or neighbor_limits(crops, config))


def neighbor_limits(crops: Sequence[Crop], config: Config) -> list[int]:
    """For each level, the count that leaves nine neighbourhoods in ten whole."""
    counts: list[list[np.ndarray]] = [[] for _ in range(config.levels)]
    rng = np.random.default_rng(0)
    for crop in crops:
        unchanged = Augmentation(grid=Augmentation.draw(rng, 0, config).grid)
        for level, table in enumerate(make_batch([crop], [unchanged], config).neighbors):
            counts[level].append((table.numpy() < len(table)).sum(axis=1))
    return [
        int(np.quantile(np.concatenate(level), _WHOLE_NEIGHBORHOODS, method="inverted_cdf"))
        for level in counts
    ]


def _sample(clouds: CloudSet, config: Config) -> list[Crop]:
    sampler, rng = make_sampler(clouds, config), np.random.default_rng(0)
    crops: list[Crop] = []
    while len(crops) < _MOST_CROPS and sum(map(len, crops)) < _MOST_POINTS:
        crops.append(sampler.draw(rng))
        sampler.accept(crops[-1])
    return crops


def _mean_size(crops: Sequence[Crop]) -> float:
    return sum(map(len, crops)) / len(crops)
