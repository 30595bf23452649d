"""The gates of one query's neighbours: a norm of each kernel point's logits, then a sigmoid."""

import math
from typing import NamedTuple

import numba
import numpy as np

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.launcher import inline
from kpconv.ops.cpu.simd import LANES
from kpconv.ops.reference import GATE_NORM_EPSILON

QUAD = 4  # the channels that share a gate, and so the gates of one vector
_SATURATED = 20.0  # A sigmoid is within 3e-9 of its limit from here on.


class Gates(NamedTuple):
    """Or their gradients, where the scale and the shift have a part for each thread."""

    logits: np.ndarray  # (Q, K, C / 4)
    scale: np.ndarray  # (K, C / 4)
    shift: np.ndarray
    moments: np.ndarray  # (Q, K, 2); or no rows, if each query's own logits give them


class GateRow(NamedTuple):
    """One thread's scratch space, filled anew for each query."""

    supports: np.ndarray  # (H,)
    kernel_points: np.ndarray
    strengths: np.ndarray
    inverse_deviations: np.ndarray
    normalized: np.ndarray  # (H, C / 4), flat
    gates: np.ndarray
    grad_gates: np.ndarray


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def make_gate_row(neighbors: int, channels: int) -> GateRow:
    size = neighbors * channels // QUAD + LANES
    return GateRow(
        np.empty(neighbors, np.int32),
        np.empty(neighbors, np.int32),
        np.empty(neighbors, np.float32),
        np.empty(neighbors, np.float32),
        np.zeros(size, np.float32),
        np.zeros(size, np.float32),
        np.zeros(size, np.float32),
    )


@inline
def _sigmoid(z: simd.Vector) -> simd.Vector:
    """exp(-z) is the 32nd power of a short series."""
    z = simd.where(z > _SATURATED, _SATURATED, simd.where(z <= -_SATURATED, -_SATURATED, z))
    small, power = z * (-1 / 32), simd.splat(1.0)
    for order in range(7, 0, -1):
        power = simd.fma(power, small * (1 / order), 1.0)
    for _ in range(5):
        power = power * power
    return simd.splat(1.0) / (power + 1.0)


@inline
def _own_moments(logits: np.ndarray, start: int, size: int) -> tuple[np.float32, np.float32]:
    sums, squares, share = simd.zeros(QUAD), simd.zeros(QUAD), np.float32(1 / size)
    for g in range(0, size, QUAD):
        sums = sums + simd.load(logits, start + g, QUAD)
    mean = simd.total(sums) * share
    for g in range(0, size, QUAD):
        centred = simd.load(logits, start + g, QUAD) - mean
        squares = simd.fma(centred, centred, squares)
    variance = simd.total(squares) * share + np.float32(GATE_NORM_EPSILON)
    return mean, np.float32(1) / np.float32(math.sqrt(variance))


@inline
def open_gates(gates: Gates, query: int, count: int, row: GateRow) -> None:
    logits, scale, shift, moments = gates
    kernel_size, size = scale.shape
    for i in range(count):
        k = row.kernel_points[i]
        own, start = k * size, (query * kernel_size + k) * size
        if len(moments):
            mean, inverse = moments[query, k, 0], moments[query, k, 1]
        else:
            mean, inverse = _own_moments(logits, start, size)
        row.inverse_deviations[i] = inverse
        for g in range(0, size, QUAD):
            normalized = (simd.load(logits, start + g, QUAD) - mean) * inverse
            simd.store(row.normalized, i * size + g, normalized)
            affine = simd.load(scale, own + g, QUAD), simd.load(shift, own + g, QUAD)
            simd.store(row.gates, i * size + g, simd.fma(normalized, affine[0], affine[1]))
    for g in range(0, count * size, LANES):
        simd.store(row.gates, g, _sigmoid(simd.load(row.gates, g, LANES)))


@inline
def add_gate_gradients(
    gates: Gates, query: int, count: int, row: GateRow, thread: int, gradients: Gates
) -> None:
    """Writes the query's `grad_logits`. `row.grad_gates` holds each gate times its gradient."""
    scale, (grad_logits, grad_scale, grad_shift, grad_moments) = gates.scale, gradients
    size, share = scale.shape[1], np.float32(1 / scale.shape[1])
    for g in range(0, scale.size, QUAD):
        simd.store(grad_logits, query * scale.size + g, simd.zeros(QUAD))
    for i in range(count):
        own = row.kernel_points[i] * size
        sums, products = simd.zeros(QUAD), simd.zeros(QUAD)
        for g in range(0, size, QUAD):
            grad = simd.load(row.grad_gates, i * size + g, QUAD)
            grad = grad - grad * simd.load(row.gates, i * size + g, QUAD)
            normalized = simd.load(row.normalized, i * size + g, QUAD)
            simd.add_to(grad_shift, thread * scale.size + own + g, grad)
            simd.add_to(grad_scale, thread * scale.size + own + g, grad * normalized)
            grad = grad * simd.load(scale, own + g, QUAD)
            simd.store(row.grad_gates, i * size + g, grad)
            sums, products = sums + grad, simd.fma(grad, normalized, products)
        mean, slope = simd.total(sums) * share, simd.total(products) * share
        if len(grad_moments):
            k, inverse = row.kernel_points[i], row.inverse_deviations[i]
            grad_moments[query, k, 0] -= simd.total(sums) * inverse
            grad_moments[query, k, 1] += simd.total(products) / inverse
            mean = slope = np.float32(0)
        for g in range(0, size, QUAD):
            along = simd.load(row.normalized, i * size + g, QUAD) * slope
            across = simd.load(row.grad_gates, i * size + g, QUAD) - along - mean
            to = query * scale.size + own + g
            simd.add_to(grad_logits, to, across * row.inverse_deviations[i])
