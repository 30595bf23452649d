"""Runs a chain of layers on a hundred rows at a time, so that only its result goes to memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from kpconv.ops.chain import Layer
from kpconv.ops.cpu import simd
from kpconv.ops.cpu.depthwise import as_arrays
from kpconv.ops.cpu.depthwise_kernels import Entries, sum_row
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
from kpconv.ops.cpu.simd import LANES

_ROWS = 96
_PANEL, _PANEL_ROWS = 2 * REGISTER_LANES, 8 if REGISTER_LANES == 16 else 6
_microkernel = define_microkernel(_PANEL_ROWS, 2, REGISTER_LANES)
_NO_TABLE, _NO_FLOATS = np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
_NO_ENTRIES = Entries(_NO_TABLE, _NO_TABLE, _NO_FLOATS)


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
    weights = [pad_channels(layer.weight.detach(), _PANEL, dim=0) for layer in linear]
    panels = [weight.unflatten(0, (-1, _PANEL)).mT.flatten() for weight in weights]
    x = x.contiguous() if first.assignment is None else pad_channels(x, LANES)
    biases = x.new_zeros(1 + len(linear), -(-max(x.shape[1], *map(len, weights)) // LANES) * LANES)
    for row, layer in zip(biases, [first, *linear], strict=True):
        row[: len(layer.bias)] = layer.bias
    entries = _NO_ENTRIES if first.assignment is None else as_arrays(first.assignment)
    chain = _Chain(
        pad_channels(first.weight.detach(), LANES).numpy(),
        torch.cat(panels).numpy(),
        biases.numpy(),
        np.array([layer.slope for layer in [first, *linear]], np.float32),
        np.array([weight.shape[::-1] for weight in weights]),
        _NO_FLOATS if added is None else pad_channels(added.detach(), LANES).numpy(),
        _NO_TABLE.ravel() if rows is None else as_table(rows).numpy(),
    )
    outputs = len(linear[-1].bias)
    out = new_floats(len(x), -(-outputs // LANES) * LANES)
    _run(chain, entries, x, new_floats(2 * threads, _ROWS * biases.shape[1]), out, threads)
    return out[:, :outputs]


@inline
def _activate(values: simd.Vector, slope: float) -> simd.Vector:
    return simd.where(values > 0, values, values * slope)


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
    channels = x.shape[1]
    for row in range(rows):
        for c in range(0, channels, LANES):
            bias = simd.load(chain.biases, c, LANES)
            total = sum_row(entries, first + row, x, chain.depthwise_weights, c, bias)
            simd.store(scratch, to + row * channels + c, _activate(total, chain.slopes[0]))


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
    for layer in range(1, len(chain.shapes) + 1):
        depth, width = chain.shapes[layer - 1, 0], chain.shapes[layer - 1, 1]
        for column in range(0, width, _PANEL):
            for row in range(0, rows, _PANEL_ROWS):
                count = min(_PANEL_ROWS, rows - row)
                left = source + 4 * row * stride, count, depth, stride, 1
                result = base + 4 * (to + row * width + column), count, _PANEL, width, 1
                _microkernel(left, panel, result, False)
            panel += 4 * depth * _PANEL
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
    entries: Entries,
    x: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    for thread in prange(threads):
        begin, end = share(-(-len(x) // _ROWS), thread, threads)
        for chunk in range(begin, end):
            _run_rows(chain, entries, x, chunk * _ROWS, scratch, np.intp(thread), out)
