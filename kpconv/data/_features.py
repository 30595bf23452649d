"""The input features of one crop."""

import numpy as np

from kpconv.config import Config
from kpconv.data._augment import Augmentation
from kpconv.data._cells import Crop
from kpconv.data._channels import channel_slices
from kpconv.geometry import grid_subsample

_LOW_QUANTILE = 0.02
_PATCH_IN_CELLS = 7


def crop_features(
    crop: Crop, points: np.ndarray, augmentation: Augmentation, config: Config
) -> np.ndarray:
    """(N, F) float32, for the crop's augmented `points`."""
    slices, z = channel_slices(config), points[:, 2]
    columns = []
    for feature in config.features:
        if feature in slices:
            values = _from_channels(feature, crop.channels[:, slices[feature]], augmentation)
        elif feature == "height":
            values = (z - np.quantile(z, _LOW_QUANTILE)) * (2 / config.crop_radius)
        elif feature == "local_height":
            values = np.log1p(_above_lowest(points, config.cell_size) / config.cell_size)
        elif feature == "absolute_height":
            values = z + crop.centre[2]
        else:
            values = np.ones(len(points), np.float32)
        columns.append(values)
    return np.column_stack(columns).astype(np.float32, copy=False)


def _from_channels(feature: str, values: np.ndarray, augmentation: Augmentation) -> np.ndarray:
    if feature in augmentation.dropped:
        return np.zeros_like(values)
    if feature == "normals":
        return augmentation.turn_normals(values)
    return np.arcsinh(values) if feature == "intensity" else values


def _above_lowest(points: np.ndarray, cell_size: float) -> np.ndarray:
    patches = grid_subsample(points * [1, 1, 0], _PATCH_IN_CELLS * cell_size, threads=1)
    lowest = np.full(len(patches.points), np.inf, points.dtype)
    np.minimum.at(lowest, patches.inverse, points[:, 2])
    return points[:, 2] - lowest[patches.inverse]
