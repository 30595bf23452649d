"""Linear layers and norms, through the fastest back end."""

from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from kpconv import ops
from kpconv.ops import dense
from kpconv.ops.reference import add_and_activate
from kpconv.settings import Architecture
from kpconv.specs import BlockSpec

SLOPE = 0.1
NO_ACTIVATION = 1.0


class Upsampled(NamedTuple):
    """Coarse features and a skip, before they are joined. A linear layer is faster on the parts."""

    coarse: Tensor
    upsamples: Tensor
    skip: Tensor

    def joined(self) -> Tensor:
        return torch.cat([ops.upsample(self.coarse, self.upsamples), self.skip], dim=1)


class Linear(nn.Linear):
    def forward(self, x: Tensor | Upsampled) -> Tensor:
        if isinstance(x, Upsampled):
            out = dense.upsampled_linear(*x, self.weight)
        else:
            out = dense.linear(x, self.weight)
        return out if self.bias is None else out.add_(self.bias)


class BatchNorm(nn.BatchNorm1d):
    def forward(
        self, x: Tensor, shortcut: Tensor | None = None, slope: float = NO_ACTIVATION
    ) -> Tensor:
        return dense.normalize(x, self, shortcut, slope)

    def folded(self) -> tuple[Tensor, Tensor]:
        """What it does in evaluation, as a scale and a shift."""
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale


class _Bias(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(
        self, x: Tensor, shortcut: Tensor | None = None, slope: float = NO_ACTIVATION
    ) -> Tensor:
        return add_and_activate(x + self.bias, shortcut, slope)

    def folded(self) -> tuple[Tensor, Tensor]:
        return torch.ones_like(self.bias), self.bias


class Norms(NamedTuple):
    """Makes layers that normalise, add a shortcut if given, and activate, all in one pass."""

    batch_norm: bool  # or else only a bias
    momentum: float

    def __call__(self, channels: int) -> BatchNorm | _Bias:
        return BatchNorm(channels, momentum=self.momentum) if self.batch_norm else _Bias(channels)


def normalize(norm: nn.Module, x: Tensor, shortcut: Tensor | None, slope: float) -> Tensor:
    """Through a layer from `Norms`, or whatever has taken its place, such as a SyncBatchNorm."""
    if isinstance(norm, BatchNorm | _Bias):
        return norm(x, shortcut, slope)
    if isinstance(norm, nn.SyncBatchNorm) and not (norm.training and _has_other_ranks()):
        return dense.normalize(x, norm, shortcut, slope)  # torch's refuses a level of one point.
    return add_and_activate(norm(x), shortcut, slope)


def _has_other_ranks() -> bool:
    is_joined = distributed.is_available() and distributed.is_initialized()
    return is_joined and distributed.get_world_size() > 1


class Projection(nn.Module):
    """Linear, then norm."""

    def __init__(self, in_channels: int, out_channels: int, norms: Norms) -> None:
        super().__init__()
        self.linear = Linear(in_channels, out_channels, bias=False)
        self.norm = norms(out_channels)

    def forward(
        self, x: Tensor | Upsampled, shortcut: Tensor | None = None, slope: float = NO_ACTIVATION
    ) -> Tensor:
        return normalize(self.norm, self.linear(x), shortcut, slope)


class Block(nn.Module):
    """One entry of an architecture: `forward(x, batch)` maps a level's features to new ones.

    A subclass makes its layers in `build`. The network constructs it, with these arguments.

    Args:
        spec: Its place in the pyramid.
        in_channels: C, of the features (N, C) that it gets.
        width: The channels that a block at its level has.
        settings: The network's.

    Attributes:
        level: The index of its input's level in the lists of a `Batch`.
        out_channels: Of the features that it returns: `width`, unless `build` sets another.
    """

    takes_upsampled = False  # whether `forward` accepts an `Upsampled` as it is

    def __init__(
        self, spec: BlockSpec, in_channels: int, width: int, settings: Architecture
    ) -> None:
        super().__init__()
        self.spec, self.level, self.out_channels = spec, spec.level, width
        self.norms = Norms(settings.batch_norm, settings.batch_norm_momentum)
        self.build(in_channels, width, settings)

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        """Make the layers. The default is for a block with no weights, which keeps its channels.

        Args:
            in_channels: As for the class.
            width: As for the class.
            settings: As for the class. `settings.cell_at(self.level)` is the size of its cells.
        """
        self.out_channels = in_channels
