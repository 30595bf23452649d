"""The fused ops as torch knows them: schemas, shapes and gradients, for the CPU and the GPU alike.

Nothing but an op's inputs is kept for its backward pass.
"""

import importlib
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_POSITIONS = "Tensor queries, Tensor supports, Tensor neighbors, Tensor kernel_points"
_CONVOLUTION = (
    f"Tensor x, Tensor weights, {_POSITIONS}, Tensor? modulations, "
    "float extent, str influence, str aggregation"
)
_SCHEMAS = {
    "convolve": f"({_CONVOLUTION}) -> Tensor",
    # The gradients of x, of the weights, and of the kernel as (Q, K, 4): x, y, z and modulation.
    "convolve_backward": (
        f"(Tensor grad, bool wants_x, bool wants_kernel, {_CONVOLUTION})"
        " -> (Tensor, Tensor, Tensor)"
    ),
    "nearest_to_kernel": f"({_POSITIONS}) -> Tensor",
    "max_pool": "(Tensor x, Tensor pools) -> (Tensor, Tensor)",
    "upsample": "(Tensor x, Tensor nearest) -> Tensor",
    # `sources` says where each value came from: (Q, C) after pooling, (Q,) after upsampling.
    "send_back": "(Tensor grad, Tensor sources, SymInt rows) -> Tensor",
}


def uses_triton(tensor: Tensor) -> bool:
    """Triton's interpreter runs the GPU kernels on CPU tensors, which is how CI checks them."""
    return not tensor.is_cpu or os.environ.get("KPCONV_BACKEND") == "triton"


def _kernels(tensor: Tensor) -> ModuleType:
    return importlib.import_module(f"kpconv.ops.{'_triton' if uses_triton(tensor) else '_cpu'}")


def _define(name: str) -> None:
    # Not torch.library.custom_op, which imports dynamo: two seconds at every start.
    torch.library.define(f"kpconv::{name}", _SCHEMAS[name])
    torch.library.impl(
        f"kpconv::{name}",
        ("cpu", "cuda"),
        lambda first, *rest: getattr(_kernels(first), name)(first, *rest),
    )


for _name in _SCHEMAS:
    _define(_name)

nearest_to_kernel = torch.ops.kpconv.nearest_to_kernel.default
upsample = torch.ops.kpconv.upsample.default


def convolve(x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """Under autocast the features and weights are narrowed; positions stay float32."""
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        x = x.to(torch.get_autocast_dtype("cuda"))
    return torch.ops.kpconv.convolve.default(x, weights.to(x.dtype), *rest)


def max_pool(x: Tensor, pools: Tensor) -> Tensor:
    return torch.ops.kpconv.max_pool.default(x, pools)[0]


@torch.library.register_fake("kpconv::convolve")
def _(x: Tensor, weights: Tensor, queries: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(queries.shape[0], weights.shape[2])


@torch.library.register_fake("kpconv::convolve_backward")
def _(
    grad: Tensor, wants_x: bool, wants_kernel: bool, x: Tensor, weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape[0] if wants_x else 0, x.shape[1]),
        x.new_empty(weights.shape),
        x.new_empty(grad.shape[0] if wants_kernel else 0, weights.shape[0], 4, dtype=torch.float32),
    )


@torch.library.register_fake("kpconv::nearest_to_kernel")
def _(queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor) -> Tensor:
    return queries.new_empty(kernel_points.shape[:2], dtype=torch.int32)


@torch.library.register_fake("kpconv::max_pool")
def _(x: Tensor, pools: Tensor) -> tuple[Tensor, Tensor]:
    out = x.new_empty(pools.shape[0], x.shape[1])
    return out, torch.empty_like(out, dtype=torch.int32)


@torch.library.register_fake("kpconv::upsample")
def _(x: Tensor, nearest: Tensor) -> Tensor:
    return x.new_empty(nearest.shape[0], x.shape[1])


@torch.library.register_fake("kpconv::send_back")
def _(grad: Tensor, sources: Tensor, rows: int) -> Tensor:
    return grad.new_empty(rows, grad.shape[1])


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


@once_differentiable
def _convolution_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, _, _, _, _, wants_points, wants_modulations = ctx.needs_input_grad[:7]
    grad_x, grad_weights, grad_kernel = torch.ops.kpconv.convolve_backward.default(
        grad, wants_x, wants_points or wants_modulations, *ctx.saved_tensors, *ctx.options
    )
    return (
        grad_x if wants_x else None,
        grad_weights,
        *[None] * 3,
        grad_kernel[..., :3] if wants_points else None,
        grad_kernel[..., 3] if wants_modulations else None,
        *[None] * 3,
    )


def _save_sources(ctx: Any, inputs: tuple, output: Tensor | tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1] if isinstance(output, tuple) else inputs[1])
    ctx.rows = inputs[0].shape[0]
    ctx.set_materialize_grads(False)


@once_differentiable
def _send_back(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor, None]:
    return torch.ops.kpconv.send_back.default(grad, *ctx.saved_tensors, ctx.rows), None


torch.library.register_autograd(
    "kpconv::convolve", _convolution_gradients, setup_context=_save_inputs
)
torch.library.register_autograd("kpconv::max_pool", _send_back, setup_context=_save_sources)
torch.library.register_autograd("kpconv::upsample", _send_back, setup_context=_save_sources)
