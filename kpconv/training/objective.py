"""What a run minimises: the task's loss, or the user's own."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kpconv.batch import IGNORED, Batch
from kpconv.config import Config
from kpconv.data.loader import Loader
from kpconv.errors import ModelError, SettingsError
from kpconv.nn.losses import CrossEntropy, OwnLoss, Terms
from kpconv.nn.networks import with_outputs_of
from kpconv.nn.outputs import find_logits
from kpconv.runtime import evaluating
from kpconv.specs import TO_CENTRE
from kpconv.tasks import task_for
from kpconv.tasks.task import Task
from kpconv.training.instances import CentreLoss
from kpconv.training.own_code import check_same_part, name_of

_log = logging.getLogger(__name__)

_OURS, _CENTRES = "classes", "centres"  # among the terms of a loss

LossFunction = Callable[[Any, Batch], Tensor | Terms]


class Objective(NamedTuple):
    own: LossFunction | None
    is_extra: bool  # whether it is added to the cross-entropy, and does not take its place


def _loss_of_network(net: nn.Module, task: Task) -> LossFunction | None:
    """A network's `loss(outputs, labels)`, as in KPConv-PyTorch; or its `loss(outputs, batch)`."""
    if not callable(method := getattr(net, "loss", None)):
        return None
    takes_batch = "batch" in inspect.signature(getattr(method, "forward", method)).parameters
    # torch's own losses leave out -100, unless they are told otherwise.
    ignored = getattr(method, "ignore_index", IGNORED)

    def loss(outputs: Any, batch: Batch) -> Tensor | Terms:
        if takes_batch:
            return method(outputs, batch)
        labels = task.targets(batch)
        is_of_one_class = (labels >= 0) & (labels < len(task.config.classes))
        return method(outputs, labels.where(is_of_one_class, ignored))

    loss.__name__ = f"{type(net).__name__}.loss"
    return loss


def choose_objective(
    net: nn.Module,
    config: Config,
    loss: LossFunction | None,
    extra_loss: LossFunction | None,
    resumed: Config | None,
) -> Objective:
    """`resumed` are the settings of the run that is continued."""
    if loss is None and (resumed is None or resumed.own_loss):
        loss = _loss_of_network(net, task_for(config))
    if loss is not None and extra_loss is not None:
        raise SettingsError(
            f"extra_loss is added to kpconv's loss, which {name_of(loss)} replaces. "
            "Return all the terms from one of the two."
        )
    objective = Objective(loss, False) if extra_loss is None else Objective(extra_loss, True)
    if resumed is not None:
        if (resumed.own_loss or "").startswith(f"{_OURS} + ") != objective.is_extra:
            raise ModelError(
                f"The run was trained {'without' if objective.is_extra else 'with'} an extra_loss. "
                "Continue it from Python with the loss that it had, or fine-tune from it."
            )
        check_same_part("own_loss", resumed, name_of(objective.own))
    return objective


def settings_with_loss(net: nn.Module, config: Config, objective: Objective) -> Config:
    """The settings as the run stores them. What could not work is refused before any work."""
    config, (loss, is_extra) = with_outputs_of(net, config), objective
    if loss is not None and not callable(loss):
        raise SettingsError(f"loss must be a function of (outputs, batch), not {loss!r}.")
    if (loss is None or is_extra) and (config.outputs or not config.classes):
        raise SettingsError(
            "A network without class scores needs a loss: ModelTrainer(net, config, loss=...)."
        )
    unused = config.heads.keys() - ({TO_CENTRE} if config.instance_sizes else set())
    if loss is None and unused:
        raise SettingsError(
            f"The head {min(unused)!r} would learn nothing without a loss. Give one, "
            "as in ModelTrainer(net, config, extra_loss=...)."
        )
    if loss is not None and not is_extra and config.instances:
        raise SettingsError("Your loss would replace that of the instances. Give it as extra_loss.")
    changes_ours = config.label_smoothing or config.focal_gamma or config.lovasz_weight
    if loss is not None and not is_extra and changes_ours:
        _log.warning("Your loss replaces label_smoothing, focal_gamma and lovasz_weight.")
    learnt = loss.parameters() if isinstance(loss, nn.Module) else ()
    if {parameter for parameter in learnt if parameter.requires_grad} - set(net.parameters()):
        raise SettingsError(
            "The loss has weights of its own, which would be neither trained nor saved. "
            "Make it a part of the network too, as in net.criterion = loss."
        )
    name = f"{_OURS} + {name_of(loss)}" if is_extra else name_of(loss)
    return config if name == config.own_loss else config.replace(own_loss=name)


def choose_loss(
    net: nn.Module, task: Task, loader: Loader, objective: Objective, device: torch.device
) -> CrossEntropy | OwnLoss:
    own, is_extra = objective
    if isinstance(own, nn.Module):
        own.to(device)
    if own is not None and not (is_extra or _gives_class_scores(net, task, loader, device)):
        return OwnLoss(own, None)
    ours = task.loss(task.target_counts(loader.clouds), device)
    centres = CentreLoss(task.config, device) if task.config.instances else None
    if own is None and centres is None:
        return ours

    def together(outputs: Any, batch: Batch) -> Terms:
        terms = {_OURS: ours.mean(outputs, batch)}
        terms |= {_CENTRES: centres(outputs, batch)} if centres else {}
        extra = {} if own is None else own(outputs, batch)
        extra = extra if isinstance(extra, dict) else {"extra": extra}
        if taken := terms.keys() & extra.keys():
            raise SettingsError(
                f"kpconv's own term is named {min(taken)!r}. Give yours another name."
            )
        return terms | extra

    return OwnLoss(together if own is None or is_extra else own, ours)


def _gives_class_scores(net: nn.Module, task: Task, loader: Loader, device: torch.device) -> bool:
    if task.config.outputs:
        return False
    batch = loader.sample().to(device)
    with evaluating(net):
        logits = find_logits(net(batch))
    return getattr(logits, "shape", None) == (len(task.targets(batch)), len(task.config.classes))
