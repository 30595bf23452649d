"""The depthwise convolution of KPConvD and KPConvX."""

from torch import Tensor
from torch.nn import functional

from kpconv.ops.checks import check_positions, check_shape
from kpconv.ops.dispatch import Op, Random
from kpconv.ops.reference import GATE_NORM_EPSILON, gather, influence_at, squared_distances

CHANNELS_PER_GATE = 4


def convolve_depthwise(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    extent: float,
    *gates: Tensor,
) -> Tensor:
    """Sums the features (S, C) of neighbours, times their nearest kernel point's weights (K, C).

    `gates` are nothing, or logits (Q, K, C / 4) with a scale and a shift (K, C / 4). A weight is
    then multiplied by sigmoid(norm(logits) * scale + shift), the norm being over the last axis.
    """
    check_shape("weights", weights, "K", "C")
    kernel_size, channels = weights.shape
    table = check_positions(queries, supports, neighbors)
    check_shape("x", x, supports.shape[0], channels)
    check_shape("kernel_points", kernel_points, kernel_size, 3)
    for values, rows in zip(gates, [queries.shape[:1], (), ()], strict=False):
        check_shape("the gates", values, *rows, kernel_size, channels // CHANNELS_PER_GATE)
    return DEPTHWISE(
        *(x, weights, queries, supports, table, kernel_points, float(extent), *gates),
        features=[x, weights, *gates],
        positions=[queries, supports, kernel_points],
    )


def _plain_depthwise(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    extent: float,
    *gates: Tensor,
) -> Tensor:
    squared, nearest = squared_distances(queries, supports, neighbors, kernel_points).min(dim=2)
    terms = gather(x, neighbors) * gather(weights, nearest)  # (Q, H, C)
    if gates:
        (logits, scale, shift), size = gates, gates[1].shape[1]
        logits = functional.layer_norm(logits, [size], eps=GATE_NORM_EPSILON)
        opened = (logits * scale + shift).sigmoid()
        chosen = opened.gather(1, nearest[:, :, None].expand(-1, -1, size))  # (Q, H, C / 4)
        terms = (terms.unflatten(2, (size, CHANNELS_PER_GATE)) * chosen[..., None]).flatten(2)
    strengths = influence_at(squared, extent, "linear").to(terms.dtype)
    return (strengths[:, None] @ terms).squeeze(1)


def _examples(random: Random) -> list[tuple]:
    positions = random.fixed(6, 3), random.fixed(20, 3), random.table(6, 9, 20), random.fixed(43, 3)
    ungated = random.learnt(20, 16), random.learnt(43, 16), *positions, 0.4
    return [ungated, (*ungated, random.learnt(6, 43, 4), *random.learnt(2, 43, 4))]


DEPTHWISE = Op("convolve_depthwise", _plain_depthwise, _examples, ("cpu",))
