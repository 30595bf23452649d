"""One program for each query. Its (neighbours, K) influences live in registers only.

A kernel is compiled for each layer's shape, but never for a number of points or a table's width.
"""

import triton
import triton.language as tl

from kpconv.ops.reference import GAUSSIAN_WIDTH

_GAUSSIAN_RATE = tl.constexpr(-0.5 / GAUSSIAN_WIDTH**2)


@triton.jit
def _kernel_of(
    queries, kernel_points, query, K: tl.constexpr, BLOCK_K: tl.constexpr, DEFORMED: tl.constexpr
):
    """The query's position, and its kernel as three (1, BLOCK_K) rows."""
    k = tl.arange(0, BLOCK_K)[None, :]
    start = kernel_points + 3 * k
    if DEFORMED:
        start += query * (3 * K)
    # Unused lanes lie so far away that they are never the nearest.
    return (
        tl.load(queries + 3 * query),
        tl.load(queries + 3 * query + 1),
        tl.load(queries + 3 * query + 2),
        tl.load(start, k < K, 1e15),
        tl.load(start + 1, k < K, 0.0),
        tl.load(start + 2, k < K, 0.0),
    )


@triton.jit
def _gaps(
    supports, row, width, support_count, first, qx, qy, qz, kx, ky, kz, BLOCK_H: tl.constexpr
):
    """Part of a table's row as a column, which of it is real, and kernel point less neighbour."""
    h = first + tl.arange(0, BLOCK_H)[:, None]
    index = tl.load(row + h, h < width, support_count).to(tl.int64)
    real = (index >= 0) & (index < support_count)
    dx = kx - (tl.load(supports + 3 * index, real, 0.0) - qx)
    dy = ky - (tl.load(supports + 3 * index + 1, real, 0.0) - qy)
    dz = kz - (tl.load(supports + 3 * index + 2, real, 0.0) - qz)
    return index, real, dx, dy, dz


@triton.jit
def _influence(
    squared,
    real,
    extent,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INFLUENCE: tl.constexpr,
    CLOSEST: tl.constexpr,
    DEFORMED: tl.constexpr,
):
    """The strengths, and their derivatives by the squared distance."""
    k = tl.arange(0, BLOCK_K)[None, :]
    counts = real & (k < K)
    if CLOSEST:
        counts &= k == tl.argmin(squared, axis=1)[:, None]
    if DEFORMED:
        counts &= tl.min(squared, axis=1)[:, None] < extent * extent
    if INFLUENCE == "linear":
        distance = tl.sqrt(squared)
        counts &= distance < extent
        strength = 1 - distance / extent
        slope = tl.where(distance > 0, -0.5 / (extent * tl.maximum(distance, 1e-15)), 0.0)
    elif INFLUENCE == "gaussian":
        rate = _GAUSSIAN_RATE / (extent * extent)
        strength = tl.exp(squared * rate)
        slope = strength * rate
    else:
        slope = tl.zeros_like(squared)
        strength = slope + 1
    return tl.where(counts, strength, 0.0), tl.where(counts, slope, 0.0)


@triton.jit(do_not_specialize=["support_count", "width"])
def sum_features(
    x,
    queries,
    supports,
    neighbors,
    kernel_points,
    modulations,
    sums,
    support_count,
    width,
    extent,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INFLUENCE: tl.constexpr,
    CLOSEST: tl.constexpr,
    DEFORMED: tl.constexpr,
    MODULATED: tl.constexpr,
    PRECISION: tl.constexpr,
):
    query = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    qx, qy, qz, kx, ky, kz = _kernel_of(queries, kernel_points, query, K, BLOCK_K, DEFORMED)
    total = tl.zeros((BLOCK_K, BLOCK_C), tl.float32)
    first = 0
    while first < width:
        index, real, dx, dy, dz = _gaps(
            supports,
            neighbors + query * width,
            width,
            support_count,
            first,
            qx,
            qy,
            qz,
            kx,
            ky,
            kz,
            BLOCK_H,
        )
        squared = dx * dx + dy * dy + dz * dz
        strength, _slope = _influence(
            squared, real, extent, K, BLOCK_K, INFLUENCE, CLOSEST, DEFORMED
        )
        features = tl.load(x + index * C + c, real & (c < C), 0.0).to(tl.float32)
        total = tl.dot(tl.trans(strength), features, total, input_precision=PRECISION)
        first += BLOCK_H
    k = tl.arange(0, BLOCK_K)[:, None]
    if MODULATED:
        total *= tl.load(modulations + query * K + k, k < K, 0.0)
    tl.store(sums + (query * K + k) * C + c, total, (k < K) & (c < C))


@triton.jit(do_not_specialize=["support_count", "width"])
def spread_gradients(
    x,
    queries,
    supports,
    neighbors,
    kernel_points,
    modulations,
    grad_sums,
    grad_x,
    grad_kernel,
    support_count,
    width,
    extent,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INFLUENCE: tl.constexpr,
    CLOSEST: tl.constexpr,
    DEFORMED: tl.constexpr,
    MODULATED: tl.constexpr,
    PRECISION: tl.constexpr,
    WANTS_X: tl.constexpr,
    WANTS_KERNEL: tl.constexpr,
):
    query = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, BLOCK_K)
    qx, qy, qz, kx, ky, kz = _kernel_of(queries, kernel_points, query, K, BLOCK_K, DEFORMED)
    modulation = tl.full((1, BLOCK_K), 1.0, tl.float32)
    if MODULATED:
        modulation = tl.load(modulations + query * K + k, k < K, 0.0)[None, :]
    part = tl.arange(0, 4)[None, :]
    of_kernel = tl.zeros((BLOCK_K, 4), tl.float32)
    first = 0
    while first < width:
        index, real, dx, dy, dz = _gaps(
            supports,
            neighbors + query * width,
            width,
            support_count,
            first,
            qx,
            qy,
            qz,
            kx,
            ky,
            kz,
            BLOCK_H,
        )
        squared = dx * dx + dy * dy + dz * dz
        strength, slope = _influence(
            squared, real, extent, K, BLOCK_K, INFLUENCE, CLOSEST, DEFORMED
        )
        of_strength = tl.zeros((BLOCK_H, BLOCK_K), tl.float32)
        for start in range(0, C, BLOCK_C):
            c = start + tl.arange(0, BLOCK_C)[None, :]
            place = grad_sums + (query * K + k[:, None]) * C + c
            of_sums = tl.load(place, (k[:, None] < K) & (c < C), 0.0).to(tl.float32)
            if WANTS_X:
                of_x = tl.dot(strength * modulation, of_sums, input_precision=PRECISION)
                tl.atomic_add(grad_x + index * C + c, of_x, real & (c < C), sem="relaxed")
            if WANTS_KERNEL:
                features = tl.load(x + index * C + c, real & (c < C), 0.0).to(tl.float32)
                of_strength = tl.dot(
                    features, tl.trans(of_sums), of_strength, input_precision=PRECISION
                )
        if WANTS_KERNEL:
            grad_gap = 2 * of_strength * slope * modulation
            of_kernel += tl.where(part == 0, tl.sum(grad_gap * dx, axis=0)[:, None], 0.0)
            of_kernel += tl.where(part == 1, tl.sum(grad_gap * dy, axis=0)[:, None], 0.0)
            of_kernel += tl.where(part == 2, tl.sum(grad_gap * dz, axis=0)[:, None], 0.0)
            of_kernel += tl.where(part == 3, tl.sum(of_strength * strength, axis=0)[:, None], 0.0)
        first += BLOCK_H
    if WANTS_KERNEL:
        tl.store(grad_kernel + (query * K + k[:, None]) * 4 + part, of_kernel, k[:, None] < K)


@triton.jit(do_not_specialize=["support_count", "width"])
def find_nearest(
    queries,
    supports,
    neighbors,
    kernel_points,
    nearest,
    support_count,
    width,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    query = tl.program_id(0).to(tl.int64)
    row, k = neighbors + query * width, tl.arange(0, BLOCK_K)
    qx, qy, qz, kx, ky, kz = _kernel_of(queries, kernel_points, query, K, BLOCK_K, True)
    best, column = tl.full((BLOCK_K,), float("inf"), tl.float32), tl.full((BLOCK_K,), -1, tl.int32)
    first = 0
    while first < width:
        _index, real, dx, dy, dz = _gaps(
            supports, row, width, support_count, first, qx, qy, qz, kx, ky, kz, BLOCK_H
        )
        squared = tl.where(real, dx * dx + dy * dy + dz * dz, float("inf"))
        least = tl.min(squared, axis=0)
        column = tl.where(least < best, first + tl.argmin(squared, axis=0), column)
        best = tl.minimum(best, least)
        first += BLOCK_H
    tl.store(nearest + query * K + k, tl.load(row + column, column >= 0, support_count), k < K)
