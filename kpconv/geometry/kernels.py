"""Where the points of a kernel go."""

import functools

import numpy as np

from kpconv.geometry.arguments import check_count

_MEAN_DISTANCE = 0.66
_FIXED_POINTS = {"none": 0, "center": 1, "verticals": 3}
_TRIALS = 12
_STEPS = 400
_SHELLS = {0.0: 1, 0.4: 14, 0.8: 28}  # radius: points


def kernel_points(count: int = 15, fixed: str = "center") -> np.ndarray:
    """Spread points in a kernel of radius 1. They repel each other and are drawn to the centre.

    Args:
        count: K, the number of points.
        fixed: "center" keeps the first point at the centre, "verticals" also keeps the next two on
            the z axis, and "none" leaves all free.

    Returns:
        (K, 3) float64, the same at every call. Those away from the centre lie at a mean distance
        of 0.66.

    Raises:
        ValueError: `fixed` is unknown, or `count` is too small for it.
    """
    if fixed not in _FIXED_POINTS:
        raise ValueError(f"fixed must be one of {', '.join(_FIXED_POINTS)}, got {fixed!r}")
    if check_count("count", count) < _FIXED_POINTS[fixed]:
        raise ValueError(f"fixed={fixed!r} needs at least {_FIXED_POINTS[fixed]} kernel points")
    return _settle(count, fixed).copy()


@functools.cache
def _settle(count: int, fixed: str) -> np.ndarray:
    if count == 1:
        return np.zeros((1, 3))
    free = np.ones((count, 3))
    points = np.random.default_rng(0).normal(size=(_TRIALS, count, 3))
    if fixed != "none":
        free[0] = points[:, 0] = 0
    if fixed == "verticals":
        free[1:3, :2] = 0
        points[:, 1:3] = [[0, 0, 1], [0, 0, -1]]

    velocity = np.zeros_like(points)
    for _ in range(_STEPS):
        closeness, push = _repulsion(points)
        force = push / count - points
        velocity = 0.9 * velocity + 0.1 * np.clip(force, -1, 1) * free
        points += velocity

    energy = closeness.sum(axis=(1, 2)) / count + (points**2).sum(axis=(1, 2))
    best = points[energy.argmin()]
    distances = np.linalg.norm(best, axis=1)
    return best * _MEAN_DISTANCE / distances[distances > 0.1 * distances.max()].mean()


@functools.cache
def shell_points() -> np.ndarray:
    """The 43 points of a depthwise kernel of radius 1, repelling each other on three shells."""
    radii = np.repeat(list(_SHELLS), list(_SHELLS.values()))[:, None]
    points = np.random.default_rng(0).normal(size=(1, len(radii), 3))
    for _ in range(_STEPS):
        points += 2e-3 * np.clip(_repulsion(points)[1], -50, 50)
        points *= radii / np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), 1e-12)
    return points[0]


def _repulsion(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (trial, K, 3): the inverse distance of each pair, and the push on each point."""
    by_axis = np.ascontiguousarray(np.moveaxis(points, 2, 0))  # Every start of a model runs this.
    gaps = by_axis[..., None] - by_axis[:, :, None]
    closeness = 1 / np.sqrt((gaps * gaps).sum(axis=0) + np.diag(np.full(points.shape[1], np.inf)))
    return closeness, np.einsum("atij,tij->tia", gaps, closeness * closeness * closeness)
