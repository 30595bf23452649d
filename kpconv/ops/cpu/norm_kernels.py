"""Batch norm, shortcut and activation in one pass over (N, C), C being a multiple of 8.

Sums are taken over blocks of rows and then added in float64, so they are accurate and do not
depend on the number of threads.
"""

import numpy as np
from numba import prange

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.launcher import inline, kernel
from kpconv.ops.cpu.simd import HALF

BLOCK_ROWS = 64


@inline
def _block(rows: int, block: int) -> range:
    return range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, rows))


@inline
def _total(partial_sums: np.ndarray, totals: np.ndarray) -> None:
    for block in range(len(partial_sums)):
        for i in range(len(totals)):
            totals[i] += partial_sums[block, i]


@inline
def _sum_block(x: np.ndarray, block: int, sums: np.ndarray) -> None:
    """The block's mean, and its squared deviations from that mean."""
    channels, rows = x.shape[1], _block(len(x), block)
    for c in range(0, channels, HALF):
        total = squares = simd.zeros(HALF)
        for row in rows:
            total = total + simd.load(x, row * channels + c, HALF)
        mean = total * (1 / len(rows))
        for row in rows:
            deviation = simd.load(x, row * channels + c, HALF) - mean
            squares = simd.fma(deviation, deviation, squares)
        simd.store(sums, 2 * block * channels + c, mean)
        simd.store(sums, (2 * block + 1) * channels + c, squares)


@inline
def _pool_blocks(sums: np.ndarray, rows: int, moments: np.ndarray) -> None:
    channels = moments.shape[1]
    for block in range(len(sums)):
        weight = len(_block(rows, block)) / rows
        for c in range(channels):
            mean = np.float64(sums[block, c])
            moments[0, c] += weight * mean
            moments[1, c] += weight * mean * mean + sums[block, channels + c] / rows
    for c in range(channels):
        moments[1, c] = max(moments[1, c] - moments[0, c] ** 2, 0)


@inline
def _apply_block(
    x: np.ndarray,
    shortcut: np.ndarray,
    block: int,
    statistics: np.ndarray,
    bias: np.ndarray,
    slope: float,
    out: np.ndarray,
) -> None:
    channels = x.shape[1]
    for row in _block(len(x), block):
        for c in range(0, channels, HALF):
            at = row * channels + c
            centred = simd.load(x, at, HALF) - simd.load(statistics, c, HALF)
            gain = simd.load(statistics, 2 * channels + c, HALF)
            y = simd.fma(centred, gain, simd.load(bias, c, HALF))
            if len(shortcut):
                y = y + simd.load(shortcut, at, HALF)
            simd.store(out, at, simd.where(y > 0, y, y * slope))


@kernel
def normalize(
    x: np.ndarray,
    shortcut: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    running_mean: np.ndarray,
    running_variance: np.ndarray,
    training: bool,
    momentum: float,
    epsilon: float,
    slope: float,
    statistics: np.ndarray,
    out: np.ndarray,
) -> None:
    """`statistics` (3, C) receives the mean, 1 / deviation, and weight / deviation."""
    rows, channels = x.shape
    blocks = -(-rows // BLOCK_ROWS)
    moments = np.empty((2, channels))
    for c in range(channels):
        moments[0, c] = 0 if training else running_mean[c]
        moments[1, c] = 0 if training else running_variance[c]
    if training:
        sums = np.empty((blocks, 2 * channels), np.float32)
        for block in prange(blocks):
            _sum_block(x, np.intp(block), sums)
        _pool_blocks(sums, rows, moments)
        for c in range(channels):
            running_mean[c] += momentum * (moments[0, c] - running_mean[c])
            unbiased = moments[1, c] * rows / (rows - 1)
            running_variance[c] += momentum * (unbiased - running_variance[c])
    for c in range(channels):
        statistics[0, c] = moments[0, c]
        statistics[1, c] = 1 / np.sqrt(moments[1, c] + epsilon)
        statistics[2, c] = weight[c] * statistics[1, c]
    for block in prange(blocks):
        _apply_block(x, shortcut, np.intp(block), statistics, bias, np.float32(slope), out)


@inline
def _before_activation(grad: np.ndarray, out: np.ndarray, at: int, slope: float) -> simd.Vector:
    after = simd.load(grad, at, HALF)
    return simd.where(simd.load(out, at, HALF) > 0, after, after * slope)


@inline
def _standardised(x: np.ndarray, at: int, statistics: np.ndarray, c: int) -> simd.Vector:
    centred = simd.load(x, at, HALF) - simd.load(statistics, c, HALF)
    return centred * simd.load(statistics, x.shape[1] + c, HALF)


@inline
def _sum_gradients(
    grad: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    block: int,
    statistics: np.ndarray,
    slope: float,
    sums: np.ndarray,
) -> None:
    channels = x.shape[1]
    for i in range(2 * channels):
        sums[block, i] = 0
    for row in _block(len(x), block):
        for c in range(0, channels, HALF):
            at, of_bias = row * channels + c, 2 * block * channels + c
            g, of_weight = _before_activation(grad, out, at, slope), of_bias + channels
            simd.store(sums, of_bias, simd.load(sums, of_bias, HALF) + g)
            held = simd.load(sums, of_weight, HALF)
            simd.store(sums, of_weight, simd.fma(g, _standardised(x, at, statistics, c), held))


@inline
def _spread_gradients(
    grad: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    block: int,
    statistics: np.ndarray,
    slope: float,
    means: np.ndarray,
    grad_x: np.ndarray,
    grad_shortcut: np.ndarray,
) -> None:
    channels = x.shape[1]
    for row in _block(len(x), block):
        for c in range(0, channels, HALF):
            at = row * channels + c
            g = _before_activation(grad, out, at, slope)
            if len(grad_shortcut):
                simd.store(grad_shortcut, at, g)
            along_x = _standardised(x, at, statistics, c) * simd.load(means, channels + c, HALF)
            g = g - simd.load(means, c, HALF) - along_x
            simd.store(grad_x, at, g * simd.load(statistics, 2 * channels + c, HALF))


@kernel
def normalize_backward(
    grad: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    statistics: np.ndarray,
    training: bool,
    slope: float,
    grad_x: np.ndarray,
    grad_shortcut: np.ndarray,
    grad_bias_and_weight: np.ndarray,
) -> None:
    rows, channels = x.shape
    blocks = -(-rows // BLOCK_ROWS)
    sums = np.empty((blocks, 2 * channels), np.float32)
    for block in prange(blocks):
        _sum_gradients(grad, x, out, np.intp(block), statistics, np.float32(slope), sums)
    totals, means = np.empty(2 * channels), np.empty(2 * channels, np.float32)
    for i in range(2 * channels):
        totals[i] = 0
    _total(sums, totals)
    for i in range(2 * channels):
        grad_bias_and_weight[i] = totals[i]
        means[i] = totals[i] / rows if training else 0  # Fixed statistics pass no gradient.
    for block in prange(blocks):
        _spread_gradients(
            grad,
            x,
            out,
            np.intp(block),
            statistics,
            np.float32(slope),
            means,
            grad_x,
            grad_shortcut,
        )
