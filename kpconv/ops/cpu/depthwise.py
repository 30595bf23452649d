"""The fused depthwise convolution. Of a query's gates, only those in use are ever computed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from kpconv.ops.cpu import depthwise_kernels as kernels
from kpconv.ops.cpu.feature_gradient import FeatureGradient
from kpconv.ops.cpu.gates import Gates
from kpconv.ops.cpu.launcher import as_table, new_floats, pad_channels, thread_count
from kpconv.ops.cpu.simd import LANES
from kpconv.ops.depthwise import Assignment


def assign_neighbors(
    points: Tensor, neighbors: Tensor, kernel_points: Tensor, extent: float
) -> tuple[Tensor, Tensor]:
    table, entries = as_table(neighbors), neighbors.numel()
    nearest, strengths = new_floats(2, entries + kernels.BLOCK)
    nearest = nearest.view(torch.int32)
    positions = points.contiguous(), kernel_points.contiguous()
    kernels.assign_neighbors(*positions, table, extent, nearest, strengths, thread_count())
    return nearest[:entries].view(table.shape), strengths[:entries].view(table.shape)


def as_arrays(assignment: Assignment) -> kernels.Entries:
    neighbors, nearest, strengths = assignment
    tensors = as_table(neighbors), as_table(nearest), strengths.detach().contiguous()
    return kernels.Entries._make(tensor.numpy() for tensor in tensors)


def convolve_depthwise(
    x: Tensor, weights: Tensor, assignment: Assignment, *gates: Tensor
) -> Tensor:
    channels = x.shape[1]
    if gates and channels % LANES:  # Padding would enter the gates' norm.
        return NotImplemented
    if len(gates) == 3:
        gates = *gates, x.new_empty(0, len(weights), 2)
    floats = [pad_channels(x, LANES), pad_channels(weights, LANES)]
    out = _Depthwise.apply(as_arrays(assignment), *floats, *(gate.contiguous() for gate in gates))
    return functional.pad(out, [0, channels - out.shape[1]]) if channels % LANES else out


def _gates(tensors: Sequence[Tensor]) -> Gates | None:
    """None makes numba leave the gates out of the kernel, which then compiles sooner."""
    return Gates._make(tensor.detach().numpy() for tensor in tensors) if tensors else None


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, entries: kernels.Entries, x: Tensor, weights: Tensor, *gates: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weights, *gates)
        ctx.entries, out = entries, new_floats(*x.shape)
        kernels.sum_neighbors(entries, x, weights, _gates(gates), out, thread_count())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, *gates), threads = ctx.saved_tensors, thread_count()
        queries_each = -(-len(grad) // threads)
        grad_x = FeatureGradient(ctx.entries.neighbors, x, threads, queries_each)
        grad_logits = [torch.empty_like(logits) for logits in gates[:1]]
        grad_moments = [torch.zeros_like(moments) for moments in gates[3:]]
        by_thread = [tensor.new_zeros(threads, *tensor.shape) for tensor in (weights, *gates[1:3])]
        grad_gates = _gates(grad_logits + by_thread[1:] + grad_moments)
        kernels.spread_gradients(
            *(ctx.entries, x, weights, _gates(gates), grad.contiguous(), queries_each),
            *(grad_x.shifts, grad_x.parts, by_thread[0], grad_gates),
        )
        grad_weights, *grad_affine = (parts.sum(dim=0) for parts in by_thread)
        return None, grad_x.total(*x.shape), grad_weights, *grad_logits, *grad_affine, *grad_moments
