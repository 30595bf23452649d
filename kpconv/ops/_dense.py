"""The front door of the layers between the convolutions."""

from torch import Tensor, nn

from kpconv.ops._backend import cpu_backend_for
from kpconv.ops._functional import check_shape, check_table


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (N, C) times the transpose of weight (D, C)."""
    check_shape("features", x, "N", weight.shape[1])
    return cpu_backend_for("dense", x, weight).linear(x, weight)


def upsampled_linear(coarse: Tensor, upsamples: Tensor, skip: Tensor, weight: Tensor) -> Tensor:
    """`linear` of the upsampled `coarse` features, with `skip` beside them."""
    nearest = check_table("upsamples", upsamples, coarse.shape[0])[:, 0]
    return cpu_backend_for("dense", coarse, skip, weight).upsampled_linear(
        coarse, nearest, skip, weight
    )


def normalize(x: Tensor, norm: nn.BatchNorm1d, shortcut: Tensor | None, slope: float) -> Tensor:
    """Batch norm, plus the shortcut, through a leaky ReLU; a slope of 1 means none.

    Without gradients, `x` may be overwritten.
    """
    check_shape("features", x, "N", norm.num_features)
    if shortcut is not None:
        check_shape("shortcut", shortcut, *x.shape)
    training = norm.training and x.shape[0] > 1  # One point has no spread of its own.
    backend = cpu_backend_for("dense", x, norm.weight, x if shortcut is None else shortcut)
    return backend.normalize(x, norm, training, shortcut, slope)
