"""The kernels of the depthwise convolution. Channel counts are multiples of 16.

An entry is one cell of the neighbour table, counted row by row.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.gates import QUAD, GateRow, Gates, add_gate_gradients, make_gate_row, open_gates
from kpconv.ops.cpu.launcher import inline, kernel, share
from kpconv.ops.cpu.simd import LANES

BLOCK = 16 * LANES  # entries that are assigned together
_NOWHERE = 1e18  # the place of padding; its square is still a finite float32


class Entries(NamedTuple):
    """An `Assignment` as arrays."""

    neighbors: np.ndarray  # (Q, H)
    nearest: np.ndarray
    strengths: np.ndarray


@inline
def _gather_offsets(points: np.ndarray, table: np.ndarray, first: int, offsets: np.ndarray) -> None:
    query, column = divmod(first, table.shape[1])
    for i in range(BLOCK):
        support = table[query, column] if query < len(table) else len(points)
        for axis in range(3):
            is_real = support < len(points)
            offsets[axis, i] = (
                points[support, axis] - points[query, axis] if is_real else np.float32(_NOWHERE)
            )
        query, column = (query, column + 1) if column + 1 < table.shape[1] else (query + 1, 0)


@kernel
def assign_neighbors(
    points: np.ndarray,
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
            _gather_offsets(points, table, first, offsets)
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
def _list_entries(entries: Entries, gates: Gates | None, query: int, row: GateRow) -> int:
    """Put the query's entries of some strength in `row`, with their gates; returns how many."""
    count = 0
    for column in range(entries.neighbors.shape[1]):
        row.supports[count] = entries.neighbors[query, column]
        row.kernel_points[count] = entries.nearest[query, column]
        row.strengths[count] = entries.strengths[query, column]
        count += entries.strengths[query, column] > 0
    if gates is not None:
        open_gates(gates, query, count, row)
    return count


@inline
def _gate(gates: Gates | None, row: GateRow, i: int, c: int, channels: int) -> simd.Vector:
    """The strength of the i-th entry times its gates, for 16 channels from c."""
    if gates is None:
        return simd.splat(row.strengths[i])
    quad = simd.load(row.gates, (i * channels + c) // QUAD, QUAD)
    return simd.repeat_lanes(quad * row.strengths[i])


@inline
def _sum_query(
    entries: Entries,
    x: np.ndarray,
    weights: np.ndarray,
    gates: Gates | None,
    query: int,
    row: GateRow,
    out: np.ndarray,
) -> None:
    channels, count = out.shape[1], _list_entries(entries, gates, query, row)
    for c in range(0, channels, LANES):
        total = simd.zeros(LANES)
        for i in range(count):
            values = simd.load(x, row.supports[i] * channels + c, LANES)
            weight = simd.load(weights, row.kernel_points[i] * channels + c, LANES)
            total = simd.fma(values * weight, _gate(gates, row, i, c, channels), total)
        simd.store(out, query * channels + c, total)


@kernel
def sum_neighbors(
    entries: Entries,
    x: np.ndarray,
    weights: np.ndarray,
    gates: Gates | None,
    out: np.ndarray,
    threads: int,
) -> None:
    for thread in prange(threads):
        row = make_gate_row(entries.neighbors.shape[1], out.shape[1])
        begin, end = share(len(out), thread, threads)
        for query in range(begin, end):
            _sum_query(entries, x, weights, gates, query, row, out)


@inline
def _spread_query(
    entries: Entries,
    x: np.ndarray,
    weights: np.ndarray,
    gates: Gates | None,
    grad: np.ndarray,
    query: int,
    row: GateRow,
    thread: int,
    x_shift: int,
    grad_x: np.ndarray,
    grad_weights: np.ndarray,
    grad_gates: Gates | None,
) -> None:
    channels, count = grad.shape[1], _list_entries(entries, gates, query, row)
    for i in range(count):
        support, k = row.supports[i], row.kernel_points[i]
        for c in range(0, channels, LANES):
            given = simd.load(grad, query * channels + c, LANES)
            values = simd.load(x, support * channels + c, LANES)
            weight = simd.load(weights, k * channels + c, LANES)
            gated = given * _gate(gates, row, i, c, channels)
            simd.add_to(grad_x, (support + x_shift) * channels + c, gated * weight)
            simd.add_to(grad_weights, thread * weights.size + k * channels + c, gated * values)
            if gates is not None:
                # The gate times its gradient, which is what the sigmoid's derivative needs.
                of_gates = simd.sum_quads(gated * values * weight)
                simd.store(row.grad_gates, (i * channels + c) // QUAD, of_gates)
    if gates is not None and grad_gates is not None:
        add_gate_gradients(gates, query, count, row, thread, grad_gates)


@kernel
def spread_gradients(
    entries: Entries,
    x: np.ndarray,
    weights: np.ndarray,
    gates: Gates | None,
    grad: np.ndarray,
    queries_each: int,
    x_shifts: np.ndarray,
    grad_x: np.ndarray,
    grad_weights: np.ndarray,
    grad_gates: Gates | None,
) -> None:
    """Thread t adds the gradient of support s to row s + x_shifts[t] of `grad_x`."""
    for thread in prange(len(x_shifts)):
        row, shift = make_gate_row(entries.neighbors.shape[1], grad.shape[1]), x_shifts[thread]
        for query in range(thread * queries_each, min((thread + 1) * queries_each, len(grad))):
            _spread_query(
                entries,
                x,
                weights,
                gates,
                grad,
                query,
                row,
                thread,
                shift,
                grad_x,
                grad_weights,
                grad_gates,
            )
