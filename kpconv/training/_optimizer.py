"""One step of the weights."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kpconv.batch import IGNORED, Batch
from kpconv.errors import DataError, ModelError
from kpconv.inference._labelling import precision
from kpconv.nn import deformation_regularizer
from kpconv.tasks._task import Task
from kpconv.training._ranks import Ranks


class StepResult(NamedTuple):
    loss: float
    regularizer: float
    accuracy: float
    failed: float  # 1 if the loss or a gradient was not finite; the weights are then untouched


class Optimizer:
    def __init__(
        self, net: nn.Module, task: Task, device: torch.device, ranks: Ranks | None = None
    ) -> None:
        self._net, self._task, self._device = net, task, device
        self._ranks = ranks or Ranks(device)
        self._shared_net = self._ranks.wrap(net)
        self._class_weights = torch.ones(len(task.config.classes), device=device)
        self._parameters = list(net.parameters())  # Walking the modules at each step is slow.
        config = task.config
        groups = [
            {
                "params": [p for n, p in net.named_parameters() if (".offset_" in f".{n}") == slow],
                "rate_factor": config.deform_learning_factor if slow else 1.0,
            }
            for slow in (False, True)
        ]
        # The fused forms can skip a step on the device, so no step waits for a check.
        shared = {"lr": 0.0, "weight_decay": config.weight_decay, "fused": True}
        self.inner: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=config.momentum, **shared)  # type: ignore[arg-type]
            if config.optimizer == "sgd"
            else torch.optim.AdamW(groups, betas=(config.momentum, 0.999), **shared)  # type: ignore[arg-type]
        )

    def weigh_classes(self, counts: np.ndarray) -> None:
        weights = self._task.config.class_weights
        if weights == "inverse_sqrt":
            weights = np.sqrt(counts.sum() / np.where(counts > 0, counts, np.inf)).tolist()
        if isinstance(weights, list):
            self._class_weights = torch.tensor(weights, dtype=torch.float32, device=self._device)

    def step(self, batches: Sequence[Batch], learning_rate: float) -> StepResult:
        """The batches of all ranks count as one: the loss is the weighted mean over their labels.

        On a GPU nothing waits for a result until the whole step is queued.
        """
        config, class_weights = self._task.config, self._class_weights
        labels = torch.cat([self._task.targets(batch) for batch in batches])
        self._check_labels(labels)
        counted = labels != IGNORED
        totals = torch.stack([(class_weights[labels] * counted).sum(), counted.sum()])
        totals = self._ranks.total(totals).clamp(min=1e-12)

        self.inner.zero_grad()
        sums = torch.zeros(3, device=self._device)
        for number, batch in enumerate(batches, 1):
            exchanges = number == len(batches) or self._ranks.count == 1
            with contextlib.nullcontext() if exchanges else self._shared_net.no_sync():  # type: ignore[operator]
                sums += self._add_gradients(batch, totals, len(batches) * self._ranks.count)
        sums = self._ranks.total(sums)

        gradients = [p.grad for p in self._parameters if p.grad is not None]
        failed = (~(sums.sum() + nn.utils.get_total_norm(gradients)).isfinite()).float()
        nn.utils.clip_grad_value_(self._parameters, config.gradient_clip, foreach=True)
        for group in self.inner.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        self.inner.found_inf = failed  # type: ignore[attr-defined]
        self.inner.step()
        return StepResult(*torch.cat([sums, failed[None]]).tolist())

    def _add_gradients(self, batch: Batch, totals: Tensor, batches: int) -> Tensor:
        """Returns this batch's shares of the loss, the regulariser and the accuracy."""
        config, (total_weight, total_labels) = self._task.config, totals
        with precision(config, self._device):
            logits, targets = self._shared_net(batch), self._task.targets(batch)
        self._check_shape(logits, targets)
        loss = functional.cross_entropy(
            logits.float(), targets, self._class_weights, ignore_index=IGNORED, reduction="sum"
        )
        loss = loss / total_weight
        regularizer = deformation_regularizer(self._net) * (config.deform_power / batches)
        # The ranks' gradients are averaged, but these are shares of a sum.
        ((loss + regularizer) * self._ranks.count).backward()
        accuracy = (logits.argmax(dim=1) == targets).sum() / total_labels
        return torch.stack([loss, regularizer, accuracy]).detach()

    def _check_labels(self, labels: Tensor) -> None:
        classes = len(self._class_weights)
        if labels.is_cpu and len(wrong := labels[(labels < IGNORED) | (labels >= classes)]):
            raise DataError(
                f"A batch has the label {int(wrong[0])}, but labels run from 0 to {classes - 1}, "
                f"with {IGNORED} for ignored."
            )

    def _check_shape(self, logits: Tensor, targets: Tensor) -> None:
        wanted = (len(targets), len(self._class_weights))
        if logits.shape != wanted:
            raise ModelError(
                f"The network gave logits of shape {tuple(logits.shape)}, "
                f"but {self._task.config.task} needs {wanted} for this batch."
            )
