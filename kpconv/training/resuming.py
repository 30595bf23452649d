"""Whether a run can continue from a checkpoint."""

from pathlib import Path

from kpconv.config import Config
from kpconv.errors import ModelError
from kpconv.io.formats import PathLike
from kpconv.model.checkpoint import CURRENT, Checkpoint
from kpconv.settings.base import RUN
from kpconv.training.run_folder import check_is_run, run_of


def check_resumable(checkpoint: Checkpoint, config: Config, out: PathLike | None) -> None:
    if checkpoint.progress is None:
        is_foreign = checkpoint.path.name == CURRENT
        raise ModelError(
            f"{checkpoint.path} was not written by a run of kpconv, so it cannot be resumed. "
            f"Start from its weights with --finetune {run_of(checkpoint.path)}."
            if is_foreign
            else f"{checkpoint.path} holds weights but not the state of a run. "
            f"Resume from a run's {CURRENT}, or fine-tune from this one."
        )
    check_is_run(checkpoint.path)
    if out is not None and Path(out).resolve() != run_of(checkpoint.path).resolve():
        raise ModelError(f"A run continues in its own folder, not in {out}.")
    free = Config.that_shape(RUN)
    for name, value in config:
        if name not in free and value != (old := getattr(checkpoint.config, name)):
            raise ModelError(
                f"The run has {name}={old!r}, so it cannot continue with {value!r}. "
                "Fine-tune from it instead."
            )
