"""Farthest-point sampling."""

import numpy as np

from kpconv.geometry._arguments import Array, check_lengths, check_points, in_kind, to_numpy
from kpconv.geometry._engine import engine, thread_count


def farthest_points(
    points: Array, count: int | Array, lengths: Array | None = None, *, threads: int | None = None
) -> Array:
    """The int32 indices of `count` points of each item, each the farthest from those before it.

    `count` is one number, or one for each item. An item starts at its first point, and one with
    fewer points gives them all, once each.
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
    return in_kind(engine().farthest(xyz, sizes, taken, thread_count(threads)), points)
