"""Neighbour search. Tables are int32, nearest first, ties by index, padded with len(supports)."""

import math

import numpy as np

from kpconv.geometry._arguments import (
    Array,
    check_count,
    check_distance,
    check_lengths,
    check_points,
    in_kind,
)
from kpconv.geometry._engine import engine, thread_count

NO_LIMIT = 0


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
    """For each query (Q, 3), the supports (S, 3) of its item at most `radius` away: (Q, H).

    With a `limit` the table has exactly that many columns, so that a row does not depend on
    the other queries. Without one it is as wide as its fullest row.
    """
    radius = check_distance("radius", radius)
    stacks = _check_stacks(queries, supports, query_lengths, support_lengths, radius)
    width = NO_LIMIT if limit is None else check_count("limit", limit)
    return in_kind(engine().within_radius(*stacks, radius, width, thread_count(threads)), queries)


def nearest_neighbors(
    queries: Array,
    supports: Array,
    k: int = 1,
    query_lengths: Array | None = None,
    support_lengths: Array | None = None,
    *,
    threads: int | None = None,
) -> Array:
    """For each query (Q, 3), the `k` nearest supports (S, 3) of its item, however far: (Q, k)."""
    stacks = _check_stacks(queries, supports, query_lengths, support_lengths, math.inf)
    return in_kind(engine().nearest(*stacks, check_count("k", k), thread_count(threads)), queries)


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
