"""One step of the weights."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.errors import SettingsError
from kpconv.nn import deformation_regularizer
from kpconv.nn.losses import CrossEntropy, OwnLoss, Terms
from kpconv.runtime import autocast
from kpconv.settings import Training
from kpconv.training.muon import Muon
from kpconv.training.own_code import storable_state
from kpconv.training.ranks import Ranks


class StepResult(NamedTuple):
    loss: float
    regularizer: float
    accuracy: float
    failed: float  # 1 if the loss or a gradient was not finite; the weights are then untouched
    terms: dict[str, float]  # the named parts of the loss
    learning_rate: float  # that the first group of weights was moved with


class Optimizer:
    def __init__(
        self,
        net: nn.Module,
        training: Training,
        loss: CrossEntropy | OwnLoss,
        device: torch.device,
        ranks: Ranks | None = None,
        retention: Callable[[Any, Batch], Tensor] | None = None,
        own: torch.optim.Optimizer | None = None,
    ) -> None:
        self._retention, self._is_own = retention, own is not None
        self._net, self._training, self._loss, self._device = net, training, loss, device
        self._ranks = ranks or Ranks(device)
        self._shared_net = self._ranks.wrap(net)
        self._parameters = list(net.parameters())  # Walking the modules at each step is slow.
        for_muon = net if training.optimizer == "muon" and own is None else nn.Module()
        self._muon = Muon(for_muon, training.momentum, training.weight_decay)
        self._inner = own or _optimizer_for(net, set(self._muon.weights), training)

    def step(self, batches: Sequence[Batch], learning_rate: float) -> StepResult:
        """The batches of all ranks count as one: the loss is the weighted mean over their labels.

        On a GPU nothing waits for a result until every gradient is queued.
        """
        totals = torch.stack([self._loss.totals(batch) for batch in batches]).sum(dim=0)
        totals = self._ranks.total(totals).clamp(min=1e-12)

        for parameter in self._parameters:
            parameter.grad = None
        sums, terms = torch.zeros(3, device=self._device), Terms()
        for number, batch in enumerate(batches, 1):
            exchanges = number == len(batches) or self._ranks.count == 1
            with contextlib.nullcontext() if exchanges else self._shared_net.no_sync():  # type: ignore[operator]
                sums += self._add_gradients(batch, totals, len(batches) * self._ranks.count, terms)
        sums = self._ranks.total(torch.cat([sums, *terms.values()]))

        gradients = [p.grad for p in self._parameters if p.grad is not None]
        failed = (~(sums.sum() + nn.utils.get_total_norm(gradients)).isfinite()).float()
        nn.utils.clip_grad_value_(self._parameters, self._training.gradient_clip)
        loss, regularizer, accuracy, *parts, has_failed = torch.cat([sums, failed[None]]).tolist()
        rate = 0 if has_failed else self._move(learning_rate)
        named = dict(zip(terms, parts, strict=True))
        return StepResult(loss, regularizer, accuracy, has_failed, named, rate)

    def _move(self, learning_rate: float) -> float:
        """The rates of the user's optimiser are its highest, and the schedule scales them."""
        groups, share = self._inner.param_groups, learning_rate / self._training.learning_rate
        highest = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = (
                group["lr"] * share if self._is_own else learning_rate * group["rate_factor"]
            )
        self._inner.step()
        used = float(groups[0]["lr"])
        for group, rate in zip(groups, highest, strict=True):
            group["lr"] = rate
        self._muon.move(learning_rate)
        return used

    def state(self) -> dict[str, Any]:
        if self._is_own:
            return storable_state(self._inner)
        return self._inner.state_dict() | {"muon": self._muon.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)
        if self._muon.weights:
            self._muon.load_state_dict(state["muon"])

    def _add_gradients(self, batch: Batch, totals: Tensor, batches: int, terms: Terms) -> Tensor:
        """Returns this batch's shares of the loss, the regulariser and the accuracy.

        Its shares of the loss's named parts are added to `terms`.
        """
        with autocast(self._training.precision, self._device):
            outputs = self._shared_net(batch)
        sums, parts = self._loss.sums_and_terms(outputs, batch)
        loss, accuracy = sums / totals
        for name, part in parts.items():
            terms[name] = terms.get(name, 0) + part.detach() / totals[:1]
        regularizer = deformation_regularizer(self._net) * (self._training.deform_power / batches)
        if self._retention:
            regularizer = regularizer + self._retention(outputs, batch) / batches
        # DDP averages the ranks' gradients, but each rank holds a share of a sum.
        ((loss + regularizer) * self._ranks.count).backward()
        return torch.stack([loss, regularizer, accuracy]).detach()


def _optimizer_for(net: nn.Module, taken: set[Tensor], training: Training) -> torch.optim.Optimizer:
    """For the weights that Muon has not `taken`."""
    rest = {f".{name}": p for name, p in net.named_parameters() if p not in taken}
    groups = [
        {
            "params": [p for name, p in rest.items() if (".offset_" in name) == slow],
            "rate_factor": training.deform_learning_factor if slow else 1.0,
        }
        for slow in (False, True)
    ]
    shared: dict[str, Any] = {"lr": 0.0, "weight_decay": training.weight_decay, "fused": True}
    if training.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=training.momentum, **shared)
    return torch.optim.AdamW(groups, betas=(training.momentum, 0.999), **shared)


def sgd_state(net: nn.Module, training: Training, momentum: dict[str, Tensor]) -> dict[str, Any]:
    """What `Optimizer.restore` takes, from the momentum of weights by their names."""
    sgd = _optimizer_for(net, set(), training)
    for name, weight in net.named_parameters():
        sgd.state[weight]["momentum_buffer"] = momentum.get(name, torch.zeros_like(weight))
    return sgd.state_dict()


def check_own_optimizer(optimizer: object, net: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise SettingsError(
            "optimizer must be one of torch's, made for the network, as in "
            f"torch.optim.RAdam(net.parameters()); not {optimizer!r}."
        )
    if {p for group in optimizer.param_groups for p in group["params"]} - set(net.parameters()):
        raise SettingsError(
            "The optimizer has weights that are not the network's, and would not be saved. "
            "Make it from the parameters of the network that is trained."
        )
