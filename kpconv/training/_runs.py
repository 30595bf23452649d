"""A whole run with one of our networks, as the command line starts or continues it."""

from pathlib import Path
from typing import Any

from kpconv.config import Config
from kpconv.model._loading import build_network, choose_device, load_checkpoint
from kpconv.training._prepare import prepare
from kpconv.training._run_folder import check_unused
from kpconv.training._trainer import ModelTrainer

# What weights were trained for. A fine-tuned run keeps these unless it is given others.
_INHERITED = {
    *("task", "features", "feature_scaling", "normalize_shapes"),
    *("cell_size", "crop_shape", "crop_radius"),
    *("architecture", "width", "kernel_size", "fixed_kernel_points", "conv_radius", "extent"),
    *("influence", "aggregation", "batch_norm", "deform_radius", "modulated"),
}


def start_run(
    settings: dict[str, Any],
    out: Path | None,
    device: str | None = None,
    finetune: str | None = None,
) -> Path:
    if out is not None:
        check_unused(out)
    chosen_device = choose_device(device)
    if finetune is not None:
        settings = load_checkpoint(finetune).config.model_dump(include=_INHERITED) | settings
    config, training, validation = prepare(Config(**settings))
    net = build_network(config)
    trainer = ModelTrainer(net, config, finetune, finetune is not None, chosen_device, out=out)
    trainer.train(training, validation)
    return trainer.out


def resume_run(run: Path, changes: dict[str, Any], device: str | None, out: Path | None) -> Path:
    config = load_checkpoint(run, last=True).config.replace(**changes)
    trainer = ModelTrainer(build_network(config), config, run, device=device, out=out)
    trainer.train(*prepare(config)[1:])
    return trainer.out
