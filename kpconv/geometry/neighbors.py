"""Neighbour search. Tables are int32, nearest first, ties by index, padded with len(supports)."""

import math

import numpy as np

from kpconv.geometry.arguments import (
    NO_LIMIT,
    Array,
    check_count,
    check_distance,
    check_lengths,
    check_points,
    in_kind,
)
from kpconv.geometry.extension import extension
from kpconv.runtime import thread_count


def radius_neighbors(
    queries: Array,
    supports: Array,
    radius: float,
    limit: int | None = None,
    query_lengths: Array | None = None,
    support_lengths: Array | None = None,
    *,
    threads: int | None = None,
) -> Array:
    """Find the supports that lie within a radius of each query.

    Args:
        queries: (Q, 3) positions.
        supports: (S, 3) positions to search, in the same unit.
        radius: The greatest distance, itself included.
        limit: H, the number of nearest ones to keep. By default H fits the fullest row.
        query_lengths: (B,) the number of queries of each stacked item. By default there is one.
        support_lengths: (B,) the same for the supports.
        threads: By default torch's number, or all cores if torch is not loaded.

    Returns:
        (Q, H) int32 indices, nearest first and ties by index, padded with S.

    Raises:
        ValueError: A shape, a length or the radius is not valid, or a position is not finite.
    """
    radius = check_distance("radius", radius)
    stacks = _check_stacks(queries, supports, query_lengths, support_lengths, radius)
    width = NO_LIMIT if limit is None else check_count("limit", limit)
    return in_kind(
        extension().within_radius(*stacks, radius, width, thread_count(threads)), queries
    )


def own_neighbors(
    points: np.ndarray, lengths: np.ndarray, radius: float, limit: int | None, ordered: bool
) -> np.ndarray:
    """`radius_neighbors` within one stack, on one thread. Ordering rows is much of the work."""
    stacks = _check_stacks(points, points, lengths, lengths, radius)
    return extension().within_radius(*stacks, radius, limit or NO_LIMIT, 1, ordered)


def nearest_neighbors(
    queries: Array,
    supports: Array,
    k: int = 1,
    query_lengths: Array | None = None,
    support_lengths: Array | None = None,
    *,
    threads: int | None = None,
) -> Array:
    """Find the nearest supports of each query, however far away they are.

    Args:
        queries: (Q, 3) positions.
        supports: (S, 3) positions to search, in the same unit.
        k: How many to find.
        query_lengths: (B,) the number of queries of each stacked item. By default there is one.
        support_lengths: (B,) the same for the supports.
        threads: By default torch's number, or all cores if torch is not loaded.

    Returns:
        (Q, k) int32 indices, nearest first and ties by index, padded with S.

    Raises:
        ValueError: A shape, a length or `k` is not valid, or a position is not finite.
    """
    stacks = _check_stacks(queries, supports, query_lengths, support_lengths, math.inf)
    return in_kind(
        extension().nearest(*stacks, check_count("k", k), thread_count(threads)), queries
    )


def _check_stacks(
    queries: Array,
    supports: Array,
    query_lengths: Array | None,
    support_lengths: Array | None,
    radius: float,
) -> tuple[np.ndarray, list[int], np.ndarray, list[int]]:
    query_xyz = check_points("queries", queries, radius)
    support_xyz = query_xyz if supports is queries else check_points("supports", supports, radius)
    query_counts = check_lengths("query_lengths", query_lengths, len(query_xyz))
    support_counts = check_lengths("support_lengths", support_lengths, len(support_xyz))
    if len(query_counts) != len(support_counts):
        raise ValueError(
            "query_lengths and support_lengths must list the same items, "
            f"got {len(query_counts)} and {len(support_counts)}"
        )
    return query_xyz, query_counts, support_xyz, support_counts
