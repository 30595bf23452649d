"""The blocks that an architecture names. Each maps features and their batch to new features."""

from typing import Any

import torch
from torch import Tensor, nn

from kpconv import ops
from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.nn import _pointnet
from kpconv.nn._depthwise import KPConvD, KPConvX
from kpconv.nn._kpconv import KPConv
from kpconv.nn._layers import NO_ACTIVATION, SLOPE, Projection, Rejoined, make_norm
from kpconv.ops._reference import add_and_activate

_EXPANSION = 4
_POINTNET_BLOCKS: dict[str, Any] = {
    "abstraction": _pointnet.SetAbstraction,
    "abstraction_msg": _pointnet.SetAbstraction,
    "global_abstraction": _pointnet.GlobalAbstraction,
    "propagation": _pointnet.Propagation,
}


class Unary(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, config: Config) -> None:
        super().__init__()
        self.project = Projection(in_channels, out_channels, config)

    def forward(self, x: Tensor | Rejoined, batch: Batch) -> Tensor:
        return self.project(x, None, SLOPE)


class Simple(nn.Module):
    """KPConv, norm, activation. A strided one answers at the points of the next level."""

    def __init__(
        self, name: str, in_channels: int, out_channels: int, level: int, config: Config
    ) -> None:
        super().__init__()
        self.level, self.strided = level, name.endswith("_strided")
        cell, deformable = config.cell_at(level), "_deformable" in name
        self.conv = KPConv(
            in_channels,
            out_channels,
            radius=config.conv_radius * cell,
            extent=config.extent * cell,
            kernel_size=config.kernel_size,
            influence=config.influence,
            aggregation=config.aggregation,
            fixed_kernel_points=config.fixed_kernel_points,
            deformable=deformable,
            modulated=deformable and config.modulated,
        )
        self.norm = make_norm(out_channels, config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        table = (batch.pools if self.strided else batch.neighbors)[self.level]
        queries, supports = batch.points[self.level + self.strided], batch.points[self.level]
        return self.norm(self.conv(x, queries, supports, table), None, SLOPE)


class Bottleneck(nn.Module):
    """The residual block: narrow to a quarter, convolve, widen, add the shortcut."""

    def __init__(
        self, name: str, in_channels: int, out_channels: int, level: int, config: Config
    ) -> None:
        super().__init__()
        inner = out_channels // 4
        self.narrow = Unary(in_channels, inner, config) if in_channels != inner else None
        self.convolve = Simple(name, inner, inner, level, config)
        self.widen = Projection(inner, out_channels, config)
        self.pool = MaxPool(level) if self.convolve.strided else None
        self.shortcut = (
            Projection(in_channels, out_channels, config) if in_channels != out_channels else None
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        narrowed = self.narrow(x, batch) if self.narrow else x
        convolved = self.convolve(narrowed, batch)
        x = self.pool(x, batch) if self.pool else x
        x = self.shortcut(x, None, NO_ACTIVATION) if self.shortcut else x
        return self.widen(convolved, x, SLOPE)


class Inverted(nn.Module):
    """The depthwise residual block: convolve, widen fourfold, narrow, add the shortcut."""

    def __init__(
        self, name: str, in_channels: int, out_channels: int, level: int, config: Config
    ) -> None:
        super().__init__()
        self.level = level
        self.skip_chance = 0.0  # that training leaves only the shortcut, for each crop
        layer = KPConvX if name == "kpconvx" else KPConvD
        self.conv = layer(in_channels, radius=config.conv_radius * config.cell_at(level))
        self.norm = make_norm(in_channels, config)
        self.widen = Unary(in_channels, _EXPANSION * in_channels, config)
        self.narrow = Projection(_EXPANSION * in_channels, out_channels, config)
        self.shortcut = (
            Projection(in_channels, out_channels, config) if in_channels != out_channels else None
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        convolved = self.conv(x, batch.points[self.level], batch.neighbors[self.level])
        wide = self.widen(self.norm(convolved, None, SLOPE), batch)
        x = self.shortcut(x, None, NO_ACTIVATION) if self.shortcut else x
        if not (self.training and self.skip_chance):
            return self.narrow(wide, x, SLOPE)
        lengths = batch.lengths[self.level]
        # Drawn on the CPU, whose random state a resumed run restores.
        kept = (torch.rand(len(lengths), 1) >= self.skip_chance) / (1 - self.skip_chance)
        kept = kept.to(x, non_blocking=True).repeat_interleave(lengths, 0, output_size=len(x))
        return add_and_activate(self.narrow(wide, None, NO_ACTIVATION) * kept, x, SLOPE)


class _AtLevel(nn.Module):
    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level


class MaxPool(_AtLevel):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return ops.max_pool(x, batch.pools[self.level])


class Upsample(_AtLevel):
    def forward(self, x: Tensor, batch: Batch, skip: Tensor) -> Rejoined:
        return Rejoined(x, batch.upsamples[self.level - 1], skip)


class GlobalAverage(_AtLevel):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        sums = batch.members(self.level).to(x.dtype) @ x
        return sums / batch.lengths[self.level].clamp(min=1)[:, None]


def make_block(
    name: str, in_channels: int, width: int, level: int, config: Config
) -> tuple[nn.Module, int]:
    """The block of that name, and how many channels it gives."""
    if name == "unary":
        return Unary(in_channels, width, config), width
    if name.startswith("simple"):
        return Simple(name, in_channels, width // 2, level, config), width // 2
    if name == "stem":
        return Simple(name, in_channels, width, level, config), width
    if name.startswith("resnetb"):
        return Bottleneck(name, in_channels, width, level, config), width
    if name in ("kpconvd", "kpconvx"):
        return Inverted(name, in_channels, width, level, config), width
    if name in _POINTNET_BLOCKS:
        block = _POINTNET_BLOCKS[name](name, in_channels, width, level, config)
        return block, block.out_channels
    kinds = {
        "max_pool": MaxPool,
        "cell_pool": MaxPool,
        "nearest_upsample": Upsample,
        "interpolate": _pointnet.Interpolate,
        "global_average": GlobalAverage,
    }
    return kinds[name](level), in_channels
