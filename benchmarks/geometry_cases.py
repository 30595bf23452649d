"""Subsampling, neighbour search and the pyramid, against Open3D, SciPy and scikit-learn."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import open3d
import torch
from harness import CELL, OURS, Result, city, race, require, stacked_spheres
from open3d.ml.contrib import subsample as open3d_subsample
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

from kpconv.geometry import build_pyramid, grid_subsample, nearest_neighbors, radius_neighbors

_ROUNDS = 11
# Peers compute in float32, so a point on the edge of a cell or of a ball may fall differently.
_AGREEMENT = 0.98


def _open3d_search(
    queries: np.ndarray, supports: np.ndarray, radius: float, limit: int
) -> np.ndarray:
    index = open3d.core.nns.NearestNeighborSearch(open3d.core.Tensor.from_numpy(supports))
    index.hybrid_index(radius)
    table = index.hybrid_search(open3d.core.Tensor.from_numpy(queries), radius, limit)[0].numpy()
    return np.where(table < 0, len(supports), table)


def _scipy_search(
    queries: np.ndarray, supports: np.ndarray, radius: float, limit: int
) -> np.ndarray:
    tree = cKDTree(supports, balanced_tree=False, compact_nodes=False)
    found = tree.query(queries, limit, distance_upper_bound=radius, workers=torch.get_num_threads())
    return found[1].reshape(len(queries), limit)


def _sklearn_search(
    queries: np.ndarray, supports: np.ndarray, radius: float, limit: int
) -> np.ndarray:
    index = NearestNeighbors(n_neighbors=limit, n_jobs=torch.get_num_threads()).fit(supports)
    distances, table = index.kneighbors(queries)
    return np.where(distances > radius, len(supports), table)


def _require_same_rows(ours: np.ndarray, theirs: np.ndarray, what: str) -> None:
    require((np.sort(ours) == np.sort(theirs)).all(axis=1).mean() > _AGREEMENT, what)


def _peer_pyramid(items: list[np.ndarray], limits: list[int], search: Callable) -> list[np.ndarray]:
    """Item by item, as the peers know no stacks. In their favour, no tables are joined."""
    tables = []
    for fine in items:
        for level, limit in enumerate(limits):
            radius = 2.5 * CELL * 2**level
            tables.append(search(fine, fine, radius, limit))
            if level + 1 < len(limits):
                coarse = open3d_subsample(fine, sampleDl=CELL * 2 ** (level + 1))
                tables += [search(coarse, fine, radius, limit), search(fine, coarse, 2 * radius, 1)]
                fine = coarse
    return tables


def run(device: torch.device) -> Iterator[Result]:
    points = city()
    cells, theirs = grid_subsample(points, CELL).points, open3d_subsample(points, sampleDl=CELL)
    gaps = np.linalg.norm(cells[nearest_neighbors(theirs, cells)[:, 0]] - theirs, axis=1)
    require((gaps < 1e-4).mean() > _AGREEMENT and len(theirs) / len(cells) > _AGREEMENT, "cells")
    contenders = {
        OURS: lambda: grid_subsample(points, CELL),
        "Open3D": lambda: open3d_subsample(points, sampleDl=CELL),
    }
    yield race(f"Subsample {len(points):,} points at {CELL} m", contenders, _ROUNDS)

    peers = {"Open3D": _open3d_search, "SciPy": _scipy_search, "scikit-learn": _sklearn_search}
    contenders = {
        name: functools.partial(search, cells, cells, 0.75, 32)
        for name, search in {OURS: radius_neighbors, **peers}.items()
    }
    for name in peers:
        _require_same_rows(contenders[OURS](), contenders[name](), f"neighbours from {name}")
    yield race(f"32 nearest within 0.75 m of {len(cells):,} points", contenders, _ROUNDS // 2)

    stack, lengths, limits = stacked_spheres()
    items = np.split(stack, lengths.cumsum()[:-1])
    contenders = {OURS: lambda: build_pyramid(stack, CELL, lengths=lengths, neighbor_limits=limits)}
    pyramid = contenders[OURS]()
    for name in ("Open3D", "SciPy"):
        contenders[name] = functools.partial(_peer_pyramid, items, limits, peers[name])
        tables = contenders[name]()
        first_item = pyramid.neighbors[0][: lengths[0]].clip(max=lengths[0])
        _require_same_rows(first_item, tables[0], f"the pyramid from {name}")
        rows = sum(
            len(t) for part in (pyramid.neighbors, pyramid.pools, pyramid.upsamples) for t in part
        )
        require(abs(sum(map(len, tables)) / rows - 1) < 0.01, f"the levels from {name}")
    yield race(f"The 5-level pyramid of {len(stack):,} points", contenders, _ROUNDS)
