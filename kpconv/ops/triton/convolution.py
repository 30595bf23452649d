"""The convolution on a GPU: sum the features at each kernel point, then one matrix product."""

from typing import Any

import torch
import triton
from torch import Tensor

from kpconv.ops.triton import convolution_kernels as kernels
from kpconv.ops.triton import launch

_SMALLEST_BLOCK = 16  # that tl.dot takes


def _table_blocks(kernel_points: Tensor) -> dict[str, Any]:
    return {
        "K": kernel_points.shape[-2],
        "BLOCK_K": max(triton.next_power_of_2(kernel_points.shape[-2]), _SMALLEST_BLOCK),
        "BLOCK_H": _SMALLEST_BLOCK,
        "num_warps": 1,
    }


class _Layer:
    """One call's arguments, as the kernels take them."""

    def __init__(
        self,
        x: Tensor,
        queries: Tensor,
        supports: Tensor,
        neighbors: Tensor,
        kernel_points: Tensor,
        modulations: Tensor | None,
        extent: float,
        influence: str,
        aggregation: str,
    ) -> None:
        self.tensors = x, queries, supports, neighbors, kernel_points, modulations
        self.numbers = len(supports), neighbors.shape[1], extent
        self.constants = {
            **_table_blocks(kernel_points),
            "C": x.shape[1],
            "BLOCK_C": min(max(triton.next_power_of_2(x.shape[1]), _SMALLEST_BLOCK), 64),
            "INFLUENCE": influence,
            "CLOSEST": aggregation == "closest",
            "DEFORMED": kernel_points.ndim == 3,
            "MODULATED": modulations is not None,
            # TF32 has more digits than 16-bit features do, but too few for float32 ones.
            "PRECISION": "ieee" if x.dtype == torch.float32 else "tf32",
        }

    def sums(self) -> Tensor:
        (x, queries, *_), constants = self.tensors, self.constants
        sums = x.new_empty(len(queries), constants["K"] * x.shape[1])
        grid = len(queries), triton.cdiv(x.shape[1], constants["BLOCK_C"])
        launch(kernels.sum_features, grid, *self.tensors, sums, *self.numbers, **constants)
        return sums


def convolve(x: Tensor, weights: Tensor, *geometry: Any) -> Tensor:
    return _Layer(x, *geometry).sums() @ weights.flatten(0, 1)


def convolve_backward(
    grad: Tensor, wants_x: bool, wants_kernel: bool, x: Tensor, weights: Tensor, *geometry: Any
) -> tuple[Tensor, Tensor, Tensor]:
    layer = _Layer(x, *geometry)
    grad_weights = (layer.sums().T @ grad).view(weights.shape)
    grad_x = x.new_zeros(len(x) if wants_x else 0, x.shape[1], dtype=torch.float32)
    grad_kernel = grad_x.new_empty(len(grad) if wants_kernel else 0, len(weights), 4)
    if wants_x or wants_kernel:
        gradients = grad @ weights.flatten(0, 1).T, grad_x, grad_kernel
        constants = {**layer.constants, "WANTS_X": wants_x, "WANTS_KERNEL": wants_kernel}
        arguments = *layer.tensors, *gradients, *layer.numbers
        launch(kernels.spread_gradients, (len(grad),), *arguments, **constants)
    return grad_x.to(x.dtype), grad_weights, grad_kernel


def nearest_to_kernel(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    nearest = queries.new_empty(kernel_points.shape[:2], dtype=torch.int32)
    arguments = (
        queries,
        supports,
        neighbors,
        kernel_points,
        nearest,
        len(supports),
        neighbors.shape[1],
    )
    launch(kernels.find_nearest, (len(queries),), *arguments, **_table_blocks(kernel_points))
    return nearest
