"""The ops in plain torch: the dense formulation of the paper, for any device and precision.

It is the oracle of the tests and the baseline of the benchmarks, so it stays plain.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

GAUSSIAN_WIDTH = 0.3  # the standard deviation, in extents
CHANNELS_PER_GATE = 4
GATE_NORM_EPSILON = 1e-5


class Gates(NamedTuple):
    """A gate is sigmoid(norm(logits) * scale + shift), the norm being over the last axis."""

    logits: Tensor  # (Q, K, C / 4)
    scale: Tensor  # (K, C / 4)
    shift: Tensor


def convolve(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    modulations: Tensor | None,
    extent: float,
    influence: str,
    aggregation: str,
) -> Tensor:
    squared = _squared_distances(queries, supports, neighbors, kernel_points)  # (Q, H, K)
    strengths = _influence(squared, extent, influence)
    if aggregation == "closest":
        ranks = torch.arange(squared.shape[2], device=x.device)
        strengths = strengths * (squared.argmin(dim=2, keepdim=True) == ranks)
    if kernel_points.ndim == 3:
        strengths = strengths * (squared.amin(dim=2, keepdim=True) < extent**2)
    sums = strengths.transpose(1, 2).to(x.dtype) @ _gather(x, neighbors)  # (Q, K, C)
    if modulations is not None:
        sums = sums * modulations[:, :, None]
    return sums.flatten(1) @ weights.flatten(0, 1)


def convolve_depthwise(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    extent: float,
    gates: Gates | None,
) -> Tensor:
    squared, nearest = _squared_distances(queries, supports, neighbors, kernel_points).min(dim=2)
    terms = _gather(x, neighbors) * _gather(weights, nearest)  # (Q, H, C)
    if gates is not None:
        logits, size = gates.logits, gates.scale.shape[1]
        logits = functional.layer_norm(logits, [size], eps=GATE_NORM_EPSILON)
        opened = (logits * gates.scale + gates.shift).sigmoid()
        chosen = opened.gather(1, nearest[:, :, None].expand(-1, -1, size))  # (Q, H, C / 4)
        terms = (terms.unflatten(2, (size, CHANNELS_PER_GATE)) * chosen[..., None]).flatten(2)
    strengths = _influence(squared, extent, "linear").to(terms.dtype)
    return (strengths[:, None] @ terms).squeeze(1)


def nearest_to_kernel(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    squared = _squared_distances(queries, supports, neighbors, kernel_points)
    real_only = squared.masked_fill((neighbors == supports.shape[0])[:, :, None], torch.inf)
    return neighbors.gather(1, real_only.argmin(dim=1)).int()


def max_pool(x: Tensor, pools: Tensor) -> Tensor:
    return _gather(x, pools).max(dim=1).values


def upsample(x: Tensor, nearest: Tensor) -> Tensor:
    return _gather(x, nearest)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight)


def upsampled_linear(coarse: Tensor, nearest: Tensor, skip: Tensor, weight: Tensor) -> Tensor:
    return linear(torch.cat([upsample(coarse, nearest), skip], dim=1), weight)


def normalize(
    x: Tensor, norm: nn.BatchNorm1d, training: bool, shortcut: Tensor | None, slope: float
) -> Tensor:
    held = norm.running_mean, norm.running_var, norm.weight, norm.bias
    x = functional.batch_norm(x, *held, training, norm.momentum or 0, norm.eps)
    return add_and_activate(x, shortcut, slope)


def add_and_activate(x: Tensor, shortcut: Tensor | None, slope: float) -> Tensor:
    x = x if shortcut is None else x + shortcut
    return x if slope == 1 else functional.leaky_relu(x, slope)


def _gather(values: Tensor, table: Tensor) -> Tensor:
    """The rows of `values` that `table` names, and zeros for padding."""
    padded = torch.cat([values, values.new_zeros(1, values.shape[1])])
    return padded.index_select(0, table.flatten()).view(*table.shape, values.shape[1])


def _squared_distances(
    queries: Tensor, supports: Tensor, neighbors: Tensor, kernel_points: Tensor
) -> Tensor:
    relative = _gather(supports, neighbors) - queries[:, None]  # (Q, H, 3)
    gaps = relative[:, :, None] - kernel_points.unsqueeze(-3)  # (Q, H, K, 3)
    return (gaps * gaps).sum(dim=3)


def _influence(squared: Tensor, extent: float, influence: str) -> Tensor:
    if influence == "linear":
        # The floor gives a distance of zero the gradient zero instead of NaN.
        return (1 - squared.clamp(min=1e-30).sqrt() / extent).clamp(min=0)
    if influence == "gaussian":
        return torch.exp(squared / (-2 * (GAUSSIAN_WIDTH * extent) ** 2))
    return torch.ones_like(squared)
