"""The layers between the convolutions: products with weights, and batch norm."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kpconv.ops.checks import check_shape, check_table
from kpconv.ops.dispatch import Op, Random
from kpconv.ops.reference import add_and_activate, gather


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (N, C) times the transpose of weight (D, C)."""
    check_shape("features", x, "N", weight.shape[1])
    return LINEAR(x, weight, features=[x, weight])


def upsampled_linear(coarse: Tensor, upsamples: Tensor, skip: Tensor, weight: Tensor) -> Tensor:
    """`linear` of the upsampled `coarse` features, with `skip` beside them."""
    nearest = check_table("upsamples", upsamples, coarse.shape[0])[:, 0]
    return UPSAMPLED_LINEAR(coarse, nearest, skip, weight, features=[coarse, skip, weight])


def normalize(
    x: Tensor, norm: nn.BatchNorm1d | nn.SyncBatchNorm, shortcut: Tensor | None, slope: float
) -> Tensor:
    """Batch norm, plus the shortcut, through a leaky ReLU; a slope of 1 means none.

    Without gradients, `x` may be overwritten.
    """
    check_shape("features", x, "N", norm.num_features)
    if shortcut is not None:
        check_shape("shortcut", shortcut, *x.shape)
    training = norm.training
    if x.shape[0] <= 1:  # One point has no spread. A branch, so that torch.compile sees a constant.
        training = False
    features = [x, norm.weight, x if shortcut is None else shortcut]
    return NORMALIZE(x, norm.weight, norm.bias, norm, training, shortcut, slope, features=features)


def _plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight)


def _plain_upsampled(coarse: Tensor, nearest: Tensor, skip: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(torch.cat([gather(coarse, nearest), skip], dim=1), weight)


def _plain_normalize(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: nn.BatchNorm1d,
    training: bool,
    shortcut: Tensor | None,
    slope: float,
) -> Tensor:
    held = norm.running_mean, norm.running_var, weight, bias
    x = functional.batch_norm(x, *held, training, norm.momentum or 0, norm.eps)
    return add_and_activate(x, shortcut, slope)


def _norm_examples(random: Random) -> list[tuple]:
    x, shortcut = random.learnt(2, 70, 8)
    norm = nn.BatchNorm1d(8, device=x.device, dtype=x.dtype)
    return [(x, *random.learnt(2, 8), norm, mode, shortcut, 0.1) for mode in (True, False)]


LINEAR = Op("linear", _plain_linear, lambda r: [(r.learnt(20, 9), r.learnt(17, 9))], ("cpu",))
UPSAMPLED_LINEAR = Op(
    "upsampled_linear",
    _plain_upsampled,
    lambda r: [(r.learnt(6, 8), r.table(20, 1, 6)[:, 0], r.learnt(20, 4), r.learnt(5, 12))],
    ("cpu",),
)
NORMALIZE = Op("normalize", _plain_normalize, _norm_examples, ("cpu",))
