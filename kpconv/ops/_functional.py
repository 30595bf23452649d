"""The front door: checks the arguments once, then hands them to a back end."""

import torch
from torch import Tensor

from kpconv.ops import _reference
from kpconv.ops._backend import backend_for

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
    """Kernel point convolution of the features `x` (S, C) of `supports` (S, 3): (Q, D).

    `weights` is (K, C, D), `queries` (Q, 3) and `neighbors` (Q, H). `kernel_points` is (K, 3), or
    (Q, K, 3) for a deformed kernel, which ignores neighbours at `extent` or more from all its
    points. `modulations` (Q, K) scales each kernel point's sum. The result is a sum over the
    neighbours, not a mean.
    """
    check_choice("influence", influence, INFLUENCES)
    check_choice("aggregation", aggregation, AGGREGATIONS)
    if not extent > 0:
        raise ValueError(f"extent must be positive, got {extent}")
    check_shape("weights", weights, "K", "C", "D")
    kernel_size, channels, _ = weights.shape
    check_shape("supports", supports, "S", 3)
    check_shape("queries", queries, "Q", 3)
    check_shape("x", x, supports.shape[0], channels)
    check_shape("neighbors", neighbors, queries.shape[0], "H")
    deformed = kernel_points.ndim == 3
    check_shape("kernel_points", kernel_points, *queries.shape[:deformed], kernel_size, 3)
    if modulations is not None:
        check_shape("modulations", modulations, queries.shape[0], kernel_size)

    features = [x, weights] if modulations is None else [x, weights, modulations]
    backend = backend_for(features, [queries, supports, kernel_points])
    fixed_positions = [queries, supports] if deformed else [queries, supports, kernel_points]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in fixed_positions):
        backend = _reference  # The fused kernels have no gradient for these.
    table = check_table("neighbors", neighbors, x.shape[0])
    options = float(extent), influence, aggregation
    return backend.convolve(
        x, weights, queries, supports, table, kernel_points, modulations, *options
    )


def nearest_to_kernel(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    """The nearest neighbour, or padding, of each point of each kernel (Q, K, 3): (Q, K)."""
    check_shape("supports", supports, "S", 3)
    check_shape("queries", queries, "Q", 3)
    check_shape("neighbors", neighbors, queries.shape[0], "H")
    check_shape("kernel_points", kernel_points, queries.shape[0], "K", 3)
    table = check_table("neighbors", neighbors, supports.shape[0])
    return backend_for([], [queries, supports, kernel_points]).nearest_to_kernel(
        queries.detach(), supports.detach(), table, kernel_points.detach()
    )


def max_pool(x: Tensor, pools: Tensor) -> Tensor:
    """The maximum of `x` (S, C) over each row of `pools` (Q, H): (Q, C). Padding counts as zero."""
    check_shape("x", x, "S", "C")
    return backend_for([x]).max_pool(x, check_table("pools", pools, x.shape[0]))


def upsample(x: Tensor, upsamples: Tensor) -> Tensor:
    """The row of `x` (S, C) that the first column of `upsamples` (Q, H) names: (Q, C)."""
    check_shape("x", x, "S", "C")
    return backend_for([x]).upsample(x, check_table("upsamples", upsamples, x.shape[0])[:, 0])


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A letter in `shape` stands for any size."""
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        wanted_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({wanted_shape}), got {tuple(tensor.shape)}")


def check_table(name: str, table: Tensor, supports: int) -> Tensor:
    check_shape(name, table, "Q", "H")
    if table.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {table.dtype}")
    if table.shape[1] == 0:
        return table.new_full((table.shape[0], 1), supports)
    # On a GPU the look would stall the step, and a traced tensor has no values.
    if table.is_cpu and not torch.compiler.is_compiling() and table.numel():
        low, high = (int(bound) for bound in table.aminmax())
        if low < 0 or high > supports:
            raise ValueError(
                f"{name} holds the index {low if low < 0 else high}, but with {supports} supports "
                f"indices run from 0 to {supports}, the last being padding"
            )
    return table
