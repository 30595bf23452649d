"""The loss of the labels, and the regulariser of deformable layers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from kpconv import ops
from kpconv.batch import IGNORED, Batch
from kpconv.errors import DataError, ModelError
from kpconv.nn.convolutions import Deformation, KPConv

_REPULSION_EXTENTS = 1.2


@dataclass(frozen=True)
class CrossEntropy:
    """It gives sums, which the optimiser divides by the totals of all the batches of a step."""

    class_weights: Tensor
    targets: Callable[[Batch], Tensor]  # the label of each row of the logits

    def totals(self, batch: Batch) -> Tensor:
        """The weight of the batch's labels, and their number."""
        labels, classes = self.targets(batch), len(self.class_weights)
        if labels.is_cpu and len(wrong := labels[(labels < IGNORED) | (labels >= classes)]):
            raise DataError(
                f"A batch has the label {int(wrong[0])}, but labels run from 0 to {classes - 1}, "
                f"with {IGNORED} for ignored."
            )
        counted = labels != IGNORED
        return torch.stack([(self.class_weights[labels] * counted).sum(), counted.sum()])

    def sums(self, logits: Tensor, batch: Batch) -> Tensor:
        """The weighted loss, and the number of right answers."""
        labels = self.targets(batch)
        if logits.shape != (wanted := (len(labels), len(self.class_weights))):
            raise ModelError(
                f"The network gave logits of shape {tuple(logits.shape)}, "
                f"but the task needs {wanted} for this batch."
            )
        loss = functional.cross_entropy(
            logits.float(), labels, self.class_weights, ignore_index=IGNORED, reduction="sum"
        )
        return torch.stack([loss, (logits.argmax(dim=1) == labels).sum()])


def deformation_regularizer(net: nn.Module) -> Tensor:
    """Compute the term of the loss that keeps deformed kernel points near the data, and apart.

    Args:
        net: Any module, after a forward pass. Its deformable `KPConv` layers are used.

    Returns:
        A scalar to add to the loss; zero if there is no deformable layer.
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
