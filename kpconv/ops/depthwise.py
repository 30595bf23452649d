"""The depthwise convolution of KPConvD and KPConvX.

Its twins are what a device without kernels trains on, so they work in pieces of a bounded size.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kpconv.ops.checks import check_positions, check_shape
from kpconv.ops.dispatch import Op, Random
from kpconv.ops.reference import GATE_NORM_EPSILON, gather, influence_at

CHANNELS_PER_GATE = 4
_VALUES_AT_ONCE = {"cpu": 1 << 20}  # what a core's cache holds
_VALUES_ON_A_GPU = 1 << 24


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
    then multiplied by sigmoid(norm(logits) * scale + shift). The norm is over the last axis, unless
    its moments (N, K, 2) follow: the mean and the inverse of the deviation.
    """
    check_shape("weights", weights, "K", "C")
    (kernel_size, channels), count = weights.shape, assignment.neighbors.shape[0]
    check_shape("x", x, count, channels)
    each = kernel_size, channels // CHANNELS_PER_GATE
    for values, shape in zip(gates, [(count, *each), each, each, (count, kernel_size, 2)]):  # noqa: B905
        check_shape("the gates", values, *shape)
    arguments = x, weights, assignment, *gates
    return DEPTHWISE(*arguments, features=[x, weights, *gates], positions=[assignment.strengths])


def as_moments(variance: Tensor, mean: Tensor) -> Tensor:
    return torch.stack([mean, (variance + GATE_NORM_EPSILON).rsqrt()], dim=-1)


def own_moments(logits: Tensor) -> Tensor:
    """Over the last axis, in float32 at least."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    mean = wide.mean(dim=-1, keepdim=True)
    return as_moments((wide - mean).square().mean(dim=-1), mean.squeeze(-1))


def _pieces(count: int, values_each: int, device: torch.device) -> list[slice]:
    if torch.compiler.is_compiling():  # A traced graph serves any size, so it cannot loop.
        return [slice(None)]
    most = _VALUES_AT_ONCE.get(device.type, _VALUES_ON_A_GPU)
    step = max(most // max(values_each, 1), 1)
    return [slice(first, first + step) for first in range(0, max(count, 1), step)]


def _plain_assign(
    points: Tensor, neighbors: Tensor, kernel_points: Tensor, extent: float
) -> tuple[Tensor, Tensor]:
    offsets = gather(points, neighbors) - points[:, None]  # (Q, H, 3)
    flat, halves = offsets.flatten(0, 1), kernel_points.square().sum(dim=1, keepdim=True) / 2
    with torch.no_grad(), torch.autocast(points.device.type, enabled=False):
        # The nearest c to p has the largest c.p - |c|^2 / 2.
        found = [
            (kernel_points @ flat[rows].T - halves).max(dim=0).indices
            for rows in _pieces(flat.shape[0], len(kernel_points), points.device)
        ]
    nearest, is_real = torch.cat(found).view(neighbors.shape), neighbors < points.shape[0]
    squared = (offsets - gather(kernel_points, nearest)).square().sum(dim=2)
    return nearest * is_real, influence_at(squared, extent, "linear") * is_real


def plain_depthwise(x: Tensor, weights: Tensor, assignment: Assignment, *gates: Tensor) -> Tensor:
    neighbors, nearest, strengths = assignment
    factors = strengths[:, :, None]
    if gates:
        logits, scale, shift, *given = gates
        chosen = nearest.long()[:, :, None]
        logits = logits.gather(1, chosen.expand(-1, -1, scale.shape[1]))  # (Q, H, C / 4)
        moments = given[0].gather(1, chosen.expand(-1, -1, 2)) if given else own_moments(logits)
        normalized = (logits - moments[..., :1]) * moments[..., 1:]
        factors = factors * (normalized * gather(scale, nearest) + gather(shift, nearest)).sigmoid()
    # Padding has no strength, so any row serves for it.
    neighbors = neighbors * (neighbors < x.shape[0])
    add_up = _Sum.forward if torch.compiler.is_compiling() else _Sum.apply
    return add_up(x, weights, factors, neighbors, nearest).to(x.dtype)


def _take(values: Tensor, table: Tensor, groups: int) -> Tensor:
    """(Q, H, groups, C / groups)."""
    rows = values.index_select(0, table.flatten())
    return rows.view(*table.shape, groups, values.shape[1] // groups)


class _Sum(torch.autograd.Function):
    """Keeps only its inputs, where autograd would keep two tensors (Q, H, C) for every layer.

    `factors` is (Q, H, groups), and a group is a run of channels.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, weights: Tensor, factors: Tensor, neighbors: Tensor, nearest: Tensor
    ) -> Tensor:
        out, groups = x.new_zeros(()), factors.shape[2]
        for h in _pieces(neighbors.shape[1], x.numel(), x.device):
            terms = _take(x, neighbors[:, h], groups) * _take(weights, nearest[:, h], groups)
            out = out + (terms * factors[:, h, :, None]).sum(dim=1)
        return out.flatten(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, factors, neighbors, nearest = ctx.saved_tensors
        groups, of_factors = factors.shape[2], []
        of_x, of_weights = grad.new_zeros(x.shape), grad.new_zeros(weights.shape)
        grad = grad.unflatten(1, (groups, x.shape[1] // groups))[:, None]
        for h in _pieces(neighbors.shape[1], x.numel(), x.device):
            values, chosen = (
                _take(x, neighbors[:, h], groups),
                _take(weights, nearest[:, h], groups),
            )
            scaled = grad * factors[:, h, :, None]
            of_x = _add_rows(of_x, neighbors[:, h], scaled * chosen)
            of_weights = _add_rows(of_weights, nearest[:, h], scaled * values)
            if ctx.needs_input_grad[2]:
                of_factors.append((grad * values * chosen).sum(dim=3))
        return of_x, of_weights, torch.cat(of_factors, dim=1) if of_factors else None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        """The sum is linear in each of its three factors."""
        inputs = ctx.saved_tensors
        a, b, c = (_Sum.forward(*[*inputs[:n], tangents[n], *inputs[n + 1 :]]) for n in range(3))
        return a + b + c


def _add_rows(total: Tensor, table: Tensor, terms: Tensor) -> Tensor:
    return total.index_add(0, table.flatten().long(), terms.flatten(2).flatten(0, 1))


def _positions(random: Random) -> tuple[Tensor, Tensor, Tensor, float]:
    return random.fixed(20, 3), random.table(20, 9, 20), random.fixed(43, 3), 0.4


def example_assignment(random: Random) -> Assignment:
    positions = _positions(random)
    return Assignment(positions[1], *_plain_assign(*positions))


def _examples(random: Random) -> list[tuple]:
    ungated = random.features(20, 16), random.learnt(43, 16), example_assignment(random)
    gated = *ungated, random.features(20, 43, 4), *random.learnt(2, 43, 4)
    return [ungated, gated, (*gated, random.learnt(20, 43, 2))]


_FAMILIES = ("cpu", "triton")
ASSIGN = Op("assign_neighbors", _plain_assign, lambda random: [_positions(random)], _FAMILIES)
DEPTHWISE = Op("convolve_depthwise", plain_depthwise, _examples, _FAMILIES)
