"""Fewer points from many: by a grid, or by farthest-point sampling."""

from dataclasses import dataclass

import numpy as np

from kpconv.geometry.arguments import (
    Array,
    check_distance,
    check_lengths,
    check_points,
    float_type,
    in_kind,
    to_numpy,
)
from kpconv.geometry.extension import extension
from kpconv.runtime import thread_count


@dataclass(frozen=True)
class Subsampled:
    """One point for each of M occupied cells, ordered by item and then by the cell's x, y and z.

    Args:
        points: (M, 3) mean positions.
        features: (M, F) mean features, or None if none were given.
        labels: (M,) the most frequent label, and the smallest of tied ones; or None.
        lengths: (B,) int32, the number of cells of each item.
        inverse: (N,) int32, the cell that each input point went into.
    """

    points: Array
    features: Array | None
    labels: Array | None
    lengths: Array
    inverse: Array


def grid_subsample(
    points: Array,
    cell_size: float,
    features: Array | None = None,
    labels: Array | None = None,
    lengths: Array | None = None,
    *,
    ignore_label: int | None = None,
    threads: int | None = None,
) -> Subsampled:
    """Merge the points that share a cell of a grid.

    A point's cell is `floor(point / cell_size)`. The grid is thus fixed at the origin, not at the
    cloud, and adjoining tiles share it.

    Args:
        points: (N, 3) positions.
        cell_size: The side of a cell, in the unit of the points.
        features: (N, F) or (N,) values to average.
        labels: (N,) whole numbers, of which each cell takes the most frequent.
        lengths: (B,) the number of points of each stacked item. By default there is one item.
        ignore_label: The label of unlabelled points, such as -1. They do not vote, so a cell takes
            it only if all its points have it.
        threads: By default torch's number, or all cores if torch is not loaded.

    Returns:
        The cells, and the cell of each point.

    Raises:
        ValueError: A shape, a length or the size is not valid, or a position is not finite.
    """
    xyz = check_points("points", points, check_distance("cell_size", cell_size))
    values = None if features is None else _check_features(to_numpy(features), len(xyz))
    codes = None if labels is None else _check_labels(to_numpy(labels), len(xyz))
    means, mean_values, majorities, cell_counts, inverse = extension().subsample(
        xyz,
        check_lengths("lengths", lengths, len(xyz)),
        float(cell_size),
        values,
        codes,
        thread_count(threads),
    )
    if codes is not None and ignore_label is not None and (codes == ignore_label).any():
        _vote_again(majorities, inverse, codes, codes != ignore_label, thread_count(threads))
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


def _vote_again(
    majorities: np.ndarray, cells: np.ndarray, labels: np.ndarray, voters: np.ndarray, threads: int
) -> None:
    """Give each cell that has voters their most frequent label, in place."""
    cells, labels = cells[voters], labels[voters]
    # With its cell's number for an x, a point meets just the others of that cell.
    on_a_line = np.zeros((len(cells), 3))
    on_a_line[:, 0] = cells
    _, _, winners, _, groups = extension().subsample(
        on_a_line, [len(cells)], 1.0, None, labels, threads
    )
    majorities[cells] = winners[groups]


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


def farthest_points(
    points: Array, count: int | Array, lengths: Array | None = None, *, threads: int | None = None
) -> Array:
    """Choose points of each item, each the farthest from those chosen before it.

    Args:
        points: (N, 3) positions. An item starts at its first point.
        count: How many to choose: one number, or (B,) one for each item. An item with fewer points
            gives them all, once each.
        lengths: (B,) the number of points of each stacked item. By default there is one item.
        threads: By default torch's number, or all cores if torch is not loaded.

    Returns:
        int32 indices into `points`, item after item, in the order chosen.

    Raises:
        ValueError: A shape, a length or a count is not valid, or a position is not finite.
    """
    xyz = check_points("points", points)
    sizes, counts = check_lengths("lengths", lengths, len(xyz)), to_numpy(count)
    if (
        counts.shape not in ((), (len(sizes),))
        or counts.dtype.kind not in "iu"
        or (counts < 0).any()
    ):
        raise ValueError(f"count must be a whole number, or one for each item, got {count}")
    taken = np.minimum(counts, sizes).tolist()
    return in_kind(extension().farthest(xyz, sizes, taken, thread_count(threads)), points)
