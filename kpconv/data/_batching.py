"""From crops to a Batch."""

from collections.abc import Sequence

import numpy as np
import torch

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data._augment import Augmentation, times
from kpconv.data._cells import Crop
from kpconv.data._features import crop_features
from kpconv.data._pyramids import pyramid_for


def _turn(points: np.ndarray, lengths: np.ndarray, turns: list[np.ndarray | None]) -> np.ndarray:
    items = zip(np.split(points, lengths.cumsum()[:-1]), turns, strict=True)
    return np.concatenate(
        [xyz if t is None else times(xyz, t) for xyz, t in items], dtype=np.float32
    )


def make_batch(
    crops: Sequence[Crop], augmentations: Sequence[Augmentation], config: Config
) -> Batch:
    points, features = [], []
    for crop, augmentation in zip(crops, augmentations, strict=True):
        points.append(augmentation.move(crop.points))
        features.append(crop_features(crop, points[-1], augmentation, config))
    lengths, grids = np.array([len(crop) for crop in crops]), [a.grid for a in augmentations]
    pyramid = pyramid_for(_turn(np.concatenate(points), lengths, grids), lengths, config)
    # Turning keeps distances, so the tables still hold when the points are turned back.
    back = [None if grid is None else grid.T for grid in grids]
    pyramid.points[:] = map(_turn, pyramid.points, pyramid.lengths, [back] * config.levels)
    return Batch(
        features=torch.from_numpy(np.concatenate(features)),
        labels=torch.from_numpy(np.concatenate([crop.labels for crop in crops], dtype=np.int64)),
        clouds=torch.from_numpy(np.array([crop.cloud for crop in crops])),
        cells=torch.from_numpy(np.concatenate([crop.rows for crop in crops])),
        **{name: list(map(torch.from_numpy, levels)) for name, levels in vars(pyramid).items()},
    )
