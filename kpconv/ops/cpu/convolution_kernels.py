"""The sparse half of the convolution: features summed at each kernel point, and the reverse.

Channel counts are multiples of 8. A row of `sums` is one query's (K, C), flattened.
"""

import numpy as np
from numba import prange

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.launcher import inline, kernel, share
from kpconv.ops.cpu.pairs import (
    Geometry,
    Pairs,
    find_pairs,
    make_pairs,
    offset_to,
    place_kernel,
    squared_distances,
    strength_slope,
)
from kpconv.ops.cpu.simd import HALF, LANES


@inline
def add_scaled(
    target: np.ndarray, to: int, source: np.ndarray, start: int, scale: float, size: int
) -> None:
    c = 0
    while c + LANES <= size:
        held = simd.load(target, to + c, LANES)
        simd.store(target, to + c, simd.fma(simd.load(source, start + c, LANES), scale, held))
        c += LANES
    if c < size:
        half = simd.load(target, to + c, HALF)
        simd.store(target, to + c, simd.fma(simd.load(source, start + c, HALF), scale, half))


@inline
def _dot(a: np.ndarray, a_start: int, b: np.ndarray, b_start: int, size: int) -> float:
    products = simd.load(a, a_start, HALF) * simd.load(b, b_start, HALF)
    for c in range(HALF, size, HALF):
        left, right = simd.load(a, a_start + c, HALF), simd.load(b, b_start + c, HALF)
        products = simd.fma(left, right, products)
    return simd.total(products)


@inline
def _modulation(geometry: Geometry, query: int, k: int) -> np.float32:
    return geometry.modulations[query, k] if len(geometry.modulations) else np.float32(1)


@inline
def _sum_row(
    geometry: Geometry,
    query: int,
    pairs: Pairs,
    count: int,
    x: np.ndarray,
    sums: np.ndarray,
    row: int,
) -> None:
    channels, width = x.shape[1], sums.shape[1]
    for c in range(width):
        sums[row, c] = 0
    for i in range(count):
        k = pairs.kernel_points[i]
        scale = pairs.strengths[i] * _modulation(geometry, query, k)
        add_scaled(
            sums, row * width + k * channels, x, pairs.supports[i] * channels, scale, channels
        )


@kernel
def sum_features(
    geometry: Geometry, x: np.ndarray, first_query: int, sums: np.ndarray, threads: int
) -> None:
    for thread in prange(threads):
        pairs = make_pairs(geometry)
        begin, end = share(len(sums), thread, threads)
        for row in range(begin, end):
            count = find_pairs(geometry, first_query + row, pairs)
            _sum_row(geometry, first_query + row, pairs, count, x, sums, row)


@inline
def _add_kernel_gradients(
    geometry: Geometry,
    query: int,
    pairs: Pairs,
    i: int,
    grad_strength: float,
    grad_kernel: np.ndarray,
) -> None:
    k = pairs.kernel_points[i]
    slope = strength_slope(geometry, pairs, i) * _modulation(geometry, query, k)
    grad_gap = np.float32(2) * grad_strength * slope
    dx, dy, dz = offset_to(geometry, query, pairs.supports[i])
    grad_kernel[query, k, 0] += grad_gap * (pairs.kernel_xyz[0, k] - dx)
    grad_kernel[query, k, 1] += grad_gap * (pairs.kernel_xyz[1, k] - dy)
    grad_kernel[query, k, 2] += grad_gap * (pairs.kernel_xyz[2, k] - dz)
    grad_kernel[query, k, 3] += grad_strength * pairs.strengths[i]


@kernel
def spread_gradients(
    geometry: Geometry,
    x: np.ndarray,
    first_queries: np.ndarray,
    grad_sums: np.ndarray,
    sums: np.ndarray,
    grad_x_parts: np.ndarray,
    part_shifts: np.ndarray,
    grad_kernel: np.ndarray,
) -> None:
    """Recompute `sums`, and send `grad_sums` back to the features and the kernel.

    Thread t takes an equal share of the rows, for the queries from first_queries[t] on, and adds
    the gradient of support s to row s + part_shifts[t] of `grad_x_parts`. `grad_kernel` is
    (Q, K, 4): x, y, z and modulation. Either gradient is skipped when it has no rows.
    """
    threads, channels, width = len(first_queries), x.shape[1], sums.shape[1]
    for thread in prange(threads):
        pairs = make_pairs(geometry)
        begin, end = share(len(sums), thread, threads)
        for row in range(begin, end):
            query = first_queries[thread] + row - begin
            count = find_pairs(geometry, query, pairs) if query < len(geometry.queries) else 0
            _sum_row(geometry, query, pairs, count, x, sums, row)
            for i in range(count if len(grad_x_parts) else 0):
                k = pairs.kernel_points[i]
                scale = pairs.strengths[i] * _modulation(geometry, query, k)
                to = (pairs.supports[i] + part_shifts[thread]) * channels
                add_scaled(grad_x_parts, to, grad_sums, row * width + k * channels, scale, channels)
            for i in range(count if len(grad_kernel) else 0):
                start = row * width + pairs.kernel_points[i] * channels
                grad_strength = _dot(grad_sums, start, x, pairs.supports[i] * channels, channels)
                _add_kernel_gradients(geometry, query, pairs, i, grad_strength, grad_kernel)


@inline
def _nearest_row(geometry: Geometry, query: int, pairs: Pairs, nearest: np.ndarray) -> None:
    place_kernel(geometry, query, pairs)
    for first in range(0, nearest.shape[1], LANES):
        best, winner = simd.splat(np.inf), simd.splat(len(geometry.supports))
        for column in range(geometry.neighbors.shape[1]):
            support = geometry.neighbors[query, column]
            if support < len(geometry.supports):
                offset = offset_to(geometry, query, support)
                squared = squared_distances(pairs.kernel_xyz, first, offset)
                nearer = best > squared
                best, winner = (
                    simd.where(nearer, squared, best),
                    simd.where(nearer, support, winner),
                )
        simd.store(pairs.supports, first, winner)
    for k in range(nearest.shape[1]):
        nearest[query, k] = pairs.supports[k]


@kernel
def find_nearest_to_kernel(geometry: Geometry, nearest: np.ndarray, threads: int) -> None:
    for thread in prange(threads):
        pairs = make_pairs(geometry)
        begin, end = share(len(nearest), thread, threads)
        for query in range(begin, end):
            _nearest_row(geometry, query, pairs, nearest)
