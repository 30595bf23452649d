"""The kernel point convolution layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kpconv import geometry, ops
from kpconv.ops._functional import AGGREGATIONS, INFLUENCES, check_choice

_EXTENT_IN_RADII = 0.48
_KERNEL_NOISE = 0.01


class Deformation(NamedTuple):
    """What a deformable layer did in its last forward pass."""

    kernel_points: Tensor  # (Q, K, 3), about each query
    queries: Tensor
    supports: Tensor
    neighbors: Tensor


class KPConv(nn.Module):
    """Convolves the features of points with weights carried by a few points in a ball.

    `radius` sizes the kernel, and should be that of the neighbour search; a deformable layer
    needs a wider search, so that its points have somewhere to go. `extent` is how far a kernel
    point's influence reaches, 0.48 radii by default. There is no bias.
    """

    kernel_points: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        radius: float,
        extent: float | None = None,
        kernel_size: int = 15,
        influence: str = "linear",
        aggregation: str = "sum",
        fixed_kernel_points: str = "center",
        deformable: bool = False,
        modulated: bool = False,
    ) -> None:
        super().__init__()
        self.radius = radius
        self.extent = _EXTENT_IN_RADII * radius if extent is None else extent
        check_positive(
            in_channels=in_channels, out_channels=out_channels, radius=radius, extent=self.extent
        )
        check_choice("influence", influence, INFLUENCES)
        check_choice("aggregation", aggregation, AGGREGATIONS)
        if modulated and not deformable:
            raise ValueError("modulated=True needs deformable=True")
        self.influence, self.aggregation, self.modulated = influence, aggregation, modulated

        self.register_buffer(
            "kernel_points", radius * _own_kernel(kernel_size, fixed_kernel_points)
        )
        bound = 1 / math.sqrt(in_channels * out_channels)
        self.weights = nn.Parameter(
            torch.empty(kernel_size, in_channels, out_channels).uniform_(-bound, bound)
        )
        self.deformation: Deformation | None = None
        self.offset_conv: KPConv | None = None
        if deformable:
            offsets = (4 if modulated else 3) * kernel_size
            self.offset_bias = nn.Parameter(torch.zeros(offsets))
            self.offset_conv = KPConv(
                in_channels,
                offsets,
                radius=radius,
                extent=extent,
                kernel_size=kernel_size,
                influence=influence,
                aggregation=aggregation,
                fixed_kernel_points=fixed_kernel_points,
            )

    def forward(self, x: Tensor, queries: Tensor, supports: Tensor, neighbors: Tensor) -> Tensor:
        """x (S, C) at supports (S, 3), and a table (Q, H) padded with S, give (Q, D) at queries."""
        kernel_points, modulations = self.kernel_points, None
        if self.offset_conv is not None:
            size = len(kernel_points)
            offsets = self.offset_conv(x, queries, supports, neighbors) + self.offset_bias
            shifts = offsets[:, : 3 * size].unflatten(1, (size, 3))
            kernel_points = kernel_points + shifts * self.extent
            if self.modulated:
                modulations = 2 * offsets[:, 3 * size :].sigmoid()
            self.deformation = Deformation(kernel_points, queries, supports, neighbors)
        return ops.convolve(
            x,
            self.weights,
            queries,
            supports,
            neighbors,
            kernel_points,
            self.extent,
            self.influence,
            self.aggregation,
            modulations,
        )

    def extra_repr(self) -> str:
        kernel_size, in_channels, out_channels = self.weights.shape
        return f"{in_channels}, {out_channels}, radius={self.radius:g}, kernel_size={kernel_size}"

    def __getstate__(self) -> dict[str, Any]:
        # A tensor in the middle of a graph cannot be copied or pickled.
        return {**super().__getstate__(), "deformation": None}


def check_positive(**sizes: float) -> None:
    for name, value in sizes.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive, got {value}")


def _own_kernel(size: int, fixed: str) -> Tensor:
    """The standard kernel, shaken and turned about z, so that no two layers share a blind spot."""
    points = torch.tensor(geometry.kernel_points(size, fixed), dtype=torch.get_default_dtype())
    angle = 2 * math.pi * float(torch.rand((), device="cpu"))
    cos, sin = math.cos(angle), math.sin(angle)
    turn = points.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return (points + _KERNEL_NOISE * torch.randn_like(points)) @ turn
