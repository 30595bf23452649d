"""The regulariser of deformable layers."""

import torch
from torch import Tensor, nn

from kpconv import ops
from kpconv.nn._kpconv import Deformation, KPConv

_REPULSION_EXTENTS = 1.2


def deformation_regularizer(net: nn.Module) -> Tensor:
    """What keeps the deformed kernels of `net`'s last forward pass on the points, and apart.

    Add it to the loss. It is zero for a network without deformable layers.
    """
    terms = [
        2 * _fit(layer.deformation, layer.extent) + _repulsion(layer.deformation, layer.extent)
        for layer in net.modules()
        if isinstance(layer, KPConv) and layer.deformation is not None
    ]
    return torch.stack(terms).sum() if terms else next(net.parameters()).new_zeros(())


def _fit(deformation: Deformation, extent: float) -> Tensor:
    kernel_points, queries, supports, neighbors = deformation
    nearest = ops.nearest_to_kernel(queries, supports, neighbors, kernel_points)  # (Q, K)
    padded = torch.cat([supports, supports.new_zeros(1, 3)])
    squared = (padded[nearest] - queries[:, None] - kernel_points).square().sum(dim=2)
    return (squared * (nearest < len(supports))).sum() / (max(squared.numel(), 1) * extent**2)


def _repulsion(deformation: Deformation, extent: float) -> Tensor:
    points = deformation.kernel_points / extent
    distances = torch.cdist(points, points.detach(), compute_mode="donot_use_mm_for_euclid_dist")
    others = 1 - torch.eye(points.shape[1], device=points.device)
    overlaps = ((distances - _REPULSION_EXTENTS).clamp(max=0).square() * others).sum(dim=2)
    has_neighbor = (deformation.neighbors < len(deformation.supports)).any(dim=1, keepdim=True)
    return (overlaps * has_neighbor).sum() / max(overlaps.numel(), 1)
