"""The depthwise convolution of KPConvD and KPConvX."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from kpconv.ops.checks import check_positions, check_shape
from kpconv.ops.dispatch import Op, Random
from kpconv.ops.reference import GATE_NORM_EPSILON, gather, influence_at, squared_distances

CHANNELS_PER_GATE = 4


class Assignment(NamedTuple):
    """A table of neighbours with their kernel points. All the layers of a level can share it."""

    neighbors: Tensor  # (Q, H) indices, padded with Q
    nearest: Tensor  # (Q, H) each neighbour's nearest kernel point
    strengths: Tensor  # (Q, H) and its influence there; zero for padding


def assign_neighbors(
    points: Tensor, neighbors: Tensor, kernel_points: Tensor, extent: float
) -> Assignment:
    table = check_positions(points, points, neighbors)
    check_shape("kernel_points", kernel_points, "K", 3)
    arguments = points, table, kernel_points, float(extent)
    return Assignment(table, *ASSIGN(*arguments, features=[], positions=[points, kernel_points]))


def convolve_depthwise(
    x: Tensor, weights: Tensor, assignment: Assignment, *gates: Tensor
) -> Tensor:
    """Sums the features (N, C) of neighbours, times their nearest kernel point's weights (K, C).

    `gates` are nothing, or logits (N, K, C / 4) with a scale and a shift (K, C / 4). A weight is
    then multiplied by sigmoid(norm(logits) * scale + shift), the norm being over the last axis.
    """
    check_shape("weights", weights, "K", "C")
    kernel_size, channels = weights.shape
    check_shape("x", x, assignment.neighbors.shape[0], channels)
    for values, rows in zip(gates, [x.shape[:1], (), ()], strict=False):
        check_shape("the gates", values, *rows, kernel_size, channels // CHANNELS_PER_GATE)
    arguments = x, weights, assignment, *gates
    return DEPTHWISE(*arguments, features=[x, weights, *gates], positions=[assignment.strengths])


def _plain_assign(
    points: Tensor, neighbors: Tensor, kernel_points: Tensor, extent: float
) -> tuple[Tensor, Tensor]:
    squared, nearest = squared_distances(points, points, neighbors, kernel_points).min(dim=2)
    is_real = neighbors < points.shape[0]
    return nearest * is_real, influence_at(squared, extent, "linear") * is_real


def plain_depthwise(x: Tensor, weights: Tensor, assignment: Assignment, *gates: Tensor) -> Tensor:
    neighbors, nearest, strengths = assignment
    terms = gather(x, neighbors) * gather(weights, nearest)  # (Q, H, C)
    if gates:
        (logits, scale, shift), size = gates, gates[1].shape[1]
        logits = functional.layer_norm(logits, [size], eps=GATE_NORM_EPSILON)
        opened = (logits * scale + shift).sigmoid()
        chosen = opened.gather(1, nearest.long()[:, :, None].expand(-1, -1, size))  # (Q, H, C / 4)
        terms = (terms.unflatten(2, (size, CHANNELS_PER_GATE)) * chosen[..., None]).flatten(2)
    return (strengths.to(terms.dtype)[:, None] @ terms).squeeze(1)


def _positions(random: Random) -> tuple[Tensor, Tensor, Tensor, float]:
    return random.fixed(20, 3), random.table(20, 9, 20), random.fixed(43, 3), 0.4


def example_assignment(random: Random) -> Assignment:
    positions = _positions(random)
    return Assignment(positions[1], *_plain_assign(*positions))


def _examples(random: Random) -> list[tuple]:
    ungated = random.learnt(20, 16), random.learnt(43, 16), example_assignment(random)
    return [ungated, (*ungated, random.learnt(20, 43, 4), *random.learnt(2, 43, 4))]


ASSIGN = Op("assign_neighbors", _plain_assign, lambda random: [_positions(random)], ("cpu",))
DEPTHWISE = Op("convolve_depthwise", plain_depthwise, _examples, ("cpu",))
