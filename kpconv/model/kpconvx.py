"""Checkpoints of the KPConvX paper's own code (Thomas et al., 2024), translated to ours."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from kpconv.config import Config
from kpconv.datasets.dataset import numbered
from kpconv.datasets.s3dis import LARGE_RECIPE
from kpconv.errors import ModelError
from kpconv.geometry.kernels import shell_points
from kpconv.model.checkpoint import Checkpoint
from kpconv.specs import paper_blocks

_log = logging.getLogger(__name__)

STEM = "stem.conv.weights"  # Only their networks have a tensor of this name.
_PARAMETERS = "parameters.json"
_FEATURES = {1: "one", 4: "one,standard_color", 5: "one,standard_color,z"}
_SETTINGS = {
    "in_sub_size": "cell_size",
    "kp_radius": "conv_radius",
    "radius_scaling": "cell_growth",
    "channel_scaling": "width_growth",
    "neighbor_limits": "neighbor_limits",
}
# The choices that leave no trace in the weights, and the values that we compute.
_FIXED = {"kp_influence": "linear", "inv_act": "sigmoid", "inv_grp_norm": True}
_FIXED |= {"kpx_upcut": False, "grid_pool": True, "in_sub_mode": "grid"}
# Within a block: their prefix, and ours.
_PARTS = {
    "conv.alpha_mlp.0.": "conv.gate_logits.0.",
    "conv.alpha_mlp.1.norm.": "conv.gate_logits.0.",
    "conv.alpha_mlp.3.": "conv.gate_logits.2.",
    "conv.grpnorm.weight": "conv.gate_scale",
    "conv.grpnorm.bias": "conv.gate_shift",
    "conv.": "conv.",
    "conv_norm.": "norm.",
    "up_mlp.0.": "widen.project.linear.",
    "up_mlp.1.": "widen.project.norm.",
    "down_mlp.0.": "narrow.linear.",
    "down_mlp.1.": "narrow.norm.",
    "mlp_downcut.0.": "shortcut.linear.",
    "mlp_downcut.1.": "shortcut.norm.",
    "mlp.": "linear.",
    "norm.": "norm.",
}


def translate_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    theirs: dict[str, Tensor] = content["model_state_dict"]
    try:
        config = _read_settings(theirs, path)
        names = our_names(theirs)
        weights = {names[name]: _our_shape(names[name], tensor) for name, tensor in theirs.items()}
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"{path} is not a KPConvX or KPConvD scene network that kpconv can read: "
            f"{'it lacks ' if isinstance(error, KeyError) else ''}{error}"
        ) from None
    return Checkpoint(config, weights, content.get("epoch", 0), path=path)


def _depths(theirs: dict[str, Tensor]) -> list[int]:
    levels = [int(m[1]) for name in theirs if (m := re.match(r"encoder_(\d+)\.\d+\.conv\.w", name))]
    return [levels.count(level) for level in range(1, max(levels) + 1)]


def _read_settings(theirs: dict[str, Tensor], path: Path) -> Config:
    """The layers follow from the weights, and the rest from the run's parameters."""
    files = [folder / _PARAMETERS for folder in path.absolute().parents[:2]]
    stored: dict[str, Any] = next(
        (json.loads(file.read_bytes()) for file in files if file.is_file()), {}
    )
    model, data = stored.get("model", {}), stored.get("data", {})
    if not stored:
        _log.info("%s has no %s. Taking the authors' settings for S3DIS.", path, _PARAMETERS)
    if other := [name for name, value in _FIXED.items() if model.get(name, value) != value]:
        raise ValueError(f"it has {other[0]}={model[other[0]]!r}")

    *_, channels, width = theirs[STEM].shape
    if channels not in _FEATURES:
        raise ValueError(f"its {channels} input features have no known meaning")
    is_gated, depths = any("alpha_mlp" in name for name in theirs), _depths(theirs)
    decoded = any(name.startswith("decoder_layer") for name in theirs)
    encoder, decoder = paper_blocks(depths, "kpconvx_paper" if is_gated else "kpconvd", decoded)
    settings: dict[str, Any] = LARGE_RECIPE | {"architecture": encoder + decoder, "width": width}
    settings |= {"features": _FEATURES[channels]}
    settings |= {ours: model[name] for name, ours in _SETTINGS.items() if model.get(name)}
    settings["neighbor_limits"] = settings["neighbor_limits"][: len(depths)]

    count, names = len(theirs["head.1.bias"]), dict(data.get("label_and_names", ()))
    if count != len(settings["classes"]) or not data.get("name", "S3DI").startswith("S3DI"):
        classes = {names[code]: [code] for code in data.get("pred_values", ())}
        unnamed = numbered(" ".join(f"class_{code}" for code in range(count)))
        settings |= {"classes": classes or unnamed, "dataset": None, "held_out": []}
    return Config(**settings)


def our_names(theirs: dict[str, Tensor]) -> dict[str, str]:
    depths, blocks = _depths(theirs), ["stem"]
    for level, depth in enumerate(depths, 1):
        blocks += ["a pool"] * (level > 1) + [f"encoder_{level}.{n}" for n in range(depth)]
    for level in range(len(depths) - 1, 0, -1):
        blocks += ["an upsampling", f"decoder_unary_{level}"]
        blocks += [f"decoder_layer_{level}"] * (f"decoder_layer_{level}.conv.weights" in theirs)
    homes = {"head.0.": "head.0."}
    for number, block in enumerate(blocks):
        homes[f"{block}."] = f"blocks.{number}." + "project." * ("unary" in block)

    def translate(name: str) -> str:
        if name.startswith("head.1."):
            return name.replace("1", "2")
        for prefix, home in homes.items():
            for part, ours in _PARTS.items() if name.startswith(prefix) else ():
                if name.startswith(prefix + part):
                    rest = name.removeprefix(prefix + part).removeprefix("norm.batch_norm.")
                    return home + ours + rest
        raise ValueError(f"its tensor {name} belongs to no known layer")

    return {name: translate(name) for name in theirs}


def _our_shape(name: str, tensor: Tensor) -> Tensor:
    if name.endswith(("gate_scale", "gate_shift")):
        return tensor.view(len(shell_points()), -1)
    return tensor.squeeze(1) if tensor.ndim == 4 else tensor  # The stem has one group.
