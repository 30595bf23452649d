"""Starts a new run from a trained model: the settings and the weights that carry over."""

import itertools
import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import IGNORED, Batch
from kpconv.config import Config
from kpconv.data.labels import LAS_CLASS_NAMES, LAS_NO_LABEL
from kpconv.datasets.corrected import classes_to_fine_tune
from kpconv.datasets.registry import dataset_for
from kpconv.datasets.user import measure_all
from kpconv.errors import ModelError, SettingsError
from kpconv.io.formats import PathLike
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import fitting_weights, load_checkpoint
from kpconv.nn.layers import Block
from kpconv.nn.networks import KPFCNN, LAST_LAYER
from kpconv.nn.stack import BlockStack
from kpconv.runtime import evaluating
from kpconv.settings.base import INPUT, NETWORK
from kpconv.specs import NETWORKS, SHAPE_TASKS, TO_CENTRE, overlay

_log = logging.getLogger(__name__)

_SIMILAR_CELLS = 3  # the largest ratio of cell sizes at which data counts as similar
_BATCHES_TO_SEED = 6
_GENTLE = {
    "remember": 1.0,
    "frozen_norms": 1.0,
    "learning_rate": 1e-3,
    "crops_per_batch": 2,
    "sampling": "tempered",
    "class_weights": "none",
    "steps_per_epoch": 100,
    "val_steps": 5,
}


def finetuning_config(model: PathLike, **settings: Any) -> Config:
    """Give the settings that `kpconv train --finetune MODEL` would start from.

    Args:
        model: A run folder, a checkpoint, or the name of a built-in model.
        **settings: Those of the new run, with `train_data` among them.

    Returns:
        Settings for `prepare`, under which the model's weights fit.

    Raises:
        ModelError: The model cannot be opened.
        SettingsError: A setting is not valid.
    """
    return Config(**overlay(inherited_settings(load_checkpoint(model), {}, settings), settings))


def inherited_settings(
    start: Checkpoint, recipe: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Defaults under which the old weights fit: their network and, on similar data, their input.

    If the old classes live on too, the run is gentle, and is held to the old answers.
    """
    old = start.config
    kept = Config.that_shape(NETWORK) - {"architecture", "outputs", "heads"} | {"imports"}
    layers = old.model_dump(include=kept)
    defaults = overlay({"task": old.task, **recipe}, layers)
    if (defaults | given)["task"] != old.task:
        return defaults
    defaults["architecture"] = old.architecture
    new = Config(**overlay(defaults, given))
    if not (new.classes or new.edits or new.dataset or old.dataset or old.task in SHAPE_TASKS):
        defaults["classes"] = _lasting_classes(old, new, is_built_in=start.card is not None)
        new = new.replace(classes=defaults["classes"])
    if new.edits and not new.classes:
        defaults["classes"] = classes_to_fine_tune(new.edits, old.classes)
        new = new.replace(classes=defaults["classes"])
    new = dataset_for(new).propose(new)
    defaults |= _kept_instances(old, new)
    merged = {n: m for n, m in match_classes(old, new).items() if m in old.subclasses}
    defaults["subclasses"] = {name: old.subclasses[match] for name, match in merged.items()}
    # The built-in model knows every density, whatever cells would be proposed for it.
    ratio = 1 if start.card and new.cell_size > old.cell_size else new.cell_size / old.cell_size
    if not 1 / _SIMILAR_CELLS <= ratio <= _SIMILAR_CELLS:
        return defaults
    defaults = old.model_dump(include=Config.that_shape(INPUT)) | defaults
    final = Config(**overlay(defaults, given)).replace(classes=new.classes)
    if recipe or start.own_network or not can_remember(old, final):
        return defaults
    # The towns have no such fields.
    rehearses = start.card is not None and not (new.batch_fields or new.instances)
    limits = {"neighbor_limits": old.neighbor_limits, "rehearse": rehearses}
    known = {"trained_density": old.trained_density} if start.card else {}
    return _GENTLE | limits | known | {"judge_objects": old.judge_objects} | defaults


def _kept_instances(old: Config, new: Config) -> dict[str, Any]:
    """A model goes on learning instances. Strokes have none, so there it keeps its old votes."""
    if not new.edits:
        return {"instances": old.instances}
    sizes = {name: size for name, size in old.instance_sizes.items() if name in new.classes}
    return {"instance_sizes": sizes, "heads": {TO_CENTRE: 3}} if sizes else {}


def _lasting_classes(old: Config, new: Config, is_built_in: bool) -> dict[str, list[int]]:
    """The old classes, and one for each new LAS code. Empty if the data has another scheme."""
    measured = measure_all(dataset_for(new).at(new.train_data, new), new)
    is_las = all(statistics.las_codes for statistics in measured)
    codes = {code for statistics in measured for code, _ in statistics.codes}
    no_label = {IGNORED, *LAS_NO_LABEL} if is_las else {IGNORED}
    added = sorted(codes - no_label.union(*old.classes.values()))
    found = [name for name, listed in old.classes.items() if codes.intersection(listed)]
    if is_las:
        is_same_scheme = is_built_in or len(found) > len(old.classes) / 2
    else:  # Such codes mean nothing by themselves, so they must be the very same.
        is_same_scheme = not (is_built_in or added) and len(found) == len(old.classes)
    if not is_same_scheme:
        return {}
    return old.classes | {LAS_CLASS_NAMES.get(code, f"class_{code}"): [code] for code in added}


def match_classes(old: Config, new: Config) -> dict[str, str]:
    """The old class of each new one: that with its name, or else with its first code."""
    by_code = {codes[0]: name for name, codes in old.classes.items() if name not in new.classes}
    if new.task == "classification":  # Its codes only count its folders.
        by_code = {}
    matches = {n: n if n in old.classes else by_code.get(c[0]) for n, c in new.classes.items()}
    return {name: match for name, match in matches.items() if match is not None}


def can_remember(old: Config, new: Config) -> bool:
    """Whether the old model can run on the new one's batches, and shares classes with it."""
    shared = Config.that_shape(NETWORK) - {"subclasses", "heads"} | {
        "task",
        "features",
        "cell_size",
    }
    is_same = old.model_dump(include=shared) == new.model_dump(include=shared)
    is_same &= old.heads.keys() <= {TO_CENTRE} and old.network in NETWORKS  # We know its answers.
    return is_same and old.task == "cloud_segmentation" and len(match_classes(old, new)) >= 2


def load_what_fits(net: nn.Module, config: Config, checkpoint: Checkpoint) -> None:
    """Weights with no counterpart in the checkpoint keep their initial values, and are listed."""
    old_weights = checkpoint.weights
    ours = {f"{n}." if n else "": m for n, m in net.named_modules() if isinstance(m, BlockStack)}
    for prefix, stack in ours.items():
        found = {prefix + name: w for name, w in _weights_for(stack, prefix, checkpoint).items()}
        checkpoint = replace(checkpoint, weights=checkpoint.weights | found)
    fitting, old = fitting_weights(net, checkpoint), checkpoint.config
    if not fitting & dict(net.named_parameters()).keys():
        raise ModelError(f"No weight of {checkpoint.path} fits this network.")
    fresh = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    # Otherwise one of the two is mostly a part of the other, as an encoder or a backbone is.
    if len(fitting) < min(len(old_weights), len(fresh)) / 2:
        raise ModelError(
            f"Most of {checkpoint.path} does not fit this network, which would learn nearly from "
            "scratch. Leave its network and features as they are, or train without it. In Python, "
            "kpconv.finetuning_config gives its settings."
        )
    weights = {name: checkpoint.weights[name] for name in fitting}
    # Kernel points are stored in metres, and must follow a new cell size.
    stretch = (config.cell_size * config.conv_radius) / (old.cell_size * old.conv_radius)
    weights |= {n: w * stretch for n, w in weights.items() if n.endswith("kernel_points")}
    new = net.load_state_dict(weights, strict=False).missing_keys
    for prefix in ours:
        net.load_state_dict(_head_by_class(prefix, fresh, config, checkpoint), strict=False)
    named = ", ".join(new[:6]) + (", ..." if len(new) > 6 else "")
    _log.info(
        "Fine-tuning %s: %d tensors loaded, %d new%s.",
        checkpoint.path,
        len(weights),
        len(new),
        f" ({named})" if new else "",
    )


def _weights_for(stack: BlockStack, prefix: str, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Either network may have one of ours inside a wrapper. `prefix` leads to it in the new one.

    Of several in the checkpoint, that of the same name is taken, or else the first that fits best.
    """
    stored = checkpoint.weights
    found = (re.match(r"(.*?\.|)blocks\.\d+\.", name) for name in stored)
    prefixes = dict.fromkeys(match[1] for match in found if match)
    options = [
        {name.removeprefix(start): w for name, w in stored.items() if name.startswith(start)}
        for start in ([prefix] if prefix in prefixes else prefixes)
    ]

    def fit(weights: dict[str, Tensor]) -> int:
        return len(fitting_weights(stack, replace(checkpoint, weights=weights)))

    return max(options, key=fit, default={})


def _head_by_class(
    prefix: str, fresh: dict[str, Tensor], config: Config, checkpoint: Checkpoint
) -> dict[str, Tensor]:
    """Each class keeps the outputs that it had, wherever it now stands."""
    old = checkpoint.config
    starts = dict(zip(old.classes, np.cumsum([0, *old.head_rows]).tolist(), strict=False))
    matches, pairs, row = match_classes(old, config), [], 0
    for name, rows in zip(config.classes, config.head_rows, strict=True):
        if (match := matches.get(name)) is not None:
            shared = min(rows, old.subclasses.get(match, 1))
            pairs += [(row + number, starts[match] + number) for number in range(shared)]
        row += rows
    head: dict[str, Tensor] = {}
    if config.outputs or old.outputs:  # The rows are not classes.
        return head
    for name in (prefix + name for name in LAST_LAYER):
        new, stored = fresh.get(name), checkpoint.weights.get(name)
        if new is None or stored is None or new.shape[1:] != stored.shape[1:]:
            return {}
        if (len(new), len(stored)) != (row, sum(old.head_rows)):  # a head of the user's own
            return {}
        # Classes that were only renamed and recoded keep their places.
        head[name] = stored.clone() if not pairs and new.shape == stored.shape else new
        for to, source in pairs:
            head[name][to] = stored[source]
    return head


@torch.no_grad()
def seed_new_classes(net: nn.Module, old: Config, new: Config, batches: Iterable[Batch]) -> None:
    """A new class starts as a slightly weaker copy of the output that its points excite most.

    From random weights, it would take minutes to rival the old classes at all.
    """
    matches = match_classes(old, new)
    owners = torch.tensor(new.head_rows)
    owners = torch.arange(len(owners)).repeat_interleave(owners)
    is_old = torch.tensor([name in matches for name in new.classes])[owners]
    has_our_head = LAST_LAYER[0] in net.state_dict() and not new.outputs
    if is_old.all() or not isinstance(net, KPFCNN) or not has_our_head:
        return
    last: Any = net.head[-1]
    answers = torch.zeros(len(new.classes), len(owners))
    with evaluating(net):
        for batch in itertools.islice(batches, _BATCHES_TO_SEED):
            logits = net.head(net.embed(batch)).cpu().masked_fill(~is_old, -torch.inf)
            labels = torch.as_tensor(batch.labels).cpu()
            whole = (labels >= 0) & (labels < len(answers))
            answers.index_add_(0, labels[whole], logits[whole].softmax(dim=1))
    for row in (~is_old & answers.any(dim=1)[owners]).nonzero().flatten():
        source = answers[owners[row]].argmax()
        last.weight[row], last.bias[row] = last.weight[source], last.bias[source] - 1


def freeze_encoder(net: nn.Module) -> None:
    """Every block before the first that goes back to a finer level."""
    blocks = [module for module in net.modules() if isinstance(module, Block)]
    if not blocks:
        raise SettingsError("freeze_encoder needs one of kpconv's networks.")
    for block in itertools.takewhile(lambda block: block.spec.step >= 0, blocks):
        block.requires_grad_(False)
