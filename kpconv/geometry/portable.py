"""The twin of the C++ extension in NumPy and scikit-learn: the same calls, the same results."""

import math
from collections.abc import Callable

import numpy as np
from sklearn.neighbors import KDTree

from kpconv.geometry.arguments import NO_LIMIT

_QUERIES_AT_ONCE = 20_000
_PATCHES = 8  # along a bucket
# The tree rounds differently, so it only proposes candidates, from a slightly larger ball.
_MARGIN = 1 + 1e-9


def subsample(
    points: np.ndarray,
    lengths: list[int],
    cell_size: float,
    features: np.ndarray | None,
    labels: np.ndarray | None,
    threads: int,
) -> tuple:
    items = np.repeat(np.arange(len(lengths)), lengths)
    cells, inverse, counts = _group(np.column_stack([items, np.floor(points / cell_size)]))

    def means(values: np.ndarray) -> np.ndarray:
        return _sums(values, inverse, len(cells)) / counts[:, None]

    return (
        means(points),
        None if features is None else means(features),
        None if labels is None else _majorities(inverse, labels),
        np.bincount(cells[:, 0].astype(np.int64), minlength=len(lengths)).astype(np.int32),
        inverse,
    )


def within_radius(
    queries: np.ndarray,
    query_lengths: list[int],
    supports: np.ndarray,
    support_lengths: list[int],
    radius: float,
    limit: int,
    threads: int,
    ordered: bool = True,
) -> np.ndarray:
    stacks = queries, query_lengths, supports, support_lengths
    return _search(*stacks, lambda tree, chunk: radius, radius * radius, limit)


def nearest(
    queries: np.ndarray,
    query_lengths: list[int],
    supports: np.ndarray,
    support_lengths: list[int],
    k: int,
    threads: int,
) -> np.ndarray:
    def distance_to_kth(tree: KDTree, chunk: np.ndarray) -> np.ndarray:
        return tree.query(chunk, min(k, len(tree.data)))[0][:, -1]

    return _search(queries, query_lengths, supports, support_lengths, distance_to_kth, np.inf, k)


def farthest(points: np.ndarray, lengths: list[int], counts: list[int], threads: int) -> np.ndarray:
    indices = []
    for first, length, count in zip(np.cumsum([0, *lengths]), lengths, counts, strict=False):
        xyz, distances, chosen = points[first : first + length], np.full(length, np.inf), 0
        for _ in range(count):
            indices.append(first + chosen)
            dx, dy, dz = (xyz - xyz[chosen]).T
            np.minimum(distances, dx * dx + dy * dy + dz * dz, out=distances)
            distances[chosen] = -1  # Or, among duplicates, it could be taken again.
            chosen = int(distances.argmax())
    return np.array(indices, np.int32)


def pyramid(
    points: np.ndarray,
    lengths: list[int],
    levels: list[tuple[float, float, float, int]],
    single_precision: bool,
    threads: int,
) -> tuple:
    stacks = [(points.copy(), lengths)]
    for cell_size, *_ in levels[1:]:
        means, _, _, counts, _ = subsample(*stacks[-1], cell_size, None, None, threads)
        if single_precision:
            means = means.astype(np.float32).astype(np.float64)
        stacks.append((means, counts.tolist()))

    neighbors, pools, upsamples = [], [], []
    for level, (_, radius, pool_radius, limit) in enumerate(levels):
        fine = stacks[level]
        neighbors.append(within_radius(*fine, *fine, radius, limit, threads))
        if level + 1 < len(levels):
            coarse = stacks[level + 1]
            pools.append(within_radius(*coarse, *fine, pool_radius, limit, threads))
            upsamples.append(nearest(*fine, *coarse, 1, threads))
    level_lengths = [np.array(counts, np.int32) for _, counts in stacks]
    return [xyz for xyz, _ in stacks], level_lengths, neighbors, pools, upsamples


def _group(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows, the group of each row and the groups' sizes; np.unique is far slower."""
    order = np.lexsort(rows.T[::-1])
    ordered = rows[order]
    opens_group = np.ones(len(rows), bool)
    opens_group[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    inverse = np.empty(len(rows), np.int32)
    inverse[order] = np.cumsum(opens_group) - 1
    return ordered[opens_group], inverse, np.bincount(inverse)


def _majorities(cell_of_point: np.ndarray, labels: np.ndarray) -> np.ndarray:
    pairs, _, counts = _group(np.column_stack([cell_of_point, labels]))
    pairs = pairs[np.lexsort((-counts, pairs[:, 0]))]
    return pairs[np.unique(pairs[:, 0], return_index=True)[1], 1]


def _search(
    queries: np.ndarray,
    query_lengths: list[int],
    supports: np.ndarray,
    support_lengths: list[int],
    reach: Callable[[KDTree, np.ndarray], float | np.ndarray],
    squared_radius: float,
    limit: int,
) -> np.ndarray:
    found = []
    query_edges, support_edges = np.cumsum([0, *query_lengths]), np.cumsum([0, *support_lengths])
    for item in np.flatnonzero(np.multiply(query_lengths, support_lengths)):
        tree = KDTree(supports[support_edges[item] : support_edges[item + 1]])
        for first in range(query_edges[item], query_edges[item + 1], _QUERIES_AT_ONCE):
            chunk = queries[first : min(first + _QUERIES_AT_ONCE, query_edges[item + 1])]
            balls = tree.query_radius(chunk, reach(tree, chunk) * _MARGIN)
            rows = first + np.repeat(np.arange(len(chunk)), [len(ball) for ball in balls])
            indices = support_edges[item] + np.concatenate(balls)
            dx, dy, dz = (supports[indices] - queries[rows]).T
            squared = dx * dx + dy * dy + dz * dz
            order = np.lexsort((indices, squared, rows))
            order = order[squared[order] <= squared_radius]
            rows, indices = rows[order], indices[order]
            columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
            kept = slice(None) if limit == NO_LIMIT else columns < limit
            found.append((rows[kept], columns[kept], indices[kept]))

    width = limit or max((columns.max(initial=-1) + 1 for _, columns, _ in found), default=0)
    table = np.full((len(queries), width), len(supports), np.int32)
    for rows, columns, indices in found:
        table[rows, columns] = indices
    return table


def rows_by_square(
    xyz: np.ndarray, columns: list[np.ndarray], cell_size: float, side: int
) -> tuple:
    order, table = _by_square(np.floor(xyz[:, :2] / cell_size).astype(np.int64) // side)
    parts = [np.ascontiguousarray(column)[order] for column in columns]
    widths = [part.itemsize * math.prod(part.shape[1:]) for part in parts]
    rows = [
        np.frombuffer(part.tobytes(), np.uint8).reshape(len(xyz), width)
        for part, width in zip(parts, widths, strict=True)
    ]
    return np.hstack(rows), table


def cells_by_square(
    xyz: np.ndarray,
    channels: np.ndarray,
    labels: np.ndarray | None,
    cell_size: float,
    side: int,
    steps: float,
) -> tuple:
    places = np.floor(xyz / cell_size).astype(np.int64)
    cells, inverse, counts = _group(np.column_stack([places[:, :2] // side, places]))
    positions = _sums(np.floor(xyz * steps + 0.5) if steps else xyz, inverse, len(cells))
    means = _sums(channels, inverse, len(cells)) / counts[:, None]
    majorities = np.full(len(cells), -1, np.int16)
    if labels is not None:
        voters = labels >= 0
        majorities[np.unique(inverse[voters])] = _majorities(inverse[voters], labels[voters])
    xyz = positions / (counts[:, None] * (steps or 1))
    return xyz, means.astype(np.float32), majorities, inverse, _by_square(cells[:, :2])[1]


def patch_lows(xyz: np.ndarray, buckets: np.ndarray, patch_side: float) -> np.ndarray:
    numbers, patches = _patches(xyz, buckets, patch_side)
    lows = np.full((len(buckets), _PATCHES, _PATCHES), np.inf, np.float32)
    np.minimum.at(lows, (numbers, *patches.T), xyz[:, 2].astype(np.float32))
    return lows


def sample_rasters(
    xyz: np.ndarray,
    buckets: np.ndarray,
    patch_side: float,
    channels: np.ndarray,
    rasters: list[tuple[np.ndarray, int]],
    first_bucket: np.ndarray,
) -> np.ndarray:
    numbers, patches = _patches(xyz, buckets, patch_side)
    x, y = ((buckets[numbers, :2] - first_bucket) * _PATCHES + patches).T
    columns = [channels]
    for raster, surfaces in rasters:
        columns.append(values := raster[x, y])
        values[:, :surfaces] = xyz[:, 2:].astype(np.float32) - values[:, :surfaces]
    return np.hstack(columns)


def _patches(xyz: np.ndarray, buckets: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's bucket, and the x and y of its patch within that."""
    numbers = np.repeat(np.arange(len(buckets)), buckets[:, 3] - buckets[:, 2])
    places = xyz[:, :2] / side - buckets[numbers, :2] * _PATCHES
    return numbers, places.astype(np.int64).clip(0, _PATCHES - 1)


def _by_square(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order that brings each square's rows together, and the table of those squares."""
    squares, inverse, counts = _group(places)
    ends = counts.cumsum()
    return np.argsort(inverse, kind="stable"), np.column_stack([squares, ends - counts, ends])


def _sums(values: np.ndarray, cell_of_point: np.ndarray, cells: int) -> np.ndarray:
    sums = np.zeros((cells, values.shape[1]))
    np.add.at(sums, cell_of_point, values)
    return sums
