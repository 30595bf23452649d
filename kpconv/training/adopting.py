"""Makes a run of ours from one of KPConv-PyTorch, so that it can be resumed."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kpconv.cluster import torchrun_place
from kpconv.config import Config
from kpconv.errors import ModelError
from kpconv.io.files import write_atomically
from kpconv.model.checkpoint import CURRENT, Checkpoint, read_content
from kpconv.model.loading import build_network, check_settings_fit, load_weights
from kpconv.model.original import read_optimizer
from kpconv.training.optimizer import sgd_state
from kpconv.training.prepare import prepare
from kpconv.training.run_folder import (
    LOGS,
    TRAINING_HEADER,
    TRAINING_LOG,
    RunFolder,
    check_unused,
    new_folder_name,
    run_of,
)

_log = logging.getLogger(__name__)


def adopt_run(theirs: Checkpoint, changes: dict[str, Any], out: Path | None) -> Path:
    """A new folder, with their weights, momentum, rate, epoch and logs. Theirs is only read."""
    folder, config = run_of(theirs.path), theirs.config
    if out is None or out.resolve() == folder.resolve():
        out = new_folder_name(config.dataset or "run")
    check_unused(out)
    if torchrun_place().ranks > 1:
        raise ModelError(
            f"Resume {folder} in one process first, and stop it with Ctrl-C. The new run can then "
            "be resumed under torchrun."
        )
    if not (config.dataset or changes.get("train_data")):
        raise ModelError(
            f"{folder} does not record its data. Name it: kpconv train PATH... --resume {folder}"
        )
    momentum, rate = read_optimizer(read_content(theirs.path), config, theirs.path)
    config = _passing_through(rate, theirs.epoch, config).replace(**changes)
    check_settings_fit(config, theirs, "Leave that as it is, or fine-tune from it.")
    if config.optimizer != "sgd":
        raise ModelError(
            f"{folder} was trained with SGD. For another optimiser, fine-tune from it."
        )
    config = prepare(config)[0]
    net = load_weights(build_network(config), theirs)

    run = RunFolder(out, writes=True)
    with run.held(is_new=True):
        _copy_logs(folder, out, theirs.epoch)
        own = {
            "training_potentials": None,  # The original does not store them.
            "validation_potentials": None,
            "random_state": torch.Generator().manual_seed(config.seed).get_state(),
        }
        progress = {
            "step_and_seconds": [0, 0.0],
            "best_score": None,
            "optimizer": sgd_state(net, config, momentum),
            "validation": {},
            "ranks": [own],
            "log_sizes": run.log_sizes(),
        }
        replace(theirs, config=config, progress=progress).save(run.checkpoint(CURRENT))
    _log.info("%s continues after epoch %d, in %s.", folder, theirs.epoch, out)
    return out


def _passing_through(rate: float, epoch: int, config: Config) -> Config:
    """Their decay may be uneven. Ours is even, so it is made to have their rate at this epoch."""
    assert config.tenfold_decay_epochs
    return config.replace(learning_rate=rate * 10 ** (epoch / config.tenfold_decay_epochs))


def _copy_logs(folder: Path, out: Path, epochs: int) -> None:
    """Without the lines of an epoch that was not saved."""
    logs = {
        name: (folder / name).read_text().splitlines() for name in LOGS if (folder / name).is_file()
    }
    saved = set(map(str, range(epochs)))
    steps = [line for line in logs.get(TRAINING_LOG, []) if line.partition(" ")[0] in saved]
    kept = {name: lines[:epochs] for name, lines in logs.items()}
    for name, lines in (kept | {TRAINING_LOG: [TRAINING_HEADER, *steps]}).items():
        with write_atomically(out / name) as stream:
            stream.write("".join(f"{line}\n" for line in lines).encode())
