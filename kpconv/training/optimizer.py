"""One step of the weights."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.nn import deformation_regularizer
from kpconv.nn.losses import CrossEntropy, OwnLoss
from kpconv.runtime import autocast
from kpconv.settings import Training
from kpconv.training.muon import Muon
from kpconv.training.ranks import Ranks


class StepResult(NamedTuple):
    loss: float
    regularizer: float
    accuracy: float
    failed: float  # 1 if the loss or a gradient was not finite; the weights are then untouched


class Optimizer:
    def __init__(
        self,
        net: nn.Module,
        training: Training,
        loss: CrossEntropy | OwnLoss,
        device: torch.device,
        ranks: Ranks | None = None,
        retention: Callable[[Tensor, Batch], Tensor] | None = None,
    ) -> None:
        self._retention = retention
        self._net, self._training, self._loss, self._device = net, training, loss, device
        self._ranks = ranks or Ranks(device)
        self._shared_net = self._ranks.wrap(net)
        self._parameters = list(net.parameters())  # Walking the modules at each step is slow.
        for_muon = net if training.optimizer == "muon" else nn.Module()
        self._muon = Muon(for_muon, training.momentum, training.weight_decay)
        taken = set(self._muon.weights)
        rest = {f".{name}": p for name, p in net.named_parameters() if p not in taken}
        groups = [
            {
                "params": [p for name, p in rest.items() if (".offset_" in name) == slow],
                "rate_factor": training.deform_learning_factor if slow else 1.0,
            }
            for slow in (False, True)
        ]
        shared = {"lr": 0.0, "weight_decay": training.weight_decay, "fused": True}
        self._inner: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=training.momentum, **shared)  # type: ignore[arg-type]
            if training.optimizer == "sgd"
            else torch.optim.AdamW(groups, betas=(training.momentum, 0.999), **shared)  # type: ignore[arg-type]
        )

    def step(self, batches: Sequence[Batch], learning_rate: float) -> StepResult:
        """The batches of all ranks count as one: the loss is the weighted mean over their labels.

        On a GPU nothing waits for a result until every gradient is queued.
        """
        totals = torch.stack([self._loss.totals(batch) for batch in batches]).sum(dim=0)
        totals = self._ranks.total(totals).clamp(min=1e-12)

        self._inner.zero_grad()
        self._muon.zero_grad()
        sums = torch.zeros(3, device=self._device)
        for number, batch in enumerate(batches, 1):
            exchanges = number == len(batches) or self._ranks.count == 1
            with contextlib.nullcontext() if exchanges else self._shared_net.no_sync():  # type: ignore[operator]
                sums += self._add_gradients(batch, totals, len(batches) * self._ranks.count)
        sums = self._ranks.total(sums)

        gradients = [p.grad for p in self._parameters if p.grad is not None]
        failed = (~(sums.sum() + nn.utils.get_total_norm(gradients)).isfinite()).float()
        nn.utils.clip_grad_value_(self._parameters, self._training.gradient_clip)
        for group in self._inner.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        result = StepResult(*torch.cat([sums, failed[None]]).tolist())
        if not result.failed:
            self._inner.step()
            self._muon.move(learning_rate)
        return result

    def state(self) -> dict[str, Any]:
        return self._inner.state_dict() | {"muon": self._muon.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)
        if self._muon.weights:
            self._muon.load_state_dict(state["muon"])

    def _add_gradients(self, batch: Batch, totals: Tensor, batches: int) -> Tensor:
        """Returns this batch's shares of the loss, the regulariser and the accuracy."""
        with autocast(self._training.precision, self._device):
            outputs = self._shared_net(batch)
        loss, accuracy = self._loss.sums(outputs, batch) / totals
        regularizer = deformation_regularizer(self._net) * (self._training.deform_power / batches)
        if self._retention:
            regularizer = regularizer + self._retention(outputs, batch) / batches
        # DDP averages the ranks' gradients, but each rank holds a share of a sum.
        ((loss + regularizer) * self._ranks.count).backward()
        return torch.stack([loss, regularizer, accuracy]).detach()
