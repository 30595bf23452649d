"""The fused convolution: sum a chunk of queries into a buffer, multiply it by the weights, repeat.

Nothing of size (Q, H, ...) or (Q, K, C) is ever built. The backward pass sums each chunk again.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpconv.ops.cpu import convolution_kernels as kernels
from kpconv.ops.cpu.feature_gradient import FeatureGradient
from kpconv.ops.cpu.launcher import as_table, new_floats, pad_channels, thread_count
from kpconv.ops.cpu.pairs import CONSTANT, GAUSSIAN, LINEAR, Geometry
from kpconv.ops.cpu.product import multiply
from kpconv.ops.cpu.simd import HALF

_BUFFER_FLOATS_PER_THREAD = 1024 * 1024  # Fewer launches gain more than a smaller buffer does.
_FEWEST_ROWS_PER_THREAD = 768  # With fewer, reading the weights costs more than using them.


def _geometry(
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    modulations: Tensor | None = None,
    extent: float = 1.0,
    influence: str = "linear",
    aggregation: str = "sum",
) -> Geometry:
    deformed = kernel_points.ndim == 3
    tensors = (
        queries,
        supports,
        as_table(neighbors),
        kernel_points if deformed else kernel_points[None],
        queries.new_empty(0, 0) if modulations is None else modulations,
    )
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    shape = {"linear": LINEAR, "gaussian": GAUSSIAN, "constant": CONSTANT}[influence]
    return Geometry._make([*arrays, np.float32(extent), shape, aggregation == "closest", deformed])


def _rows_per_thread(queries_each: int, width: int) -> int:
    """Chunks are of equal size, since a tiny last one would waste a launch."""
    most = max(_BUFFER_FLOATS_PER_THREAD // width, _FEWEST_ROWS_PER_THREAD)
    return max(1, -(-queries_each // max(1, -(-queries_each // most))))


def convolve(x: Tensor, weights: Tensor, *geometry_arguments: Any) -> Tensor:
    geometry, threads = _geometry(*geometry_arguments), thread_count()
    x, matrix = pad_channels(x, HALF), pad_channels(weights, HALF).flatten(0, 1)
    out = new_floats(len(geometry.queries), matrix.shape[1])
    rows = threads * _rows_per_thread(-(-len(out) // threads), len(matrix))
    buffer = new_floats(rows, len(matrix))
    for first in range(0, len(out), rows):
        sums = buffer[: len(out) - first]
        kernels.sum_features(geometry, x, first, sums, threads)
        multiply(sums, matrix, out[first : first + rows])
    return out


def convolve_backward(
    grad: Tensor,
    wants_x: bool,
    wants_kernel: bool,
    x: Tensor,
    weights: Tensor,
    *geometry_arguments: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    geometry, threads = _geometry(*geometry_arguments), thread_count()
    kernel_size, channels, outputs = weights.shape
    x, matrix = pad_channels(x, HALF), pad_channels(weights, HALF).flatten(0, 1)
    grad_by_thread = pad_channels(grad, threads, dim=0).view(
        threads, -(-len(grad) // threads), outputs
    )
    queries_each = grad_by_thread.shape[1]

    grad_x = FeatureGradient(geometry.neighbors, x, threads, queries_each if wants_x else 0)
    grad_matrix = new_floats(*matrix.shape)
    grad_kernel = x.new_zeros(len(grad) if wants_kernel else 0, kernel_size, 4)
    step = _rows_per_thread(queries_each, 2 * len(matrix))
    buffers = [new_floats(threads * step, len(matrix)) for _ in range(2)]
    for first in range(0, max(queries_each, 1), step):
        grad_chunk = grad_by_thread[:, first : first + step].flatten(0, 1)
        grad_sums, sums = (buffer[: len(grad_chunk)] for buffer in buffers)
        if wants_x or wants_kernel:
            multiply(grad_chunk, matrix.T, grad_sums)
        first_queries = first + queries_each * np.arange(threads)
        kernels.spread_gradients(
            geometry, x, first_queries, grad_sums, sums, grad_x.parts, grad_x.shifts, grad_kernel
        )
        multiply(sums.T, grad_chunk, grad_matrix, add=first > 0)
    grad_weights = grad_matrix.view(kernel_size, -1, outputs)[:, :channels].contiguous()
    return grad_x.total(len(x) if wants_x else 0, channels), grad_weights, grad_kernel


def nearest_to_kernel(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    nearest = torch.empty(kernel_points.shape[:2], dtype=torch.int32)
    geometry = _geometry(queries, supports, neighbors, kernel_points)
    kernels.find_nearest_to_kernel(geometry, nearest, thread_count())
    return nearest
