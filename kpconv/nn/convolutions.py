"""The kernel point convolutions: KPConv (Thomas et al., 2019), KPConvD and KPConvX (2024)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kpconv import geometry, ops
from kpconv.batch import members_of
from kpconv.geometry.kernels import shell_points
from kpconv.nn.layers import SLOPE, Linear
from kpconv.ops.checks import check_choice
from kpconv.ops.convolution import AGGREGATIONS, INFLUENCES
from kpconv.ops.depthwise import (
    CHANNELS_PER_GATE,
    Assignment,
    as_moments,
    assign_neighbors,
    convolve_depthwise,
)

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

    Args:
        in_channels: C, the features of a support.
        out_channels: D, the features of a query. There is no bias.
        radius: Of the kernel, in the unit of the points. It should be that of the neighbour search;
            a deformable layer needs a wider search, so that its points have somewhere to go.
        extent: How far a kernel point's influence reaches, in that unit. By default 0.48 radii.
        kernel_size: K, the number of kernel points.
        influence: How it falls with distance: "linear", "gaussian" or "constant".
        aggregation: "sum" lets a neighbour reach every kernel point; "closest", only its nearest.
        fixed_kernel_points: "center", "verticals" or "none", as in `geometry.kernel_points`.
        deformable: Whether the layer learns to shift its kernel points for each query.
        modulated: Whether a deformable layer also learns to scale each kernel point.

    Attributes:
        weights: (K, C, D).
        kernel_points: (K, 3) offsets from a query.
        deformation: The shifted kernels of the last forward pass, or None.

    Raises:
        ValueError: A size is not positive, or a choice is not valid.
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
        """Convolve.

        Args:
            x: (S, C) features of the supports.
            queries: (Q, 3) positions at which the result is wanted.
            supports: (S, 3) positions of the features.
            neighbors: (Q, H) indices of each query's supports, padded with S.

        Returns:
            (Q, D) features.

        Raises:
            ValueError: A shape or an index is not valid.
        """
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
    """The standard kernel, jittered and turned about z, so that each layer samples elsewhere."""
    points = torch.tensor(geometry.kernel_points(size, fixed), dtype=torch.get_default_dtype())
    angle = 2 * math.pi * float(torch.rand((), device="cpu"))
    cos, sin = math.cos(angle), math.sin(angle)
    turn = points.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return (points + _KERNEL_NOISE * torch.randn_like(points)) @ turn


class KPConvD(nn.Module):
    """Convolves each channel alone: a neighbour is weighed by the nearest of 43 kernel points.

    Args:
        channels: C, of both the input and the output. There is no bias.
        radius: That of the neighbour search, in the unit of the points.

    Attributes:
        weights: (43, C).
        kernel_points: (43, 3) offsets from a point.

    Raises:
        ValueError: A size is not positive.
    """

    kernel_points: Tensor

    def __init__(self, channels: int, *, radius: float) -> None:
        super().__init__()
        check_positive(channels=channels, radius=radius)
        points = torch.tensor(shell_points(), dtype=torch.get_default_dtype())
        self.register_buffer("kernel_points", radius * points)
        bound = 1 / math.sqrt(channels)
        self.weights = nn.Parameter(torch.empty(len(points), channels).uniform_(-bound, bound))
        self.radius = radius

    def forward(
        self, x: Tensor, points: Tensor, neighbors: Tensor, lengths: Tensor | None = None
    ) -> Tensor:
        """Convolve.

        Args:
            x: (N, C) features.
            points: (N, 3) positions.
            neighbors: (N, H) indices of each point's neighbours, padded with N.
            lengths: (B,) the number of points of each stacked item; by default there is one. Only
                gates that are normalised by item read it.

        Returns:
            (N, C) features.

        Raises:
            ValueError: A shape or an index is not valid.
        """
        return self._convolve(x, self._assign(points, neighbors), lengths)

    def _assign(self, points: Tensor, neighbors: Tensor) -> Assignment:
        return assign_neighbors(points, neighbors, self.kernel_points, self.radius)

    def _convolve(self, x: Tensor, assignment: Assignment, lengths: Tensor | None) -> Tensor:
        return convolve_depthwise(x, self.weights, assignment, *self._gates(x, lengths))

    def _gates(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, ...]:
        return ()

    def extra_repr(self) -> str:
        return f"{self.weights.shape[1]}, radius={self.radius:g}"


class KPConvX(KPConvD):
    """KPConvD whose weights each point gates by its own features. It is called as KPConvD is.

    Args:
        channels: C, a multiple of 4, since four channels share a gate.
        radius: That of the neighbour search, in the unit of the points.
        gate_norm: What a kernel point's gates are normalised over. "item" is the paper's form: all
            the points of an item. "point" is each point alone, which then cannot open or close a
            kernel point as a whole.

    Raises:
        ValueError: A size is not positive, or `channels` is not a multiple of 4.
    """

    def __init__(self, channels: int, *, radius: float, gate_norm: str = "point") -> None:
        super().__init__(channels, radius=radius)
        check_choice("gate_norm", gate_norm, ("point", "item"))
        self._is_by_item = gate_norm == "item"
        if channels % CHANNELS_PER_GATE:
            raise ValueError(f"channels must be a multiple of {CHANNELS_PER_GATE}, got {channels}")
        shape = len(self.kernel_points), channels // CHANNELS_PER_GATE
        self.gate_logits = nn.Sequential(
            Linear(channels, channels),
            nn.LeakyReLU(SLOPE, inplace=True),
            Linear(channels, math.prod(shape), bias=False),
        )
        self.gate_scale = nn.Parameter(torch.ones(shape))
        self.gate_shift = nn.Parameter(torch.zeros(shape))

    def _gates(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, ...]:
        logits = self.gate_logits(x).unflatten(1, self.gate_scale.shape)
        gates = logits, self.gate_scale, self.gate_shift
        return (*gates, _item_moments(logits, lengths)) if self._is_by_item else gates


def _item_moments(logits: Tensor, lengths: Tensor | None) -> Tensor:
    """(N, K, 2): for each point, the moments of each kernel point's logits over its whole item."""
    flat = logits.flatten(1).to(torch.promote_types(logits.dtype, torch.float32))
    count = flat.shape[0]
    members = flat.new_ones(1, count) if lengths is None else members_of(lengths, count).to(flat)
    shares = members / members.sum(dim=1, keepdim=True).clamp(min=1)
    with torch.autocast(flat.device.type, enabled=False):
        mean, square = (
            (shares @ values).unflatten(1, logits.shape[1:]).mean(dim=2)
            for values in (flat, flat * flat)
        )
        moments = as_moments((square - mean * mean).clamp(min=0), mean)
        return (members.T @ moments.flatten(1)).unflatten(1, moments.shape[1:])
