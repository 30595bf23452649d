"""The layers between the convolutions.

These are autograd functions, not registered ops: a step calls them a hundred times, and under
torch.compile the plain forms serve better.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from kpconv.ops.cpu import norm_kernels
from kpconv.ops.cpu.launcher import new_floats
from kpconv.ops.cpu.product import multiply
from kpconv.ops.cpu.simd import HALF

_ABSENT = torch.empty(0, 0, dtype=torch.float32, device="cpu")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, onto: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if onto is not None:
            ctx.mark_dirty(onto)
        return multiply(x, weight.T, onto, add=onto is not None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_onto) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            multiply(grad, weight) if wants_x else None,
            multiply(grad.T, x) if wants_weight else None,
            grad if wants_onto else None,
        )


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(x, weight, None)


def upsampled_linear(coarse: Tensor, nearest: Tensor, skip: Tensor, weight: Tensor) -> Tensor:
    # The coarse features are multiplied before they are upsampled, while they are a third as many.
    of_coarse, of_skip = weight.split([coarse.shape[1], skip.shape[1]], dim=1)
    upsampled = torch.ops.kpconv.upsample.default(linear(coarse, of_coarse), nearest)
    return _Linear.apply(skip, of_skip, upsampled)


def _normalize_into(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: nn.BatchNorm1d,
    training: bool,
    shortcut: Tensor,
    slope: float,
) -> Tensor:
    statistics = new_floats(3, x.shape[1])
    held = weight, bias, norm.running_mean, norm.running_var
    options = training, float(norm.momentum or 0), norm.eps, float(slope)
    norm_kernels.normalize(x, shortcut.contiguous(), *held, *options, statistics, out)
    return statistics


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        """Takes the arguments of `normalize`."""
        x, out, (*_, training, _, slope) = x.contiguous(), new_floats(*x.shape), arguments
        statistics = _normalize_into(out, x, *arguments)
        # Without an activation the output is not needed, and need not be kept alive.
        ctx.save_for_backward(x, x if slope == 1 else out, statistics)
        ctx.options = training, float(slope)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_parameters = new_floats(*grad.shape), grad.new_empty(2 * grad.shape[1])
        grad_shortcut = new_floats(*grad.shape) if ctx.needs_input_grad[5] else None
        norm_kernels.normalize_backward(
            grad.contiguous(),
            *ctx.saved_tensors,
            *ctx.options,
            grad_x,
            _ABSENT if grad_shortcut is None else grad_shortcut,
            grad_parameters,
        )
        grad_bias, grad_weight = grad_parameters.chunk(2)
        return grad_x, grad_weight, grad_bias, None, None, grad_shortcut, None


def normalize(x: Tensor, *arguments: Any) -> Tensor:
    if x.shape[1] % HALF:
        return NotImplemented
    *of_norm, shortcut, slope = arguments
    arguments = *of_norm, _ABSENT if shortcut is None else shortcut, slope
    if not torch.is_grad_enabled() and x.is_contiguous():
        _normalize_into(x, x, *arguments)
        return x
    return _Normalize.apply(x, *arguments)
