"""Kernel point convolution. Nothing but its inputs is kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kpconv.ops.checks import check_choice, check_positions, check_shape
from kpconv.ops.dispatch import Op, Random, register
from kpconv.ops.reference import gather, influence_at, squared_distances

INFLUENCES = ("linear", "gaussian", "constant")
AGGREGATIONS = ("sum", "closest")


def convolve(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    extent: float,
    influence: str = "linear",
    aggregation: str = "sum",
    modulations: Tensor | None = None,
) -> Tensor:
    """Convolve the features of supports with a kernel placed at each query.

    Positions and `extent` share one unit of length.

    Args:
        x: (S, C) features of the supports.
        weights: (K, C, D), a matrix for each kernel point.
        queries: (Q, 3) positions at which the result is wanted.
        supports: (S, 3) positions of the features.
        neighbors: (Q, H) int32 or int64 indices of each query's supports, padded with S.
        kernel_points: (K, 3) offsets from a query; or (Q, K, 3) for a deformed kernel, which
            ignores neighbours at `extent` or more from all its points.
        extent: How far the influence of a kernel point reaches.
        influence: How it falls with distance: "linear", "gaussian" or "constant".
        aggregation: "sum" lets a neighbour reach every kernel point; "closest", only its nearest.
        modulations: (Q, K) factors on each kernel point's sum.

    Returns:
        (Q, D): a sum over the neighbours, not a mean.

    Raises:
        ValueError: A shape, an index, the extent or a choice is not valid.
    """
    check_choice("influence", influence, INFLUENCES)
    check_choice("aggregation", aggregation, AGGREGATIONS)
    if not extent > 0:
        raise ValueError(f"extent must be positive, got {extent}")
    check_shape("weights", weights, "K", "C", "D")
    kernel_size, channels, _ = weights.shape
    table, deformed = check_positions(queries, supports, neighbors), kernel_points.ndim == 3
    check_shape("x", x, supports.shape[0], channels)
    check_shape("kernel_points", kernel_points, *queries.shape[:deformed], kernel_size, 3)
    if modulations is not None:
        check_shape("modulations", modulations, queries.shape[0], kernel_size)
    return CONVOLVE(
        *(x, weights, queries, supports, table, kernel_points, modulations),
        *(float(extent), influence, aggregation),
        features=[x, weights] if modulations is None else [x, weights, modulations],
        # The kernels do give a deformed kernel its gradient.
        positions=[queries, supports, kernel_points.detach() if deformed else kernel_points],
    )


def nearest_to_kernel(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    """Find the neighbour that is nearest to each point of each query's deformed kernel.

    Args:
        queries: (Q, 3) positions.
        supports: (S, 3) positions, in the same unit.
        neighbors: (Q, H) int32 or int64 indices of each query's supports, padded with S.
        kernel_points: (Q, K, 3) offsets from each query.

    Returns:
        (Q, K) int32 indices of supports; S for a query that has no neighbour.

    Raises:
        ValueError: A shape or an index is not valid.
    """
    table = check_positions(queries, supports, neighbors)
    check_shape("kernel_points", kernel_points, queries.shape[0], "K", 3)
    positions = [tensor.detach() for tensor in (queries, supports, kernel_points)]
    return NEAREST_TO_KERNEL(*positions[:2], table, positions[2], features=[], positions=positions)


def _plain_convolve(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    modulations: Tensor | None,
    extent: float,
    influence: str,
    aggregation: str,
) -> Tensor:
    squared = squared_distances(queries, supports, neighbors, kernel_points)  # (Q, H, K)
    strengths = influence_at(squared, extent, influence)
    if aggregation == "closest":
        ranks = torch.arange(squared.shape[2], device=x.device)
        strengths = strengths * (squared.argmin(dim=2, keepdim=True) == ranks)
    if kernel_points.ndim == 3:
        strengths = strengths * (squared.amin(dim=2, keepdim=True) < extent**2)
    sums = strengths.transpose(1, 2).to(x.dtype) @ gather(x, neighbors)  # (Q, K, C)
    if modulations is not None:
        sums = sums * modulations[:, :, None]
    return sums.flatten(1) @ weights.flatten(0, 1)


def _plain_nearest(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    squared = squared_distances(queries, supports, neighbors, kernel_points)
    real_only = squared.masked_fill((neighbors == supports.shape[0])[:, :, None], torch.inf)
    return neighbors.gather(1, real_only.argmin(dim=1)).int()


def _examples(random: Random) -> list[tuple]:
    inputs = [random.features(20, 8), random.features(15, 8, 8)]
    inputs += [random.fixed(3, 3), random.fixed(20, 3), random.table(3, 18, 20)]
    kernels = (random.fixed(15, 3), None), (random.learnt(3, 15, 3), random.learnt(3, 15))
    return [
        (*inputs, *kernel, 0.4, influence, aggregation)
        for kernel in kernels
        for influence in INFLUENCES
        for aggregation in AGGREGATIONS
    ]


def _backward_shapes(
    grad: Tensor, wants_x: bool, wants_kernel: bool, x: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the weights, and of the kernel: x, y, z and modulation."""
    return (
        x.new_empty(x.shape[0] if wants_x else 0, x.shape[1]),
        x.new_empty(weights.shape),
        x.new_empty(grad.shape[0] if wants_kernel else 0, weights.shape[0], 4, dtype=torch.float32),
    )


_POSITIONS = "Tensor queries, Tensor supports, Tensor neighbors, Tensor kernel_points"
_ARGUMENTS = (
    f"Tensor x, Tensor weights, {_POSITIONS}, Tensor? modulations, "
    "float extent, str influence, str aggregation"
)
_forward = register(
    "convolution",
    "convolve",
    f"({_ARGUMENTS}) -> Tensor",
    lambda x, weights, queries, *_: x.new_empty(queries.shape[0], weights.shape[2]),
)
_backward = register(
    "convolution",
    "convolve_backward",
    f"(Tensor grad, bool wants_x, bool wants_kernel, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward_shapes,
)
_nearest = register(
    "convolution",
    "nearest_to_kernel",
    f"({_POSITIONS}) -> Tensor",
    lambda queries, _, __, points: queries.new_empty(points.shape[:2], dtype=torch.int32),
)


def _fused_convolve(x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """Under autocast the features and weights are narrowed; positions stay float32."""
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        x = x.to(torch.get_autocast_dtype("cuda"))
    return _forward(x, weights.to(x.dtype), *rest)


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


@once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, _, _, _, _, wants_points, wants_modulations = ctx.needs_input_grad[:7]
    grad_x, grad_weights, grad_kernel = _backward(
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


torch.library.register_autograd(_forward, _gradients, setup_context=_save_inputs)

CONVOLVE = Op("convolve", _plain_convolve, _examples, ("cpu", "triton"), _fused_convolve)
NEAREST_TO_KERNEL = Op(
    "nearest_to_kernel",
    _plain_nearest,
    lambda r: [(r.fixed(6, 3), r.fixed(20, 3), r.table(6, 18, 20), r.fixed(6, 15, 3))],
    ("cpu", "triton"),
    _nearest,
)
