"""The depthwise kernel point convolutions, KPConvD and KPConvX (Thomas et al., CVPR 2024)."""

import math

import torch
from torch import Tensor, nn

from kpconv.geometry._kernel_points import shell_points
from kpconv.nn._kpconv import check_positive
from kpconv.nn._layers import SLOPE, Linear
from kpconv.ops._depthwise import convolve_depthwise
from kpconv.ops._reference import CHANNELS_PER_GATE, Gates


class KPConvD(nn.Module):
    """Convolves each channel alone: a neighbour is weighed by the nearest of 43 kernel points.

    `radius` is that of the neighbour search. There is no bias.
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

    def forward(self, x: Tensor, points: Tensor, neighbors: Tensor) -> Tensor:
        """x (N, C) at points (N, 3), and a table (N, H) padded with N, give (N, C)."""
        geometry = points, points, neighbors, self.kernel_points, self.radius
        return convolve_depthwise(x, self.weights, *geometry, self._gates(x))

    def _gates(self, x: Tensor) -> Gates | None:
        return None

    def extra_repr(self) -> str:
        return f"{self.weights.shape[1]}, radius={self.radius:g}"


class KPConvX(KPConvD):
    """KPConvD whose weights each point gates by its own features. Four channels share a gate.

    The gates are normalised within each point, where the authors' norm spans the whole batch.
    """

    def __init__(self, channels: int, *, radius: float) -> None:
        super().__init__(channels, radius=radius)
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

    def _gates(self, x: Tensor) -> Gates:
        logits = self.gate_logits(x).unflatten(1, self.gate_scale.shape)
        return Gates(logits, self.gate_scale, self.gate_shift)
