"""Losses."""

import torch
from torch import Tensor, nn

from kpconv import ops
from kpconv.nn._kpconv import Deformation, KPConv

_REPULSION_EXTENTS = 1.2


def lovasz_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """A smooth stand-in for 1 - mIoU over the classes present (Berman et al., CVPR 2018)."""
    classes = torch.arange(logits.shape[1], device=logits.device)[:, None]
    is_class = (targets == classes).float()  # (C, N)
    errors = (is_class - logits.softmax(dim=1).T).abs() * (targets >= 0)
    # The loss is linear in the errors, once each is weighed by what it costs after the worse ones.
    order = errors.detach().argsort(dim=1, descending=True, stable=True)
    in_class, sizes = is_class.gather(1, order), is_class.sum(dim=1, keepdim=True)
    ious = (sizes - in_class.cumsum(dim=1)) / (sizes + (1 - in_class).cumsum(dim=1))
    costs = -ious.diff(dim=1, prepend=torch.ones_like(sizes)) * (sizes > 0)
    weights = torch.empty_like(costs).scatter_(1, order, costs)
    return (errors * weights).sum() / (sizes > 0).sum().clamp(min=1)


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
