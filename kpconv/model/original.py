"""Checkpoints of KPConv-PyTorch, the paper's own code, translated to ours."""

import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from kpconv.config import Config
from kpconv.datasets.registry import find_benchmark
from kpconv.errors import ModelError, SettingsError
from kpconv.model.checkpoint import Checkpoint

PARAMETERS = "parameters.txt"

SETTING_NAMES = {
    "dataset_task": "task",
    "in_radius": "crop_radius",
    "first_features_dim": "width",
    "use_batch_norm": "batch_norm",
    "batch_norm_momentum": "batch_norm_momentum",
    "first_subsampling_dl": "cell_size",
    "num_kernel_points": "kernel_size",
    "conv_radius": "conv_radius",
    "deform_radius": "deform_radius",
    "fixed_kernel_points": "fixed_kernel_points",
    "KP_extent": "extent",
    "KP_influence": "influence",
    "aggregation_mode": "aggregation",
    "modulated": "modulated",
    "n_frames": "frames",
    "augment_rotation": "augment_rotation",
    "augment_noise": "augment_noise",
    "augment_scale_anisotropic": "augment_anisotropic",
    "deform_fitting_power": "deform_power",
    "batch_num": "crops_per_batch",
    "deform_lr_factor": "deform_learning_factor",
    "learning_rate": "learning_rate",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
    "grad_clip_norm": "gradient_clip",
    "max_epoch": "epochs",
    "epoch_steps": "steps_per_epoch",
    "validation_size": "val_steps",
    "checkpoint_gap": "checkpoint_every",
}
# Theirs may be None or 0, for "not used".
_NEVER_ZERO = {"gradient_clip", "steps_per_epoch", "learning_rate"}
# What follows the constant 1, by in_features_dim.
_FEATURES = {
    "cloud_segmentation": {1: "", 4: "color", 5: "color,absolute_height"},
    "slam_segmentation": {1: "", 2: "z", 3: "z,remission", 4: "x,y,z", 5: "x,y,z,remission"},
    "classification": {1: "", 4: "normals"},
}
# Its SensatUrban models were trained on three of the organisers' four validation blocks.
_HELD_OUT = {
    "SensatUrban": [f"cambridge_block_{n}" for n in (1, 7, 13, 20, 28)]
    + [f"birmingham_block_{n}" for n in (4, 7)]
}
_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_HEAD = {
    "head_mlp.mlp.weight": "head.0.weight",
    "head_mlp.batch_norm.bias": "head.0.bias",
    "head_softmax.mlp.weight": "head.2.weight",
    "head_softmax.batch_norm.bias": "head.2.bias",
}
# Within a block, by its kind: their prefix, and ours.
_PARTS = {
    "blocks.Unary": {"mlp": "project.linear", "batch_norm": "project.norm"},
    "blocks.Simple": {"KPConv": "conv", "batch_norm": "norm"},
    "blocks.Bottleneck": {
        "unary1.mlp": "narrow.project.linear",
        "unary1.batch_norm": "narrow.project.norm",
        "KPConv": "convolve.conv",
        "batch_norm_conv": "convolve.norm",
        "unary2.mlp": "widen.linear",
        "unary2.batch_norm": "widen.norm",
        "unary_shortcut.mlp": "shortcut.linear",
        "unary_shortcut.batch_norm": "shortcut.norm",
    },
}


def translate_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    candidates = [folder / PARAMETERS for folder in path.absolute().parents[:2]]
    parameters = next((file for file in candidates if file.is_file()), None)
    if parameters is None:
        raise ModelError(
            f"{path} looks like a checkpoint of the original KPConv, which holds no settings. "
            f"Put its {PARAMETERS} in {candidates[-1].parent}."
        )
    try:
        theirs: dict[str, Tensor] = content["model_state_dict"]
        config = read_parameters(parameters, len(theirs["head_softmax.mlp.weight"]))
        weights = {our_name(name, config): tensor for name, tensor in theirs.items()}
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} with {parameters} is not a model of the original KPConv that kpconv can "
            f"read: {'it lacks ' if isinstance(error, KeyError) else ''}{error}"
        ) from None
    return Checkpoint(config, weights, content.get("epoch", 0), path=path, is_original=True)


def read_parameters(file: Path, classes: int) -> Config:
    """The settings that decide what a model computes. `classes` is the size of its head."""
    lines = file.read_text("utf-8-sig", "replace").splitlines()
    theirs = {m[1]: m[2].strip() for line in lines if (m := re.match(r"\s*(\w+)\s*=(.*)", line))}
    benchmark = find_benchmark(theirs["dataset"])
    settings: dict[str, Any] = dict(benchmark.recipe) if benchmark else {"crop_shape": "sphere"}
    if benchmark and benchmark.name in _HELD_OUT:
        settings["held_out"] = _HELD_OUT[benchmark.name]
    stated = {name: value for name, value in theirs.items() if value not in ("None", "0.000000")}
    settings |= {
        ours: theirs[name]
        for name, ours in SETTING_NAMES.items()
        if name in (stated if ours in _NEVER_ZERO else theirs)
    }
    settings |= _schedule(theirs)

    features = _FEATURES[settings["task"]].get(int(theirs["in_features_dim"]))
    if features is None:
        raise SettingsError(f"in_features_dim = {theirs['in_features_dim']} has no known meaning")
    if settings["task"] == "classification":
        settings |= {"crop_shape": "whole", "normalize_shapes": False}
        settings |= {"up": "y"} if benchmark else {}  # It reads ModelNet40's text files only.
    mirrors = zip("xyz", theirs["augment_symmetries"].split(), strict=False)
    settings |= {
        "turn_grids": True,
        "test_protocol": "original",
        "architecture": theirs["architecture"].split(),
        "features": f"one,{features}",
        "augment_mirror": [axis for axis, flag in mirrors if flag == "1"],
        "augment_scale": (theirs["augment_scale_min"], theirs["augment_scale_max"]),
        "augment_color_drop": round(1 - float(theirs["augment_color"]), 6),
    }
    weights = [float(weight) for weight in theirs.get("class_w", "").split()]
    weighted = {"class_weights": weights if len(weights) == classes and any(weights) else "none"}
    config = Config(**settings)
    if benchmark is not None:
        known = benchmark.propose(config).replace(train_data=[])
        if len(known.classes) == classes:
            return known.replace(**weighted)
    # A data set of the user's own. num_classes counts the ignored code 0, if there is one.
    first = int(theirs["num_classes"]) - classes
    codes = range(first, first + classes)
    named = {f"class_{code}": [code] for code in codes}
    return config.replace(classes=named, held_out=[], **weighted)


def _schedule(theirs: dict[str, str]) -> dict[str, Any]:
    """Their decay is a factor for each epoch. Ours is the even one that ends at the same rate."""
    pairs = [pair.split(":") for pair in theirs.get("lr_decay_epochs", "").split()]
    epochs = int(theirs.get("max_epoch", 0))
    factors = [float(factor) for epoch, factor in pairs if int(epoch) < epochs]
    tenfolds = -sum(map(math.log10, factors))
    # A decay this slow is none. No value at all would mean our cosine.
    decay = float(f"{(epochs - 1) / tenfolds:.3g}") if tenfolds > 0 else 1e9
    return {"optimizer": "sgd", "warmup": 0, "tenfold_decay_epochs": decay or 1e9}


def read_optimizer(
    content: dict[str, Any], config: Config, path: Path
) -> tuple[dict[str, Tensor], float]:
    """The momentum of each weight, by our name for it; and the learning rate.

    Their optimiser knows a weight by its place in one of two groups, the second for the offsets.
    """
    names = [name for name in content["model_state_dict"] if not name.endswith(_NORM_STATISTICS)]
    try:
        saved, momentum = content["optimizer_state_dict"], {}
        for is_offset, group in zip((False, True), saved["param_groups"], strict=True):
            own = [name for name in names if ("offset" in name) == is_offset]
            for name, key in zip(own, group["params"], strict=True):
                if (values := saved["state"].get(key, {}).get("momentum_buffer")) is not None:
                    momentum[our_name(name, config)] = values.view_as(
                        content["model_state_dict"][name]
                    )
        return momentum, float(saved["param_groups"][0]["lr"])
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError):
        raise ModelError(
            f"{path} lacks the state of the original's SGD, so it cannot be resumed. "
            f"Start from its weights with --finetune {path}."
        ) from None


def our_name(name: str, config: Config) -> str:
    if name in _HEAD:
        return _HEAD[name]
    group, number, rest = name.split(".", 2)
    block = int(number)
    if group == "decoder_blocks":
        block += config.architecture.index("nearest_upsample")
    for theirs, ours in _PARTS[config.blocks[block].module].items():
        if rest.startswith(f"{theirs}."):
            tensor = rest.removeprefix(f"{theirs}.").removeprefix("batch_norm.")
            return f"blocks.{block}.{ours}.{tensor}"
    raise ValueError(f"its tensor {name} belongs to no known layer")
