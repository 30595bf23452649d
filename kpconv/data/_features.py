"""The input features of one crop."""

import functools

import numpy as np

from kpconv.config import Config
from kpconv.data._augment import Augmentation
from kpconv.data._cells import Crop
from kpconv.data._channels import channel_slices
from kpconv.data._terrain import height_above_slope, relief

# Heights are linear up to about this many cells, and logarithmic beyond.
_HEIGHT_KNEE, _RELIEF_KNEE = 8, 0.25


def crop_features(
    crop: Crop, points: np.ndarray, augmentation: Augmentation, config: Config
) -> np.ndarray:
    """(N, F) float32, for the crop's augmented `points`."""
    slices, cell = channel_slices(config), config.cell_size
    heights = functools.cache(lambda: height_above_slope(points, cell))
    columns = []
    for feature in config.features:
        if feature in slices:
            values = _from_channels(feature, crop.channels[:, slices[feature]], augmentation)
        elif feature == "height":
            values = np.arcsinh(heights() / (_HEIGHT_KNEE * cell)).clip(min=-1)
        elif feature == "relief":
            values = np.arcsinh(relief(points, heights(), cell) / (_RELIEF_KNEE * cell)) / 2
        elif feature == "absolute_height":
            values = points[:, 2] + crop.centre[2]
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
