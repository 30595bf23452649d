"""Grid subsampling."""

from dataclasses import dataclass

import numpy as np

from kpconv.geometry._arguments import (
    Array,
    check_distance,
    check_lengths,
    check_points,
    float_type,
    in_kind,
    to_numpy,
)
from kpconv.geometry._engine import engine, thread_count


@dataclass(frozen=True)
class Subsampled:
    """One point for each occupied cell, ordered by item and then by the cell's x, y and z."""

    points: Array  # (M, 3) mean positions
    features: Array | None  # (M, F) mean features
    labels: Array | None  # (M,) the most frequent label; of tied ones, the smallest
    lengths: Array  # (B,) int32
    inverse: Array  # (N,) int32: the output point that each input point went into


def grid_subsample(
    points: Array,
    cell_size: float,
    features: Array | None = None,
    labels: Array | None = None,
    lengths: Array | None = None,
    *,
    threads: int | None = None,
) -> Subsampled:
    """Merge the points (N, 3) that share a cell, with their features (N, F) and labels (N,).

    Cells are `floor(point / cell_size)`: the grid is fixed at the origin, not at the cloud, so
    adjoining tiles share it.
    """
    xyz = check_points("points", points, check_distance("cell_size", cell_size))
    values = None if features is None else _check_features(to_numpy(features), len(xyz))
    codes = None if labels is None else _check_labels(to_numpy(labels), len(xyz))
    means, mean_values, majorities, cell_counts, inverse = engine().subsample(
        xyz,
        check_lengths("lengths", lengths, len(xyz)),
        float(cell_size),
        values,
        codes,
        thread_count(threads),
    )
    if features is not None:
        shaped = mean_values.reshape(len(means), *to_numpy(features).shape[1:])
        mean_values = in_kind(shaped.astype(float_type(to_numpy(features)), copy=False), features)
    if labels is not None:
        majorities = in_kind(majorities.astype(to_numpy(labels).dtype, copy=False), labels)
    return Subsampled(
        points=in_kind(means.astype(float_type(to_numpy(points)), copy=False), points),
        features=mean_values,
        labels=majorities,
        lengths=in_kind(cell_counts, points),
        inverse=in_kind(inverse, points),
    )


def _check_features(features: np.ndarray, count: int) -> np.ndarray:
    if features.ndim not in (1, 2) or len(features) != count:
        raise ValueError(f"features must have shape ({count}, F), got {features.shape}")
    columns = features[:, None] if features.ndim == 1 else features
    return np.ascontiguousarray(columns, dtype=np.float64)


def _check_labels(labels: np.ndarray, count: int) -> np.ndarray:
    if labels.shape != (count,):
        raise ValueError(f"labels must have shape ({count},), got {labels.shape}")
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError("labels must be whole numbers")
    return np.ascontiguousarray(labels, dtype=np.int64)
