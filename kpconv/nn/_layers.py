"""Linear layers and norms, through the fastest back end."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from kpconv import ops
from kpconv.config import Config
from kpconv.ops import _dense
from kpconv.ops._reference import add_and_activate

SLOPE = 0.1
NO_ACTIVATION = 1.0


class Rejoined(NamedTuple):
    """Upsampled features beside a skip, not yet put together: a linear layer never needs to."""

    coarse: Tensor
    upsamples: Tensor
    skip: Tensor

    def joined(self) -> Tensor:
        return torch.cat([ops.upsample(self.coarse, self.upsamples), self.skip], dim=1)


class Linear(nn.Linear):
    def forward(self, x: Tensor | Rejoined) -> Tensor:
        if isinstance(x, Rejoined):
            out = _dense.upsampled_linear(*x, self.weight)
        else:
            out = _dense.linear(x, self.weight)
        return out if self.bias is None else out.add_(self.bias)


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor, shortcut: Tensor | None, slope: float) -> Tensor:  # type: ignore[override]
        return _dense.normalize(x, self, shortcut, slope)


class _Bias(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, shortcut: Tensor | None, slope: float) -> Tensor:
        return add_and_activate(x + self.bias, shortcut, slope)


def make_norm(channels: int, config: Config) -> nn.Module:
    """A layer that normalises, adds a shortcut if given, and activates, all in one pass."""
    if config.batch_norm:
        return _BatchNorm(channels, momentum=config.batch_norm_momentum)
    return _Bias(channels)


class Projection(nn.Module):
    """Linear, then norm."""

    def __init__(self, in_channels: int, out_channels: int, config: Config) -> None:
        super().__init__()
        self.linear = Linear(in_channels, out_channels, bias=False)
        self.norm = make_norm(out_channels, config)

    def forward(self, x: Tensor | Rejoined, shortcut: Tensor | None, slope: float) -> Tensor:
        return self.norm(self.linear(x), shortcut, slope)
