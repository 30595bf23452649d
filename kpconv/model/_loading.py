"""From whatever the user calls a model to a checkpoint, and from that to a network."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kpconv.config import Config
from kpconv.errors import ModelError, SettingsError
from kpconv.io._formats import PathLike
from kpconv.model import _onnx
from kpconv.model._checkpoint import BEST, CHECKPOINTS, CURRENT, Checkpoint, read_content
from kpconv.model._original import translate_checkpoint
from kpconv.tasks._registry import task_for

_log = logging.getLogger(__name__)

BUILT_IN = {"aerial": Path(__file__).with_name("aerial.tar")}
_FREE_AFTER_TRAINING = {
    *("unit", "columns", "label_field", "held_out"),
    *("batch_points", "neighbor_limits", "precision"),
}


def load_checkpoint(model: PathLike, last: bool = False) -> Checkpoint:
    """A checkpoint file, a built-in model, or a run folder's best checkpoint.

    A benchmark's run gives its last instead: its validation split is also its test set, so the
    best would be chosen by the test.
    """
    path = Path(model)
    # A model of the user's by that name wins; a folder of data by that name does not.
    if str(model) in BUILT_IN and not (path.is_file() or (path / CHECKPOINTS).is_dir()):
        return _read(BUILT_IN[str(model)])
    if not path.exists():
        raise ModelError(
            f"The model {path} does not exist. Give a run folder, a checkpoint or the name of a "
            f"built-in model: {', '.join(BUILT_IN)}."
        )
    if not path.is_dir():
        return _read(path)
    best, current = path / CHECKPOINTS / BEST, path / CHECKPOINTS / CURRENT
    if not last and best.exists():
        checkpoint = _read(best)
        if checkpoint.config.dataset is None:
            return checkpoint
    # The original's published runs come with a numbered checkpoint only.
    for candidate in [current, *sorted(path.glob(f"{CHECKPOINTS}/chkp_*.tar"), reverse=True)]:
        if candidate.exists():
            return _read(candidate)
    raise ModelError(f"{path} holds no trained model: there is no {CHECKPOINTS}/{CURRENT}.")


def names_a_model(path: str) -> bool:
    """For a command that takes clouds too."""
    if not Path(path).exists():
        return path in BUILT_IN
    return Path(path, CHECKPOINTS).is_dir() or Path(path).suffix.lower() in (".tar", _onnx.SUFFIX)


def count_parameters(checkpoint: Checkpoint) -> int | None:
    """None for a network that is not one of ours."""
    try:
        net = load_weights(build_network(checkpoint.config), checkpoint)
    except (ModelError, SettingsError):
        return None
    return sum(parameter.numel() for parameter in net.parameters())


def _read(path: Path) -> Checkpoint:
    if path.suffix.lower() == _onnx.SUFFIX:
        return _onnx.read_exported(path)
    content = read_content(path)
    translate = Checkpoint.from_content if "format_version" in content else translate_checkpoint
    return translate(content, path)


def change_for_use(config: Config, changes: dict[str, Any]) -> Config:
    changed = config.replace(**changes)
    if fixed := sorted(set(changes) - _FREE_AFTER_TRAINING):
        raise SettingsError(
            f"The model was trained with its {fixed[0]}, which cannot change now. "
            f"These can: {', '.join(sorted(_FREE_AFTER_TRAINING))}."
        )
    return changed


def build_network(config: Config) -> nn.Module:
    """The task's network, with the initial weights that the seed gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return task_for(config).network_type(config)


def network_for(checkpoint: Checkpoint) -> nn.Module:
    """What the checkpoint's weights go into."""
    graph = checkpoint.weights.get(_onnx.GRAPH)
    return build_network(checkpoint.config) if graph is None else _onnx.OnnxNetwork(graph)


def load_weights(net: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    wanted = net.state_dict()
    if misfits := sorted((set(wanted) | set(checkpoint.weights)) - _fitting(net, checkpoint)):
        raise ModelError(
            f"The weights in {checkpoint.path} do not fit a {type(net).__name__}: {len(misfits)} "
            f"tensors differ, such as {misfits[0]}. A network of your own goes to ModelTester or "
            "to Predictor(net=...); to train for other classes or features, fine-tune."
        )
    net.load_state_dict(checkpoint.weights)
    return net


def load_what_fits(net: nn.Module, config: Config, checkpoint: Checkpoint) -> None:
    """For fine-tuning. What has no counterpart keeps its initial value; both are reported."""
    fitting, old = _fitting(net, checkpoint), checkpoint.config
    if not fitting & dict(net.named_parameters()).keys():
        raise ModelError(f"No weight of {checkpoint.path} fits this network.")
    weights = {name: checkpoint.weights[name] for name in fitting}
    # Kernel points are stored in metres, and must follow a new cell size.
    stretch = (config.cell_size * config.conv_radius) / (old.cell_size * old.conv_radius)
    weights |= {n: w * stretch for n, w in weights.items() if n.endswith("kernel_points")}
    new = net.load_state_dict(weights, strict=False).missing_keys
    named = ", ".join(new[:6]) + (", ..." if len(new) > 6 else "")
    _log.info(
        "Fine-tuning %s: %d tensors loaded, %d new%s.",
        checkpoint.path,
        len(weights),
        len(new),
        f" ({named})" if new else "",
    )


def _fitting(net: nn.Module, checkpoint: Checkpoint) -> set[str]:
    return {
        name
        for name, tensor in net.state_dict().items()
        if getattr(checkpoint.weights.get(name), "shape", None) == tensor.shape
    }


def choose_device(device: torch.device | str | None) -> torch.device:
    """The one named, or else a CUDA GPU if there is one; under torchrun, the rank's own."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen == torch.device("cuda"):
            chosen = torch.device(
                "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            )
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise SettingsError(f"The device {device!r} cannot be used: {reason}. Try cpu.") from None
    return chosen
