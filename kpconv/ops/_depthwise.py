"""The front door of the depthwise convolution: fused on the CPU, and plain torch elsewhere."""

from torch import Tensor

from kpconv.ops import _reference
from kpconv.ops._backend import cpu_backend_for
from kpconv.ops._functional import check_shape, check_table
from kpconv.ops._reference import CHANNELS_PER_GATE, Gates


def convolve_depthwise(
    x: Tensor,
    weights: Tensor,
    queries: Tensor,
    supports: Tensor,
    neighbors: Tensor,
    kernel_points: Tensor,
    extent: float,
    gates: Gates | None = None,
) -> Tensor:
    """Sums the features (S, C) of neighbours, times their nearest kernel point's weights (K, C)."""
    check_shape("weights", weights, "K", "C")
    kernel_size, channels = weights.shape
    check_shape("supports", supports, "S", 3)
    check_shape("queries", queries, "Q", 3)
    check_shape("x", x, supports.shape[0], channels)
    check_shape("neighbors", neighbors, queries.shape[0], "H")
    check_shape("kernel_points", kernel_points, kernel_size, 3)
    if gates is not None:
        shape = kernel_size, channels // CHANNELS_PER_GATE
        check_shape("the gates' logits", gates.logits, queries.shape[0], *shape)
        check_shape("the gates' scale", gates.scale, *shape)
        check_shape("the gates' shift", gates.shift, *shape)

    positions = queries, supports, kernel_points
    backend = cpu_backend_for("depthwise", x, weights, *positions, *(gates or ()))
    if any(tensor.requires_grad for tensor in positions):
        backend = _reference  # The fused kernels have no gradient for these.
    table = check_table("neighbors", neighbors, x.shape[0])
    return backend.convolve_depthwise(
        x, weights, queries, supports, table, kernel_points, float(extent), gates
    )
