"""What a run minimises: the task's loss, or the user's own."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kpconv.batch import IGNORED, Batch
from kpconv.config import Config
from kpconv.data.loader import Loader
from kpconv.errors import ModelError, SettingsError
from kpconv.nn.losses import CrossEntropy, OwnLoss
from kpconv.nn.networks import with_outputs_of
from kpconv.runtime import evaluating
from kpconv.tasks.task import Task

_log = logging.getLogger(__name__)

LossFunction = Callable[[Any, Batch], Tensor]


def loss_of_network(net: nn.Module, task: Task) -> LossFunction | None:
    """A network's `loss(outputs, labels)`, as in KPConv-PyTorch; or its `loss(outputs, batch)`."""
    if not callable(method := getattr(net, "loss", None)):
        return None
    takes_batch = "batch" in inspect.signature(getattr(method, "forward", method)).parameters
    # torch's own losses leave out -100, unless they are told otherwise.
    ignored = getattr(method, "ignore_index", IGNORED)

    def loss(outputs: Any, batch: Batch) -> Tensor:
        if takes_batch:
            return method(outputs, batch)
        labels = task.targets(batch)
        is_of_one_class = (labels >= 0) & (labels < len(task.config.classes))
        return method(outputs, labels.where(is_of_one_class, ignored))

    loss.__name__ = f"{type(net).__name__}.loss"
    return loss


def settings_with_loss(net: nn.Module, config: Config, loss: LossFunction | None) -> Config:
    """The settings as the run stores them. What could not work is refused before any work."""
    config = with_outputs_of(net, config)
    if loss is not None and not callable(loss):
        raise SettingsError(f"loss must be a function of (outputs, batch), not {loss!r}.")
    if loss is None and (config.outputs or not config.classes):
        raise SettingsError(
            "A network without class scores needs a loss: ModelTrainer(net, config, loss=...)."
        )
    if loss is not None and (config.label_smoothing or config.focal_gamma or config.lovasz_weight):
        _log.warning("Your loss replaces label_smoothing, focal_gamma and lovasz_weight.")
    learnt = loss.parameters() if isinstance(loss, nn.Module) else ()
    if {parameter for parameter in learnt if parameter.requires_grad} - set(net.parameters()):
        raise SettingsError(
            "The loss has weights of its own, which would be neither trained nor saved. "
            "Make it a part of the network too, as in net.criterion = loss."
        )
    name = None if loss is None else getattr(loss, "__name__", type(loss).__name__)
    return config if name == config.own_loss else config.replace(own_loss=name)


def choose_loss(
    net: nn.Module, task: Task, loader: Loader, own: LossFunction | None, device: torch.device
) -> CrossEntropy | OwnLoss:
    config = task.config
    if isinstance(own, nn.Module):
        own.to(device)
    if own is not None and (config.outputs or not _gives_class_scores(net, task, loader, device)):
        return OwnLoss(own, None)
    ours = task.loss(task.target_counts(loader.clouds), device)
    return ours if own is None else OwnLoss(own, ours)


def _gives_class_scores(net: nn.Module, task: Task, loader: Loader, device: torch.device) -> bool:
    batch = loader.sample().to(device)
    with evaluating(net):
        outputs = net(batch)
    return getattr(outputs, "shape", None) == (len(task.targets(batch)), len(task.config.classes))


def check_same_kind_of_loss(old: Config, new: Config) -> None:
    if old.own_loss and not new.own_loss:
        raise ModelError(
            f"The run was trained with a loss of your own, {old.own_loss}. Continue it from "
            "Python: ModelTrainer(net, config, run, loss=...)."
        )
    if new.own_loss and not old.own_loss:
        raise ModelError("The run was trained with kpconv's loss. Fine-tune from it instead.")
