"""From whatever the user calls a model to a checkpoint, and from that to a network."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kpconv.config import Config
from kpconv.errors import ModelError, SettingsError
from kpconv.io.formats import PathLike
from kpconv.model import kpconvx, onnx, original
from kpconv.model.catalogue import BUILT_IN
from kpconv.model.checkpoint import BEST, CHECKPOINTS, CURRENT, START, Checkpoint, read_content
from kpconv.nn.layers import BatchNorm
from kpconv.nn.networks import KPCNN, KPFCNN, with_outputs_of
from kpconv.nn.registry import registered
from kpconv.settings.base import NETWORK, PREDICTION, RUN
from kpconv.settings.data import PATHS
from kpconv.specs import NETWORKS, OWN_BLOCKS, OWN_NETWORKS
from kpconv.tasks import task_for


def load_checkpoint(model: PathLike, last: bool = False) -> Checkpoint:
    """A checkpoint file, a built-in model, or a run folder's best checkpoint.

    A benchmark's run gives its last instead: its validation split is also its test set, so the
    best would be chosen by the test.
    """
    path = Path(model)
    # The user's own model of the same name comes first, but a mere folder of data does not.
    if str(model) in BUILT_IN and not (path.is_file() or (path / CHECKPOINTS).is_dir()):
        entry = BUILT_IN[str(model)]
        stored = _read(entry.weights)
        classes = {"classes": entry.classes, "subclasses": entry.subclasses}
        checks = {"check_airborne": True, "judge_objects": True}
        config = stored.config.replace(**classes, **checks, class_weights="none")
        return replace(stored, config=config, card=entry.card)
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
    if best.exists():
        raise ModelError(
            f"{path} lacks its last weights, {CHECKPOINTS}/{CURRENT}. Name {best} itself, to "
            "predict or to --finetune from."
        )
    raise ModelError(f"{path} holds no trained model: there is no {CHECKPOINTS}/{CURRENT}.")


def names_a_model(path: str) -> bool:
    """For a command that takes clouds too."""
    if not Path(path).exists():
        return path in BUILT_IN
    return Path(path, CHECKPOINTS).is_dir() or Path(path).suffix.lower() in (".tar", onnx.SUFFIX)


def count_parameters(checkpoint: Checkpoint) -> int | None:
    """None for a network that is not one of ours."""
    try:
        net = load_weights(build_network(checkpoint.config), checkpoint)
    except (ModelError, SettingsError):
        return None
    return sum(parameter.numel() for parameter in net.parameters())


def _read(path: Path) -> Checkpoint:
    if path.suffix.lower() == onnx.SUFFIX:
        return onnx.read_exported(path)
    content = read_content(path)
    if "format_version" in content:
        return _with_paths(Checkpoint.from_content(content, path))
    is_kpconvx = kpconvx.STEM in content["model_state_dict"]
    return (kpconvx if is_kpconvx else original).translate_checkpoint(content, path)


def _with_paths(checkpoint: Checkpoint) -> Checkpoint:
    """Only a run's current checkpoint names its data, so that the others can be shared."""
    current = checkpoint.path.with_name(CURRENT)
    if (
        checkpoint.config.train_data
        or checkpoint.path.name in (CURRENT, START)
        or not current.exists()
    ):
        return checkpoint
    try:
        run = _read(current).config
    except (ModelError, OSError):
        return checkpoint
    free = Config.that_shape(RUN)
    if run.model_dump(exclude=free) != checkpoint.config.model_dump(exclude=free):
        return checkpoint  # It was copied here from another run.
    return replace(checkpoint, config=checkpoint.config.replace(**run.model_dump(include=PATHS)))


def change_for_use(config: Config, changes: dict[str, Any], on_own_data: bool = False) -> Config:
    """What was insisted on for the run's own data says nothing of other files."""
    if not on_own_data:
        config = config.replace(force_unit=None, z_unit=None, check_up=True)
    changed = config.replace(**changes)
    free = Config.that_shape(PREDICTION)
    if fixed := sorted(set(changes) - free):
        raise SettingsError(
            f"The model was trained with its {fixed[0]}, which cannot change now. "
            f"These can: {', '.join(sorted(free))}."
        )
    return changed


def check_settings_fit(
    config: Config,
    checkpoint: Checkpoint,
    remedy: str = "Use its own settings, which are Predictor(model).config.",
) -> None:
    """Weights can fit a network in shape, and still be wrong for its input or its classes."""
    fixed = Config.that_shape(NETWORK) - {"network"} | {"cell_size", "features"}
    pairs = {name: (getattr(checkpoint.config, name), getattr(config, name)) for name in fixed}
    old, new = list(checkpoint.config.classes), list(config.classes)
    if sorted(old) == sorted(new):
        pairs["classes"] = old, new
    for name, (stored, given) in sorted(pairs.items()):
        if stored != given:
            raise ModelError(
                f"{checkpoint.path} was trained with {name}={stored!r}, not {given!r}. {remedy}"
            )


def build_network(config: Config) -> nn.Module:
    """The task's network, with the initial weights that the seed gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return network_type(config)(config)


def network_type(config: Config) -> Any:
    """Its class. A part of the user's must have been registered."""
    for name in config.own_blocks:
        registered(name, OWN_BLOCKS, config)
    if config.network in NETWORKS:
        return task_for(config).network_type
    return registered(config.network, OWN_NETWORKS, config)


def load_model(path: PathLike, *, net: nn.Module | None = None) -> tuple[nn.Module, Config]:
    """Open a model as a network, for a program of your own.

    Args:
        path: A run folder, a checkpoint, an exported file or the name of a built-in model.
        net: The network to load the weights into, if it is one of your own and is not registered.

    Returns:
        The network, in evaluation mode, and its settings. A new one is on the CPU.

    Raises:
        ModelError: The model is missing or damaged, needs a module that is not imported, or does
            not fit `net`.
    """
    checkpoint = load_checkpoint(path)
    net = load_weights(network_for(checkpoint) if net is None else net, checkpoint)
    return net.eval(), checkpoint.config


def uncompiled(net: nn.Module) -> nn.Module:
    """torch.compile wraps a network, and renames its weights."""
    return getattr(net, "_orig_mod", net)


def save_model(net: nn.Module, config: Config, path: PathLike) -> None:
    """Save a network from a loop of your own, for `Predictor` and for every command.

    Args:
        net: One of kpconv's, or your own, which `Predictor(path, net=...)` then needs again.
        config: The settings that its batches were made with.
        path: The file to write, such as "mine.tar". It names none of your folders.

    Raises:
        ModelError: The network is one of kpconv's, and was built from other settings.
    """
    net = uncompiled(net)
    if isinstance(net, nn.parallel.DistributedDataParallel | nn.DataParallel):
        net = uncompiled(net.module)
    config = with_outputs_of(net, config)
    weights = {name: tensor.cpu() for name, tensor in net.state_dict().items()}
    checkpoint = Checkpoint(
        config, weights, path=Path(path), own_network=own_network(net, config)
    ).without_paths()
    if isinstance(net, KPFCNN | KPCNN):
        built = replace(checkpoint, config=net._config, path=Path("The network"))
        check_settings_fit(checkpoint.config, built, "Give the settings that it was built from.")
    checkpoint.save(Path(path))


def network_for(checkpoint: Checkpoint) -> nn.Module:
    """What the checkpoint's weights go into."""
    graph = checkpoint.weights.get(onnx.GRAPH)
    return build_network(checkpoint.config) if graph is None else onnx.OnnxNetwork(graph)


def own_network(net: nn.Module, config: Config) -> str | None:
    """Words for a network that its settings alone would not build; None for one that they would."""
    own, kind = OWN_NETWORKS.get(config.network), type(net)
    named = (KPFCNN, KPCNN) if config.network in NETWORKS else (own and own.cls,)
    if kind not in named:
        return f"the class {kind.__module__}.{kind.__name__}"

    def layers(module: nn.Module) -> list[tuple]:
        same: dict[type, type] = {nn.SyncBatchNorm: BatchNorm}  # Only their training differs.
        return [(same.get(type(p), type(p)), "forward" in vars(p)) for p in module.modules()]

    with torch.random.fork_rng(devices=[]):
        stock = kind(net._config if kind in (KPFCNN, KPCNN) else config)
    return None if layers(net) == layers(stock) else f"a {kind.__name__} with layers of your own"


def load_weights(net: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    # The weights may well fit, and still give other results.
    config, kind = checkpoint.config, type(uncompiled(net))
    is_registered = config.network not in NETWORKS and not checkpoint.own_network
    if is_registered and kind in (KPFCNN, KPCNN) and kind is not network_type(config):
        raise ModelError(
            f"{checkpoint.path} is of your network {config.network!r}, not of a {kind.__name__}. "
            "Open it with kpconv.load_model."
        )
    if checkpoint.own_network and not own_network(uncompiled(net), config):
        raise ModelError(
            f"{checkpoint.path} is of a network of your own: {checkpoint.own_network}. Give that "
            "network in Python, as in Predictor(model, net=...), ModelTester or ModelTrainer. "
            "Commands can open only a run whose settings name a registered network."
        )
    wanted = uncompiled(net).state_dict()
    if misfits := sorted(
        (set(wanted) | set(checkpoint.weights)) - fitting_weights(net, checkpoint)
    ):
        raise ModelError(
            f"The weights in {checkpoint.path} do not fit a {type(net).__name__}: {len(misfits)} "
            f"tensors differ, such as {misfits[0]}. A network of your own goes to ModelTester or "
            "to Predictor(net=...); to train for other classes or features, fine-tune."
        )
    uncompiled(net).load_state_dict(checkpoint.weights)
    return net


def fitting_weights(net: nn.Module, checkpoint: Checkpoint) -> set[str]:
    return {
        name
        for name, tensor in uncompiled(net).state_dict().items()
        if getattr(checkpoint.weights.get(name), "shape", None) == tensor.shape
    }
