"""The classic baseline: a random forest on the shape of each point's neighbourhoods."""

import time
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier

from kpconv import Cloud
from kpconv.geometry import grid_subsample, nearest_neighbors

_CELLS = (0.15, 0.5, 1.5)  # metres; each gives one scale
_NEIGHBORS = 16
_WINDOWS = (3, 7, 21)  # metres across, for the heights
_TREES_AT_ONCE = 2


def _shape(xyz: np.ndarray, cell: float) -> np.ndarray:
    cells = grid_subsample(xyz, cell)
    around = cells.points[nearest_neighbors(cells.points, cells.points, _NEIGHBORS)]
    centre = around.mean(axis=1)
    centred = around - centre[:, None]
    values, vectors = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred / _NEIGHBORS)
    small, middle, large = np.maximum(values, 1e-12).T
    normal = vectors[:, :, 0] * np.sign(vectors[:, 2:, 0])
    of_cell = [(large - middle) / large, (middle - small) / large, small / large, small, large]
    of_cell += [normal[:, 2], np.abs(vectors[:, 2, 2]), around[:, :, 2].std(axis=1)]
    row = cells.point_cells
    return np.column_stack(
        [
            np.column_stack(of_cell)[row],
            ((xyz - centre[row]) * normal[row]).sum(axis=1),
            xyz[:, 2] - around[:, :, 2].min(axis=1)[row],
            around[:, :, 2].max(axis=1)[row] - xyz[:, 2],
        ]
    )


def _heights(xyz: np.ndarray) -> np.ndarray:
    """Above the lowest point of each window, above the opened terrain, and below the highest."""
    place, z = tuple(xyz[:, :2].astype(int).T), xyz[:, 2]
    shape = tuple(axis.max() + 1 for axis in place)
    lows, highs = np.full(shape, np.inf), np.full(shape, -np.inf)
    np.minimum.at(lows, place, z)
    np.maximum.at(highs, place, z)
    columns = []
    for window in _WINDOWS:
        lowest = ndimage.minimum_filter(lows, window)
        surfaces = lowest, *(ndimage.maximum_filter(s, window) for s in (lowest, highs))
        columns += [z - surface[place] for surface in surfaces]
    return np.column_stack(columns)


def describe(cloud: Cloud) -> np.ndarray:
    xyz = cloud.xyz - cloud.xyz.min(axis=0)
    returns = [cloud.fields[name] for name in ("return_number", "number_of_returns")]
    columns = [*(_shape(xyz, cell) for cell in _CELLS), _heights(xyz), *returns]
    return np.column_stack([*columns, returns[1] - returns[0]]).astype(np.float32)


def grow_forest(
    clouds: Sequence[Cloud], labels: np.ndarray, minutes: float, seed: int
) -> RandomForestClassifier:
    """Adds trees until the time is up. As for the networks, preparing the data is not counted."""
    features, labels = np.vstack([describe(c) for c in clouds])[labels >= 0], labels[labels >= 0]
    by_class = np.bincount(labels) ** -0.5  # the networks' own
    # A mean of 1, because scikit-learn counts a tree's samples by their weights.
    weights = dict(enumerate(by_class / by_class[labels].mean()))
    forest = RandomForestClassifier(
        0, min_samples_leaf=5, max_samples=0.5, class_weight=weights, n_jobs=-1, random_state=seed
    )
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        forest.set_params(warm_start=True, n_estimators=forest.n_estimators + _TREES_AT_ONCE)
        forest.fit(features, labels)
    return forest
