"""The pairs of a neighbour and a kernel point that influence one query, and how strongly.

With linear influence a neighbour is in reach of fewer than 2 of 15 kernel points. Listing only
those pairs spares the kernels the dense (H, K) work.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.launcher import inline
from kpconv.ops.cpu.simd import LANES
from kpconv.ops.reference import GAUSSIAN_WIDTH

LINEAR, GAUSSIAN, CONSTANT = range(3)
_NOWHERE = 1e18  # the place of the unused lanes; its square is still a finite float32
_ANY_REAL_POINT = 1e30


class Geometry(NamedTuple):
    queries: np.ndarray  # (Q, 3)
    supports: np.ndarray  # (S, 3)
    neighbors: np.ndarray  # (Q, H)
    kernel_points: np.ndarray  # (Q, K, 3) when deformed, else (1, K, 3)
    modulations: np.ndarray  # (Q, K), or no rows
    extent: np.float32
    influence: int
    closest: bool
    deformed: bool


class Pairs(NamedTuple):
    """One thread's scratch space, filled anew for each query."""

    supports: np.ndarray
    kernel_points: np.ndarray
    squared_distances: np.ndarray
    strengths: np.ndarray
    kernel_xyz: np.ndarray  # (3, K rounded up to whole vectors)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def make_pairs(geometry: Geometry) -> Pairs:
    lanes = -(-geometry.kernel_points.shape[1] // LANES) * LANES
    size = (geometry.neighbors.shape[1] + 1) * lanes
    pairs = Pairs(
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(size, np.float32),
        np.empty(size, np.float32),
        np.empty((3, lanes), np.float32),
    )
    if not geometry.deformed:
        place_kernel(geometry, 0, pairs)
    return pairs


@inline
def place_kernel(geometry: Geometry, query: int, pairs: Pairs) -> None:
    kernel_size = geometry.kernel_points.shape[1]
    for axis in range(3):
        for k in range(pairs.kernel_xyz.shape[1]):
            place = geometry.kernel_points[query, k, axis] if k < kernel_size else _NOWHERE
            pairs.kernel_xyz[axis, k] = place


@inline
def offset_to(geometry: Geometry, query: int, support: int) -> tuple[float, float, float]:
    return (
        geometry.supports[support, 0] - geometry.queries[query, 0],
        geometry.supports[support, 1] - geometry.queries[query, 1],
        geometry.supports[support, 2] - geometry.queries[query, 2],
    )


@inline
def squared_distances(kernel_xyz: np.ndarray, first: int, offset: tuple) -> simd.Vector:
    lanes = kernel_xyz.shape[1]
    dx = simd.load(kernel_xyz, first, LANES) - offset[0]
    dy = simd.load(kernel_xyz, first + lanes, LANES) - offset[1]
    dz = simd.load(kernel_xyz, first + 2 * lanes, LANES) - offset[2]
    return simd.fma(dz, dz, simd.fma(dy, dy, dx * dx))


@inline
def find_pairs(geometry: Geometry, query: int, pairs: Pairs) -> int:
    """Fill `pairs` for one query, and return how many there are."""
    if geometry.deformed:
        place_kernel(geometry, query, pairs)
    lanes = pairs.kernel_xyz.shape[1]
    squared_extent = geometry.extent * geometry.extent
    is_linear = geometry.influence == LINEAR
    reach = squared_extent if is_linear else np.float32(_ANY_REAL_POINT)
    drops_far = geometry.deformed and not is_linear  # Linear influence is zero there anyway.

    count = 0
    for column in range(geometry.neighbors.shape[1]):
        support = geometry.neighbors[query, column]
        if support >= len(geometry.supports):
            continue
        offset = offset_to(geometry, query, support)
        limit = reach
        if geometry.closest or drops_far:
            nearest = np.float32(np.inf)
            for first in range(0, lanes, LANES):
                squared = squared_distances(pairs.kernel_xyz, first, offset)
                nearest = min(nearest, simd.smallest(squared))
            if drops_far and nearest >= squared_extent:
                continue
            if geometry.closest:
                limit = min(limit, nearest)
        before = count
        for first in range(0, lanes, LANES):
            squared = squared_distances(pairs.kernel_xyz, first, offset)
            near = squared <= limit
            simd.store(pairs.supports, count, simd.splat(support))
            simd.store_marked(pairs.kernel_points, count, simd.count_from(first), near)
            simd.store_marked(pairs.squared_distances, count, squared, near)
            count += simd.count_true(near)
        if geometry.closest:
            count = min(count, before + 1)
    _weigh(geometry, pairs, count)
    return count


@inline
def _gaussian_rate(geometry: Geometry) -> np.float32:
    return np.float32(-0.5 / (GAUSSIAN_WIDTH * geometry.extent) ** 2)


@inline
def _weigh(geometry: Geometry, pairs: Pairs, count: int) -> None:
    squared, strengths = pairs.squared_distances, pairs.strengths
    if geometry.influence == LINEAR:
        rate = np.float32(1) / geometry.extent
        for i in range(count):
            strengths[i] = np.float32(1) - math.sqrt(squared[i]) * rate
    elif geometry.influence == GAUSSIAN:
        for i in range(count):
            strengths[i] = math.exp(squared[i] * _gaussian_rate(geometry))
    else:
        for i in range(count):
            strengths[i] = 1


@inline
def strength_slope(geometry: Geometry, pairs: Pairs, i: int) -> np.float32:
    """The derivative of a pair's strength by its squared distance."""
    if geometry.influence == GAUSSIAN:
        return pairs.strengths[i] * _gaussian_rate(geometry)
    if geometry.influence == LINEAR and pairs.squared_distances[i] > 0:
        return np.float32(-0.5) / (geometry.extent * math.sqrt(pairs.squared_distances[i]))
    return np.float32(0)
