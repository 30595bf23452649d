"""Runs a chain of layers on a hundred rows at a time, so that only its result goes to memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from kpconv.ops.chain import Kernel, Layer
from kpconv.ops.cpu import simd
from kpconv.ops.cpu.depthwise import as_arrays
from kpconv.ops.cpu.depthwise_kernels import Entries
from kpconv.ops.cpu.launcher import (
    as_table,
    inline,
    kernel,
    new_floats,
    pad_channels,
    share,
    thread_count,
)
from kpconv.ops.cpu.microkernel import REGISTER_LANES, define_microkernel
from kpconv.ops.cpu.pairs import squared_distances
from kpconv.ops.cpu.simd import LANES

_ROWS = 96
_PANEL, _PANEL_ROWS = 2 * REGISTER_LANES, 8 if REGISTER_LANES == 16 else 6
_microkernel = define_microkernel(_PANEL_ROWS, 2, REGISTER_LANES)
_last_microkernel = define_microkernel(_PANEL_ROWS, 1, LANES)  # for a width such as 48
_NO_TABLE, _NO_FLOATS = np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
_NO_ENTRIES = Entries(_NO_TABLE, _NO_TABLE, _NO_FLOATS)


class _Stem(NamedTuple):
    """A `Kernel` as arrays; with no rows if the chain has none."""

    points: np.ndarray
    neighbors: np.ndarray
    kernel_xyz: np.ndarray  # (3, LANES); the unused lanes are out of reach
    rate: np.float32  # one over the extent


def _as_stem(kernel: Kernel | None) -> _Stem:
    if kernel is None:
        return _Stem(_NO_FLOATS, _NO_TABLE, _NO_FLOATS, np.float32(0))
    xyz = np.full((3, LANES), 1e18, np.float32)
    xyz[:, : len(kernel.kernel_points)] = kernel.kernel_points.T.numpy()
    points, table = kernel.points.detach().contiguous().numpy(), as_table(kernel.neighbors).numpy()
    return _Stem(points, table, xyz, np.float32(1 / kernel.extent))


def _as_matrix(layer: Layer) -> Tensor:
    """(D, inputs). A KPConv's inputs are the sums of each channel, at 16 kernel points."""
    weight = layer.weight.detach()
    if layer.kernel:
        weight = pad_channels(weight, LANES, dim=0).permute(2, 1, 0).flatten(1)
    return pad_channels(weight, LANES, dim=0)


class _Chain(NamedTuple):
    depthwise_weights: np.ndarray
    panels: np.ndarray  # the linear layers' weights, in strips of _PANEL outputs
    biases: np.ndarray  # (layers, widest); the first row, like the first slope, is depthwise
    slopes: np.ndarray
    shapes: np.ndarray  # (linear layers, 2): inputs, and outputs with their padding
    added: np.ndarray
    added_rows: np.ndarray  # no rows if each row takes its own


def run_chain(
    x: Tensor, layers: Sequence[Layer], added: Tensor | None, rows: Tensor | None
) -> Tensor:
    first, threads = layers[0], thread_count()
    linear = layers if first.assignment is None else layers[1:]
    weights, x = list(map(_as_matrix, linear)), pad_channels(x, LANES if first.assignment else 1)
    panels = [strip.T.flatten() for weight in weights for strip in weight.split(_PANEL)]
    biases = x.new_zeros(1 + len(linear), -(-max(x.shape[1], *map(len, weights)) // LANES) * LANES)
    for row, layer in zip(biases, [first, *linear], strict=True):
        row[: len(layer.bias)] = layer.bias
    entries = _NO_ENTRIES if first.assignment is None else as_arrays(first.assignment)
    stem = _as_stem(first.kernel)
    chain = _Chain(
        pad_channels(first.weight.detach(), LANES).numpy() if first.assignment else _NO_FLOATS,
        torch.cat(panels).numpy(),
        biases.numpy(),
        np.array([layer.slope for layer in [first, *linear]], np.float32),
        np.array([weight.shape[::-1] for weight in weights]),
        _NO_FLOATS if added is None else pad_channels(added.detach(), LANES).numpy(),
        _NO_TABLE.ravel() if rows is None else as_table(rows).numpy(),
    )
    outputs = len(linear[-1].bias)
    out = new_floats(len(x), -(-outputs // LANES) * LANES)
    # A stem's sums are followed by room for the strengths of one query's neighbours.
    widest = max(biases.shape[1], weights[0].shape[1])
    scratch = new_floats(2 * threads, _ROWS * widest + LANES * (stem.neighbors.shape[1] + 4))
    _run(chain, stem, entries, x, scratch, out, threads)
    return out[:, :outputs]


@inline
def _activate(values: simd.Vector, slope: float) -> simd.Vector:
    return simd.where(values > 0, values, values * slope)


@inline
def _add_term(
    x: np.ndarray, at: int, weights: np.ndarray, k: int, strength: float, total: simd.Vector
) -> simd.Vector:
    return simd.fma(simd.load(weights, k, LANES) * strength, simd.load(x, at, LANES), total)


@inline
def _convolve(
    chain: _Chain,
    entries: Entries,
    x: np.ndarray,
    first: int,
    rows: int,
    scratch: np.ndarray,
    to: int,
) -> None:
    """Three vectors of channels at a time, so that each entry of the table is read less often."""
    channels, width, weights = x.shape[1], entries.neighbors.shape[1], chain.depthwise_weights
    for row in range(rows):
        start, end = (first + row) * width, (first + row + 1) * width
        while end > start and entries.strengths.flat[end - 1] == 0:
            end -= 1
        for c in range(0, channels, 3 * LANES):
            c1, c2 = min(c + LANES, channels - LANES), min(c + 2 * LANES, channels - LANES)
            sum0 = sum1 = sum2 = simd.zeros(LANES)
            for i in range(start, end):
                # Padding has no strength, so any row serves for it.
                at = min(entries.neighbors.flat[i], len(x) - 1) * channels
                k, strength = entries.nearest.flat[i] * channels, entries.strengths.flat[i]
                sum0 = _add_term(x, at + c, weights, k + c, strength, sum0)
                sum1 = _add_term(x, at + c1, weights, k + c1, strength, sum1)
                sum2 = _add_term(x, at + c2, weights, k + c2, strength, sum2)
            for own, total in ((c, sum0), (c1, sum1), (c2, sum2)):
                biased = total + simd.load(chain.biases, own, LANES)
                simd.store(scratch, to + row * channels + own, _activate(biased, chain.slopes[0]))


@inline
def _sum_at_kernel_points(
    stem: _Stem, x: np.ndarray, query: int, scratch: np.ndarray, to: int
) -> None:
    """(C, 16) from `to` on. With few channels, all the kernel points at once beat a list of pairs.

    What lies just past that is overwritten.
    """
    points, table, channels = stem.points, stem.neighbors, x.shape[1]
    strengths, count = to + (channels + 4) * LANES, table.shape[1]
    while count and table[query, count - 1] == len(x):
        count -= 1
    for i in range(count):
        support = np.uint32(min(table[query, i], len(x) - 1))
        dx = points[support, 0] - points[query, 0]
        dy = points[support, 1] - points[query, 1]
        dz = points[support, 2] - points[query, 2]
        distances = simd.sqrt(squared_distances(stem.kernel_xyz, 0, (dx, dy, dz)))
        strength = simd.fma(distances, -stem.rate, np.float32(table[query, i] < len(x)))
        simd.store(scratch, strengths + i * LANES, simd.where(strength <= 0, 0.0, strength))
    for c in range(0, channels, 4):
        c1, c2, c3 = min(c + 1, channels - 1), min(c + 2, channels - 1), min(c + 3, channels - 1)
        sum0 = sum1 = sum2 = sum3 = simd.zeros(LANES)
        for i in range(count):
            strength = simd.load(scratch, strengths + i * LANES, LANES)
            support = np.uint32(min(table[query, i], len(x) - 1))
            sum0 = simd.fma(strength, x[support, c], sum0)
            sum1 = simd.fma(strength, x[support, c1], sum1)
            sum2 = simd.fma(strength, x[support, c2], sum2)
            sum3 = simd.fma(strength, x[support, c3], sum3)
        simd.store(scratch, to + c * LANES, sum0)
        simd.store(scratch, to + (c + 1) * LANES, sum1)
        simd.store(scratch, to + (c + 2) * LANES, sum2)
        simd.store(scratch, to + (c + 3) * LANES, sum3)


@inline
def _finish(
    chain: _Chain, first: int, rows: int, scratch: np.ndarray, start: int, out: np.ndarray
) -> None:
    """The last layer's bias, shortcut and activation, on the way to `out`."""
    last, width = len(chain.shapes), out.shape[1]
    for row in range(rows):
        source = chain.added_rows[first + row] if len(chain.added_rows) else first + row
        for c in range(0, width, LANES):
            total = simd.load(scratch, start + row * chain.shapes[last - 1, 1] + c, LANES)
            total = total + simd.load(chain.biases, last * chain.biases.shape[1] + c, LANES)
            if source < len(chain.added):
                total = total + simd.load(chain.added, source * width + c, LANES)
            simd.store(out, (first + row) * width + c, _activate(total, chain.slopes[last]))


@inline
def _run_rows(
    chain: _Chain,
    stem: _Stem,
    entries: Entries,
    x: np.ndarray,
    first: int,
    scratch: np.ndarray,
    thread: int,
    out: np.ndarray,
) -> None:
    rows, stride, base = min(_ROWS, len(x) - first), x.shape[1], np.intp(scratch.ctypes.data)
    source, panel = np.intp(x.ctypes.data) + 4 * first * stride, np.intp(chain.panels.ctypes.data)
    to, spare = 2 * thread * scratch.shape[1], (2 * thread + 1) * scratch.shape[1]
    if len(entries.neighbors):
        _convolve(chain, entries, x, first, rows, scratch, spare)
        source = base + 4 * spare
    if len(stem.neighbors):
        source, stride = base + 4 * spare, stride * LANES
        for row in range(rows):
            _sum_at_kernel_points(stem, x, first + row, scratch, spare + row * stride)
    for layer in range(1, len(chain.shapes) + 1):
        depth, width = chain.shapes[layer - 1, 0], chain.shapes[layer - 1, 1]
        for column in range(0, width, _PANEL):
            columns = min(_PANEL, width - column)
            for row in range(0, rows, _PANEL_ROWS):
                count = min(_PANEL_ROWS, rows - row)
                left = source + 4 * row * stride, count, depth, stride, 1
                result = base + 4 * (to + row * width + column), count, columns, width, 1
                if columns == _PANEL:
                    _microkernel(left, panel, result, False)
                else:
                    _last_microkernel(left, panel, result, False)
            panel += 4 * depth * columns
        if layer == len(chain.shapes):
            _finish(chain, first, rows, scratch, to, out)
            return
        slope = chain.slopes[layer]
        for c in range(0, width, LANES):
            bias = simd.load(chain.biases, layer * chain.biases.shape[1] + c, LANES)
            for at in range(to + c, to + rows * width, width):
                simd.store(scratch, at, _activate(simd.load(scratch, at, LANES) + bias, slope))
        source, stride, to, spare = base + 4 * to, width, spare, to


@kernel
def _run(
    chain: _Chain,
    stem: _Stem,
    entries: Entries,
    x: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    for thread in prange(threads):
        begin, end = share(-(-len(x) // _ROWS), thread, threads)
        for chunk in range(begin, end):
            _run_rows(chain, stem, entries, x, chunk * _ROWS, scratch, np.intp(thread), out)
