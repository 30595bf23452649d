"""The depthwise convolution on a GPU. Nothing but its inputs is kept for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from kpconv.ops.depthwise import CHANNELS_PER_GATE, Assignment, own_moments
from kpconv.ops.triton import depthwise_kernels as kernels
from kpconv.ops.triton import launch

_BLOCK = 1024  # values in a program
_MOST_GROUPS = 8  # in a program: 32 channels, which divide every usual width but 16 and 48
_COPIES = 64
_SHARED = (1, 3, 4)  # the places of the inputs that all queries share: weights, scale and shift


def assign_neighbors(
    points: Tensor, neighbors: Tensor, kernel_points: Tensor, extent: float
) -> tuple[Tensor, Tensor]:
    nearest = points.new_empty(neighbors.shape, dtype=torch.int32)
    strengths = points.new_empty(neighbors.shape)
    tensors, grid = (points, neighbors, kernel_points), (triton.cdiv(neighbors.numel(), _BLOCK),)
    arguments = *tensors, nearest, strengths, *neighbors.shape, extent
    launch(kernels.find_kernel_points, grid, *arguments, K=len(kernel_points), BLOCK=_BLOCK)
    return nearest, strengths


def convolve_depthwise(
    x: Tensor, weights: Tensor, assignment: Assignment, *gates: Tensor
) -> Tensor:
    if len(gates) == 3:
        gates = *gates, own_moments(gates[0])
    return _Depthwise.apply(assignment, x, weights, *gates)


def _launch(
    kernel: Any,
    assignment: Assignment,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor | None],
    **constants: int,
) -> None:
    (count, width), (kernel_size, channels) = assignment.neighbors.shape, inputs[1].shape
    groups = triton.cdiv(channels, CHANNELS_PER_GATE)
    block = min(triton.next_power_of_2(groups), _MOST_GROUPS)
    queries = _BLOCK // (block * CHANNELS_PER_GATE)
    constants |= {"K": kernel_size, "C": channels, "BLOCK_Q": queries, "BLOCK_G": block}
    grid = triton.cdiv(count, queries), triton.cdiv(groups, block)
    arguments = *_with_gates(inputs), *assignment, *results, count, width
    launch(kernel, grid, *arguments, GATED=len(inputs) > 2, **constants)


def _with_gates(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [*tensors, *[None] * (6 - len(tensors))]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, assignment: Assignment, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.assignment, out = assignment, inputs[0].new_empty(inputs[0].shape)
        _launch(kernels.sum_neighbors, assignment, inputs, [out])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        sums = [
            grad.new_zeros(_COPIES if place in _SHARED else 1, *tensor.shape, dtype=torch.float32)
            for place, tensor in enumerate(inputs)
        ]
        results = grad, *_with_gates(sums)
        _launch(kernels.spread_to_neighbors, ctx.assignment, inputs, results, COPIES=_COPIES)
        return None, *(copies.sum(dim=0) if len(copies) > 1 else copies[0] for copies in sums)
