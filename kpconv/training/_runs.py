"""A whole run with one of our networks, as the command line starts or continues it."""

from pathlib import Path
from typing import Any

from kpconv._architectures import overlay
from kpconv.config import Config
from kpconv.datasets._registry import dataset_for, recipe_settings
from kpconv.model._loading import build_network, choose_device, load_checkpoint
from kpconv.training._prepare import prepare
from kpconv.training._run_folder import check_unused
from kpconv.training._trainer import ModelTrainer

_LAYERS = {
    *("network", "width", "width_growth", "cell_growth", "conv_radius", "kernel_size", "extent"),
    *(
        "fixed_kernel_points",
        "influence",
        "aggregation",
        "batch_norm",
        "deform_radius",
        "modulated",
    ),
}
_INPUT = {
    *("features", "feature_scaling", "augment_returns_drop"),
    *("cell_size", "crop_shape", "crop_radius"),
}
_SIMILAR_CELLS = 3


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
        defaults = _inherit(load_checkpoint(finetune).config, defaults, settings)
    config, training, validation = prepare(Config(**overlay(defaults, settings)))
    net = build_network(config)
    trainer = ModelTrainer(net, config, finetune, finetune is not None, chosen_device, out=out)
    trainer.train(training, validation)
    return trainer.out


def resume_run(run: Path, changes: dict[str, Any], device: str | None, out: Path | None) -> Path:
    config = load_checkpoint(run, last=True).config.replace(**changes)
    trainer = ModelTrainer(build_network(config), config, run, device=device, out=out)
    trainer.train(*prepare(config)[1:])
    return trainer.out


def _inherit(old: Config, recipe: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Defaults under which the old weights fit: their network and, for like data, their input."""
    defaults = overlay({"task": old.task, **recipe}, old.model_dump(include=_LAYERS))
    if (defaults | given)["task"] != old.task:
        return defaults
    defaults["architecture"] = old.architecture
    new = Config(**overlay(defaults, given))
    ratio = dataset_for(new).propose(new).cell_size / old.cell_size
    alike = 1 / _SIMILAR_CELLS <= ratio <= _SIMILAR_CELLS
    return old.model_dump(include=_INPUT) | defaults if alike else defaults
