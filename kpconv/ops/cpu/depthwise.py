"""The fused depthwise convolution. Of a query's gates, only those in use are ever computed."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from kpconv.ops.cpu import depthwise_kernels as kernels
from kpconv.ops.cpu.feature_gradient import FeatureGradient
from kpconv.ops.cpu.launcher import as_table, new_floats, pad_channels, thread_count
from kpconv.ops.cpu.simd import LANES

_NO_GATES = new_floats(0, 0)[..., None], new_floats(0, 0), new_floats(0, 0)


def convolve_depthwise(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    extent: float,
    *gates: Tensor,
) -> Tensor:
    channels = x.shape[1]
    if gates and channels % LANES:  # Padding would enter the gates' norm.
        return NotImplemented
    table = as_table(neighbors)
    size = table.numel() + kernels.BLOCK
    nearest, strengths = torch.empty(size, dtype=torch.int32, device="cpu"), new_floats(1, size)[0]
    positions = [tensor.contiguous() for tensor in (queries, supports, kernel_points)]
    kernels.assign_neighbors(*positions, table, extent, nearest, strengths, thread_count())
    floats = [pad_channels(x, LANES), pad_channels(weights, LANES)]
    floats += [tensor.contiguous() for tensor in gates or _NO_GATES]
    out = _Depthwise.apply(table, nearest, strengths, *floats)
    return functional.pad(out, [0, channels - out.shape[1]]) if channels % LANES else out


def _layer(tensors: tuple[Tensor, ...]) -> kernels.Layer:
    return kernels.Layer._make(tensor.detach().numpy() for tensor in tensors)


class _Depthwise(torch.autograd.Function):
    """Takes the fields of a `Layer`."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        layer = _layer(tensors)
        out = new_floats(len(layer.neighbors), layer.x.shape[1])
        kernels.sum_neighbors(layer, out, thread_count())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, threads = _layer(ctx.saved_tensors), thread_count()
        x, weights, logits, scale, shift = ctx.saved_tensors[3:]
        queries_each = -(-len(grad) // threads)
        grad_x = FeatureGradient(layer.neighbors, x, threads, queries_each)
        grad_logits = torch.empty_like(logits)
        by_thread = [tensor.new_zeros(threads, *tensor.shape) for tensor in (weights, scale, shift)]
        arrays = [tensor.numpy() for tensor in (grad_x.parts, grad_logits, *by_thread)]
        kernels.spread_gradients(
            layer, grad.contiguous(), queries_each, grad_x.shifts, kernels.Gradients._make(arrays)
        )
        grad_weights, grad_scale, grad_shift = (parts.sum(dim=0) for parts in by_thread)
        gradients = grad_x.total(*x.shape), grad_weights, grad_logits, grad_scale, grad_shift
        return None, None, None, *gradients
