"""A whole run with one of our networks, as the command line starts or continues it."""

from pathlib import Path
from typing import Any

from kpconv.config import Config
from kpconv.datasets.registry import check_still_there, recipe_settings
from kpconv.model.loading import build_network, load_checkpoint, network_type
from kpconv.runtime import choose_device
from kpconv.specs import overlay
from kpconv.training.adopting import adopt_run
from kpconv.training.finetuning import inherited_settings
from kpconv.training.own_code import check_same_part, refuse_own_parts
from kpconv.training.prepare import prepare, with_absolute_paths
from kpconv.training.resuming import check_resumable
from kpconv.training.run_folder import check_unused
from kpconv.training.trainer import ModelTrainer


def start_run(
    settings: dict[str, Any],
    out: Path | None,
    device: str | None = None,
    recipe: str | None = None,
    finetune: str | None = None,
) -> Path:
    if out is not None:
        check_unused(out)
    chosen_device = choose_device(device)
    defaults = recipe_settings(recipe) if recipe else {}
    if finetune is not None:
        defaults = inherited_settings(load_checkpoint(finetune), defaults, settings)
    config = Config(**overlay(defaults, settings))
    # A registered network brings its own loss with it.
    has_loss = hasattr(network_type(config), "loss")
    refuse_own_parts(settings | {"own_loss": None} if has_loss else settings)
    config, training, validation = prepare(config)
    net = build_network(config)
    trainer = ModelTrainer(net, config, finetune, finetune is not None, chosen_device, out=out)
    trainer.train(training, validation)
    return trainer.out


def resume_run(run: Path, changes: dict[str, Any], device: str | None, out: Path | None) -> Path:
    checkpoint = load_checkpoint(run, last=True)
    if checkpoint.is_original:
        run = out = adopt_run(checkpoint, changes, out)
        checkpoint, changes = load_checkpoint(run, last=True), {}
    config = with_absolute_paths(checkpoint.config.replace(**changes))
    check_resumable(checkpoint, config, out)
    check_same_part("own_transform", checkpoint.config, None)
    trainer = ModelTrainer(build_network(config), config, run, device=device, out=out)
    remedy = f"Name it again: kpconv train PATH... [--val PATH] --resume {run}"
    for part in (config, config.replace(val_data=[])):
        check_still_there(part, remedy)
    trainer.train(*prepare(config)[1:])
    return trainer.out
