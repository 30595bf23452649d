"""The mathematics that the ops' reference twins share: the dense formulation of the paper.

The twins run on any device, in any precision. They are the oracle of the tests and the baseline of
the benchmarks, so they stay plain.
"""

import torch
from torch import Tensor
from torch.nn import functional

GAUSSIAN_WIDTH = 0.3  # the standard deviation, in extents
GATE_NORM_EPSILON = 1e-5


def add_and_activate(x: Tensor, shortcut: Tensor | None, slope: float) -> Tensor:
    x = x if shortcut is None else x + shortcut
    return x if slope == 1 else functional.leaky_relu(x, slope)


def gather(values: Tensor, table: Tensor) -> Tensor:
    """The rows of `values` that `table` names, and zeros for padding."""
    padded = torch.cat([values, values.new_zeros(1, values.shape[1])])
    return padded.index_select(0, table.flatten()).view(*table.shape, values.shape[1])


def squared_distances(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    relative = gather(supports, neighbors) - queries[:, None]  # (Q, H, 3)
    gaps = relative[:, :, None] - kernel_points.unsqueeze(-3)  # (Q, H, K, 3)
    return (gaps * gaps).sum(dim=3)


def influence_at(squared: Tensor, extent: float, influence: str) -> Tensor:
    if influence == "linear":
        # The floor gives a distance of zero the gradient zero instead of NaN.
        return (1 - squared.clamp(min=1e-30).sqrt() / extent).clamp(min=0)
    if influence == "gaussian":
        return torch.exp(squared / (-2 * (GAUSSIAN_WIDTH * extent) ** 2))
    return torch.ones_like(squared)
