"""The kernels of the depthwise convolution. Channel counts are multiples of 16.

An entry is one cell of the neighbour table, counted row by row.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.gates import QUAD, GateRow, add_gate_gradients, make_gate_row, open_gates
from kpconv.ops.cpu.launcher import inline, kernel, share
from kpconv.ops.cpu.simd import LANES

BLOCK = 16 * LANES  # entries that are assigned together
_NOWHERE = 1e18  # the place of padding; its square is still a finite float32


class Layer(NamedTuple):
    neighbors: np.ndarray  # (Q, H)
    nearest: np.ndarray  # each entry's kernel point
    strengths: np.ndarray  # and its influence, which is zero for padding
    x: np.ndarray  # (S, C)
    weights: np.ndarray  # (K, C)
    logits: np.ndarray  # (Q, K, C / 4), or no rows without gates
    scale: np.ndarray  # (K, C / 4)
    shift: np.ndarray


class Gradients(NamedTuple):
    x_parts: np.ndarray
    logits: np.ndarray
    weights: np.ndarray  # These three have a part for each thread.
    scale: np.ndarray
    shift: np.ndarray


@inline
def _gather_offsets(
    queries: np.ndarray, supports: np.ndarray, table: np.ndarray, first: int, offsets: np.ndarray
) -> None:
    query, column = divmod(first, table.shape[1])
    for i in range(BLOCK):
        support = table[query, column] if query < len(table) else len(supports)
        for axis in range(3):
            is_real = support < len(supports)
            offsets[axis, i] = (
                supports[support, axis] - queries[query, axis] if is_real else np.float32(_NOWHERE)
            )
        query, column = (query, column + 1) if column + 1 < table.shape[1] else (query + 1, 0)


@kernel
def assign_neighbors(
    queries: np.ndarray,
    supports: np.ndarray,
    kernel_points: np.ndarray,
    table: np.ndarray,
    extent: float,
    nearest: np.ndarray,
    strengths: np.ndarray,
    threads: int,
) -> None:
    """Fill `nearest` and `strengths`, which have room for a last whole block."""
    rate = np.float32(1 / extent)
    for thread in prange(threads):
        offsets = np.empty((3, BLOCK), np.float32)
        begin, end = share(-(-table.size // BLOCK), thread, threads)
        for first in range(begin * BLOCK, end * BLOCK, BLOCK):
            _gather_offsets(queries, supports, table, first, offsets)
            for i in range(0, BLOCK, LANES):
                best, winner = simd.splat(np.inf), simd.splat(0)
                for k in range(len(kernel_points)):
                    dx = simd.load(offsets, i, LANES) - kernel_points[k, 0]
                    dy = simd.load(offsets, BLOCK + i, LANES) - kernel_points[k, 1]
                    dz = simd.load(offsets, 2 * BLOCK + i, LANES) - kernel_points[k, 2]
                    squared = simd.fma(dz, dz, simd.fma(dy, dy, dx * dx))
                    nearer = best > squared
                    best, winner = simd.where(nearer, squared, best), simd.where(nearer, k, winner)
                simd.store(nearest, first + i, winner)
                simd.store(offsets, i, best)
            for i in range(BLOCK):
                strength = np.float32(1) - math.sqrt(offsets[0, i]) * rate
                strengths[first + i] = max(strength, np.float32(0))


@inline
def _list_entries(layer: Layer, query: int, row: GateRow) -> int:
    """Put the query's entries of some strength in `row`, with their gates; returns how many."""
    count, width = 0, layer.neighbors.shape[1]
    for column in range(width):
        entry = query * width + column
        row.supports[count] = layer.neighbors[query, column]
        row.kernel_points[count] = layer.nearest[entry]
        row.strengths[count] = layer.strengths[entry]
        count += layer.strengths[entry] > 0
    if len(layer.logits):
        open_gates(layer.logits, layer.scale, layer.shift, query, count, row)
    return count


@inline
def _gate(layer: Layer, row: GateRow, i: int, c: int) -> simd.Vector:
    """The strength of the i-th entry times its gates, for 16 channels from c."""
    if len(layer.logits) == 0:
        return simd.splat(row.strengths[i])
    quad = simd.load(row.gates, (i * layer.x.shape[1] + c) // QUAD, QUAD)
    return simd.repeat_lanes(quad * row.strengths[i])


@kernel
def sum_neighbors(layer: Layer, out: np.ndarray, threads: int) -> None:
    channels = out.shape[1]
    for thread in prange(threads):
        row = make_gate_row(layer.neighbors.shape[1], channels)
        begin, end = share(len(out), thread, threads)
        for query in range(begin, end):
            count = _list_entries(layer, query, row)
            for c in range(0, channels, LANES):
                total = simd.zeros(LANES)
                for i in range(count):
                    x = simd.load(layer.x, row.supports[i] * channels + c, LANES)
                    weights = simd.load(layer.weights, row.kernel_points[i] * channels + c, LANES)
                    total = simd.fma(x * weights, _gate(layer, row, i, c), total)
                simd.store(out, query * channels + c, total)


@inline
def _spread_entry(
    layer: Layer,
    grad: np.ndarray,
    query: int,
    row: GateRow,
    i: int,
    thread: int,
    x_shift: int,
    out: Gradients,
) -> None:
    channels, support, k = grad.shape[1], row.supports[i], row.kernel_points[i]
    for c in range(0, channels, LANES):
        given = simd.load(grad, query * channels + c, LANES)
        x = simd.load(layer.x, support * channels + c, LANES)
        weights = simd.load(layer.weights, k * channels + c, LANES)
        gated = given * _gate(layer, row, i, c)
        simd.add_to(out.x_parts, (support + x_shift) * channels + c, gated * weights)
        simd.add_to(out.weights, thread * layer.weights.size + k * channels + c, gated * x)
        if len(layer.logits):
            # The gate times its gradient, which is what the sigmoid's derivative needs.
            grad_gates = simd.sum_quads(gated * x * weights)
            simd.store(row.grad_gates, (i * channels + c) // QUAD, grad_gates)


@kernel
def spread_gradients(
    layer: Layer, grad: np.ndarray, queries_each: int, x_shifts: np.ndarray, out: Gradients
) -> None:
    """Thread t adds the gradient of support s to row s + x_shifts[t] of `out.x_parts`."""
    for thread in prange(len(x_shifts)):
        row = make_gate_row(layer.neighbors.shape[1], grad.shape[1])
        for query in range(thread * queries_each, min((thread + 1) * queries_each, len(grad))):
            count = _list_entries(layer, query, row)
            for i in range(count):
                _spread_entry(layer, grad, query, row, i, thread, x_shifts[thread], out)
            if len(layer.logits):
                add_gate_gradients(
                    layer.scale, query, count, row, thread, out.logits, out.scale, out.shift
                )
