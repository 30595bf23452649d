"""The loss of the labels, a user's own loss, and the regulariser of deformable layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kpconv import ops
from kpconv.batch import IGNORED, Batch
from kpconv.errors import DataError, ModelError
from kpconv.nn.convolutions import Deformation, KPConv
from kpconv.nn.outputs import as_float32, logits_of

_REPULSION_EXTENTS = 1.2

Terms = dict[str, Tensor]  # the named parts of a loss


@dataclass(frozen=True)
class CrossEntropy:
    """It gives sums, which the optimiser divides by the totals of all the batches of a step."""

    weights: Tensor  # (labels,)
    allowed: Tensor  # (labels, classes): a partial label allows several
    targets: Callable[[Batch], Tensor]  # the label of each row of the logits
    smoothing: float = 0
    focal_gamma: float = 0
    lovasz_weight: float = 0

    def totals(self, batch: Batch) -> Tensor:
        """The weight of the batch's labels, and their number."""
        labels, count = self.targets(batch), len(self.weights)
        if labels.is_cpu and len(wrong := labels[(labels < IGNORED) | (labels >= count)]):
            raise DataError(
                f"A batch has the label {int(wrong[0])}, but labels run from 0 to {count - 1}, "
                f"with {IGNORED} for ignored."
            )
        counted = labels != IGNORED
        return torch.stack([(self.weights[labels] * counted).sum(), counted.sum()])

    def sums(self, logits: Tensor, batch: Batch) -> Tensor:
        """The weighted loss, and the number of right answers.

        A point's loss is minus the log of the probability of all the classes that its label allows.
        """
        labels = self.targets(batch)
        if logits.shape != (wanted := (len(labels), self.allowed.shape[1])):
            raise ModelError(
                f"The network gave logits of shape {tuple(logits.shape)}, "
                f"but the task needs {wanted} for this batch."
            )
        # By class and then by point, which is several times faster than along short rows.
        every, counted = logits.float().T.contiguous(), labels != IGNORED
        allowed = every.masked_fill(~self.allowed.T[:, labels] & counted, -torch.inf)
        normalizer = every.logsumexp(dim=0)
        losses = normalizer - allowed.logsumexp(dim=0)
        if self.focal_gamma:  # The floor keeps the gradient finite where a point is certain.
            losses = losses * (1 - (-losses).exp()).clamp(min=1e-6) ** self.focal_gamma
        if self.smoothing:
            losses = torch.lerp(losses, normalizer - every.mean(dim=0), self.smoothing)
        if self.lovasz_weight:
            losses = losses + self.lovasz_weight * _lovasz((every - normalizer).exp(), labels)
        right = (allowed.amax(dim=0) == every.amax(dim=0)) & counted
        return torch.stack([(losses * (self.weights[labels] * counted)).sum(), right.sum()])

    def sums_and_terms(self, outputs: Any, batch: Batch) -> tuple[Tensor, Terms]:
        return self.sums(logits_of(outputs), batch), {}

    def mean(self, outputs: Any, batch: Batch) -> Tensor:
        """Over one batch."""
        return self.sums(logits_of(outputs), batch)[0] / self.totals(batch)[0].clamp(min=1e-12)


def _lovasz(probabilities: Tensor, labels: Tensor) -> Tensor:
    """A smooth 1 - IoU (Berman et al., 2018), as a mean over the classes that the batch has.

    `probabilities` is (classes, N). Ignored and partial labels have no error, so they sort last.
    """
    classes = torch.arange(len(probabilities), device=labels.device)[:, None]
    truth = (labels == classes).float()
    errors, order = ((truth - probabilities).abs() * truth.sum(dim=0)).sort(descending=True)
    truth = truth.gather(1, order)
    sizes = truth.sum(dim=1, keepdim=True)
    missed = 1 - (sizes - truth.cumsum(1)) / (sizes + (1 - truth).cumsum(1))
    steps = missed.diff(prepend=missed.new_zeros(len(missed), 1))
    return (errors * steps * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)


@dataclass(frozen=True)
class OwnLoss:
    """A user's function, behind the methods of `CrossEntropy`. Each batch counts alike."""

    function: Callable[[Any, Batch], Tensor | Terms]
    scores: CrossEntropy | None  # gives the accuracy; None if there are no class scores

    def totals(self, batch: Batch) -> Tensor:
        one = batch.features.new_ones(())
        return torch.stack([one, self.scores.totals(batch)[1] if self.scores else one])

    def sums_and_terms(self, outputs: Any, batch: Batch) -> tuple[Tensor, Terms]:
        given = self.function(as_float32(outputs), batch)
        # Sorted, since the ranks add theirs up by place.
        named = sorted(given.items()) if isinstance(given, dict) else []
        terms = {name: _one_number(value) for name, value in named}
        loss = torch.stack(list(terms.values())).sum() if terms else _one_number(given)
        right = loss.new_zeros(())
        if self.scores:
            right = self.scores.sums(logits_of(outputs).detach(), batch)[1]
        return torch.stack([loss, right.float()]), terms


def _one_number(loss: Any) -> Tensor:
    if not torch.is_tensor(loss) or loss.numel() != 1:
        given = tuple(loss.shape) if torch.is_tensor(loss) else type(loss).__name__
        raise ModelError(
            f"The loss must return a tensor of one number, or a dict of such, but gave {given}."
        )
    return loss.reshape(()).float()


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
