"""Starts a new run from a trained model: the settings and the weights that carry over."""

import logging
from typing import Any

import numpy as np
from torch import Tensor, nn

from kpconv.config import INPUT, NETWORK, Config, head_rows, settings_that_shape
from kpconv.datasets.registry import dataset_for
from kpconv.errors import ModelError
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import fitting_weights
from kpconv.nn.networks import LAST_LAYER
from kpconv.specs import overlay

_log = logging.getLogger(__name__)

_SIMILAR_CELLS = 3  # the largest ratio of cell sizes at which data counts as similar


def inherited_settings(
    old: Config, recipe: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Defaults under which the old weights fit: their network and, on similar data, their input."""
    layers = old.model_dump(include=settings_that_shape(NETWORK) - {"architecture"})
    defaults = overlay({"task": old.task, **recipe}, layers)
    if (defaults | given)["task"] != old.task:
        return defaults
    defaults["architecture"] = old.architecture
    new = Config(**overlay(defaults, given))
    ratio = dataset_for(new).propose(new).cell_size / old.cell_size
    similar = 1 / _SIMILAR_CELLS <= ratio <= _SIMILAR_CELLS
    return old.model_dump(include=settings_that_shape(INPUT)) | defaults if similar else defaults


def load_what_fits(net: nn.Module, config: Config, checkpoint: Checkpoint) -> None:
    """Weights with no counterpart in the checkpoint keep their initial values, and are listed."""
    fitting, old = fitting_weights(net, checkpoint), checkpoint.config
    if not fitting & dict(net.named_parameters()).keys():
        raise ModelError(f"No weight of {checkpoint.path} fits this network.")
    fresh = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    weights = {name: checkpoint.weights[name] for name in fitting}
    # Kernel points are stored in metres, and must follow a new cell size.
    stretch = (config.cell_size * config.conv_radius) / (old.cell_size * old.conv_radius)
    weights |= {n: w * stretch for n, w in weights.items() if n.endswith("kernel_points")}
    new = net.load_state_dict(weights, strict=False).missing_keys
    net.load_state_dict(_head_by_class(fresh, config, checkpoint), strict=False)
    named = ", ".join(new[:6]) + (", ..." if len(new) > 6 else "")
    _log.info(
        "Fine-tuning %s: %d tensors loaded, %d new%s.",
        checkpoint.path,
        len(weights),
        len(new),
        f" ({named})" if new else "",
    )


def _head_by_class(
    fresh: dict[str, Tensor], config: Config, checkpoint: Checkpoint
) -> dict[str, Tensor]:
    """A class keeps the outputs of the old one with its name, or else with its first code."""
    old = checkpoint.config
    starts = dict(zip(old.classes, np.cumsum([0, *head_rows(old)]).tolist(), strict=False))
    by_code = {codes[0]: name for name, codes in old.classes.items() if name not in config.classes}
    pairs, row = [], 0
    for (name, codes), rows in zip(config.classes.items(), head_rows(config), strict=True):
        if (match := name if name in starts else by_code.get(codes[0])) is not None:
            shared = min(rows, old.subclasses.get(match, 1))
            pairs += [(row + number, starts[match] + number) for number in range(shared)]
        row += rows
    head = {}
    for name in LAST_LAYER:
        new, stored = fresh.get(name), checkpoint.weights.get(name)
        if new is None or stored is None or new.shape[1:] != stored.shape[1:]:
            return {}
        if (len(new), len(stored)) != (row, sum(head_rows(old))):  # a head of the user's own
            return {}
        # Classes that were only renamed and recoded keep their places.
        head[name] = stored.clone() if not pairs and new.shape == stored.shape else new
        for to, source in pairs:
            head[name][to] = stored[source]
    return head
