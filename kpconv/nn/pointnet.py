"""The blocks of PointNet++ (Qi et al., NeurIPS 2017)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kpconv import ops
from kpconv.batch import Batch
from kpconv.nn.layers import Block, Norms, Projection
from kpconv.settings import Architecture

_RELU = 0.0  # as a slope
_SUMMARY_WIDTHS = (256, 512, 1024)


class _SharedMLP(nn.ModuleList):
    def __init__(self, widths: Sequence[int], norms: Norms) -> None:
        super().__init__(Projection(*pair, norms) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, None, _RELU)
        return x


class SetAbstraction(Block):
    """For each ball around a point of the next level: an MLP on its members, then the maximum."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.radius = settings.conv_radius * settings.cell_at(self.level)
        widths = [int(width * ball.scale) for ball in self.spec.balls]
        self.mlps = nn.ModuleList(
            _SharedMLP([in_channels + 3, w, w, 2 * w], self.norms) for w in widths
        )
        self.out_channels = 2 * sum(widths)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        points, centres = batch.points[self.level], batch.points[self.level + 1]
        tables = batch.pools[self.level].split([ball.members for ball in self.spec.balls], dim=1)
        maxima = []
        for ball, mlp, table in zip(self.spec.balls, self.mlps, tables, strict=True):
            offsets = (points[table.long()] - centres[:, None]) / (ball.scale * self.radius)
            members = ops.upsample(x, table.reshape(-1, 1))
            members = mlp(torch.cat([offsets.flatten(0, 1).to(members), members], dim=1))
            rows = torch.arange(members.shape[0], dtype=torch.int32, device=x.device)
            maxima.append(ops.max_pool(members, rows.view(-1, ball.members)))
        return torch.cat(maxima, dim=1)


class GlobalAbstraction(Block):
    """Set abstraction with each item as one group."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.mlp = _SharedMLP([in_channels + 3, *_SUMMARY_WIDTHS], self.norms)
        self.out_channels = _SUMMARY_WIDTHS[-1]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.mlp(torch.cat([batch.points[self.level].to(x), x], dim=1))
        # After a ReLU, the zeros that stand for other items' points never win.
        return (batch.members(self.level)[:, :, None] * x).amax(dim=1)


class Interpolate(Block):
    """The three nearest coarse points, weighed by their inverse squared distances."""

    def forward(self, x: Tensor, batch: Batch, skip: Tensor) -> Tensor:
        coarse, table = batch.points[self.level], batch.upsamples[self.level - 1]
        is_real = table < coarse.shape[0]
        gaps = coarse[table.long() * is_real] - batch.points[self.level - 1][:, None]
        weights = is_real / (gaps * gaps).sum(dim=2).clamp(min=1e-12)
        weights = (weights / weights.sum(dim=1, keepdim=True)).to(x)
        nearest = ops.upsample(x, table.reshape(-1, 1)).view(-1, table.shape[1], x.shape[1])
        return torch.cat([(nearest * weights[:, :, None]).sum(dim=1), skip], dim=1)


class Propagation(Block):
    """The MLP that follows an interpolation. At width 32 it has the authors' sizes."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        shares = {0: (4, 4, 4), 1: (8, 4)}.get(self.level, (8, 8))
        self.mlp = _SharedMLP([in_channels, *(settings.width * s for s in shares)], self.norms)
        self.out_channels = settings.width * shares[-1]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mlp(x)
