"""The training loop."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data.loader import Loader, check_loaders
from kpconv.data.sampling import Potentials
from kpconv.errors import ModelError, SettingsError
from kpconv.inference.engine import Engine
from kpconv.io.formats import PathLike
from kpconv.metrics import Scores
from kpconv.model.checkpoint import BEST, CURRENT, START, Checkpoint
from kpconv.model.loading import load_checkpoint, load_weights, own_network
from kpconv.model.settings_file import write_settings
from kpconv.nn.losses import OwnLoss
from kpconv.progress import Report, duration, progress
from kpconv.runtime import choose_device
from kpconv.settings.base import RUN
from kpconv.tasks import task_for
from kpconv.training.diagnostics import (
    explain_divergence,
    recording,
    report_memory,
    save_kernel_points,
)
from kpconv.training.finetuning import (
    can_remember,
    freeze_encoder,
    load_what_fits,
    seed_new_classes,
)
from kpconv.training.objective import (
    LossFunction,
    check_same_kind_of_loss,
    choose_loss,
    loss_of_network,
    settings_with_loss,
)
from kpconv.training.optimizer import Optimizer
from kpconv.training.ranks import Ranks
from kpconv.training.retention import Retention
from kpconv.training.run_folder import (
    SETTINGS,
    TRAINING_HEADER,
    TRAINING_LOG,
    RunFolder,
    check_is_run,
    new_folder_name,
    run_of,
)
from kpconv.training.schedule import Schedule
from kpconv.training.validation import LossValidationPass, ValidationPass

_log = logging.getLogger(__name__)

_MOST_TIME_FOR_A_VALIDATION = 0.1  # of a run under the clock


class ModelTrainer:
    """Trains a network, and keeps its logs and checkpoints in a run folder.

    Under torchrun, the processes train together.

    Args:
        net: Any module that maps a `Batch` to logits, or to whatever `loss` takes.
        config: Complete settings, from `prepare`.
        chkp_path: A run to continue where it stopped, in its own folder.
        finetune: Instead, take only the weights of `chkp_path` that fit, and start a new run.
        device: Such as "cpu" or "cuda:1". By default, a GPU if there is one.
        out: The run folder, which must be new or empty. By default, a dated one in `results/`.
        loss: A function of the network's outputs and their `Batch` that returns a scalar, in place
            of the cross-entropy. Outputs that are not a logit for each class are judged by this
            loss on the validation crops, where lower is better. By default, the network's own
            `loss(outputs, labels)` if it has one.

    Attributes:
        out: The run folder.

    Raises:
        ModelError: The checkpoint cannot be opened, or continued with these settings.
        SettingsError: The device cannot be used, or the network needs a `loss`.
    """

    def __init__(
        self,
        net: nn.Module,
        config: Config,
        chkp_path: PathLike | None = None,
        finetune: bool = False,
        device: torch.device | str | None = None,
        *,
        out: PathLike | None = None,
        loss: LossFunction | None = None,
    ) -> None:
        is_resumed = chkp_path is not None and not finetune
        self._resumed = load_checkpoint(chkp_path, last=True) if chkp_path and is_resumed else None
        if loss is None and (self._resumed is None or self._resumed.config.own_loss):
            loss = loss_of_network(net, task_for(config))
        config, self._own_loss = settings_with_loss(net, config, loss), loss
        self._own_network = own_network(net)
        self._old: Checkpoint | None = None  # the model whose answers are to be remembered
        if chkp_path is not None and finetune:
            load_what_fits(net, config, start := load_checkpoint(chkp_path))
            self._old = start if config.remember else None
        elif self._resumed is not None:
            check_resumable(self._resumed, config, out)
            load_weights(net, self._resumed)
            out = run_of(self._resumed.path)
            if (start_path := self._resumed.path.with_name(START)).exists():
                self._old = load_checkpoint(start_path)
        if config.remember and chkp_path is None:
            raise SettingsError(
                "These settings are those of a fine-tuning, which would learn little from scratch. "
                "Add --finetune MODEL; or leave out remember, rehearse, frozen_norms and "
                "learning_rate."
            )
        if self._old and not can_remember(self._old.config, config):
            raise SettingsError(
                "remember needs the old model's network, features, cells and some classes."
            )
        if config.freeze_encoder:
            freeze_encoder(net)
        self._config, self._task = config, task_for(config)
        self._device = choose_device(device)
        self._ranks = Ranks(self._device)
        self.out = self._ranks.from_first(Path(out or new_folder_name(config.dataset or "run")))
        self._net = net.to(self._device)
        self._run = RunFolder(self.out, writes=self._ranks.is_first)
        self._schedule = Schedule(config)
        self._score: float | None = None
        self._best_score: float | None = None

    def train(self, training_loader: Loader, val_loader: Loader) -> Scores | None:
        """Train to the end of the schedule, or until asked to stop.

        Args:
            training_loader: From `prepare`.
            val_loader: From `prepare`. Some of its batches are scored after each epoch.

        Returns:
            The scores of the last validation; None if no epoch ended. Without class scores, they
            hold only `details["loss"]`.

        Raises:
            ModelError: The run folder is in use, or a loss or a gradient is not finite.
            SettingsError: A loader has an `__iter__` of your own, which would not be called.
        """
        check_loaders(training_loader, val_loader)
        self._training = training_loader
        engine = Engine(self._net, self._config, self._device)
        loss = choose_loss(self._net, self._task, training_loader, self._own_loss, self._device)
        validating = engine, val_loader, self._ranks, self.out
        self._validation = (
            LossValidationPass(*validating, loss)
            if isinstance(loss, OwnLoss) and loss.scores is None
            else ValidationPass(*validating)
        )
        if self._old and self._resumed is None:
            batches = (training_loader.sample(seed).to(self._device) for seed in itertools.count())
            seed_new_classes(self._net, self._old.config, self._config, batches)
        counts = training_loader.clouds.class_points
        retention = Retention(self._old, self._config, self._device, counts) if self._old else None
        self._optimizer = Optimizer(
            self._net, self._config, loss, self._device, self._ranks, retention
        )
        scores = None
        with self._run.held(is_new=self._resumed is None), self._run.catching_signals():
            self._start()
            wanted = self._config.tensorboard and self._ranks.is_first
            board = recording(self.out / "tensorboard" if wanted else None, self._schedule.steps)
            with board as self._record, progress("Training") as report:
                while self._schedule.done < 1 or self._schedule.step > 0:
                    potentials = self._training.copy_potentials()
                    if not self._train_epoch(report):
                        self._save_progress(potentials)
                        _log.info("Stopped. Continue with: kpconv train --resume %s", self.out)
                        break
                    scores = self._end_epoch()
        if retention and scores and self._schedule.done >= 1 and self._ranks.is_first:
            retention.report(self._net, self._config, val_loader.sources)
        return scores

    def _train_epoch(self, report: Report) -> bool:
        """False if asked to stop first."""
        config, schedule = self._config, self._schedule
        self._net.train()
        # A few crops are a poor sample of a survey. So a run can end with its norms fixed, and the
        # weights then settle on the very statistics that prediction will use.
        norms = [part for part in self._net.modules() if isinstance(part, nn.BatchNorm1d)]
        self._epoch_start, self._seconds_waiting = time.monotonic(), 0.0
        epoch = self._training.epoch(
            schedule.epoch, schedule.step * config.accumulate, self._ranks.rank, self._device
        )
        with contextlib.closing(epoch):
            while schedule.done < 1 and (batches := self._next_batches(epoch)):
                if self._ranks.largest(self._run.asked_to_stop):
                    return False
                if config.report_memory and schedule.epoch == schedule.step == 0:
                    report_memory(self._net, batches[0])
                for norm in norms if schedule.done >= 1 - config.frozen_norms else ():
                    norm.eval()
                result = self._optimizer.step(batches, schedule.learning_rate())
                if result.failed:
                    when = f"step {schedule.step} of epoch {schedule.epoch}"
                    raise explain_divergence(self._net, batches, self.out, self._ranks, when)
                self._tick()
                values = " ".join(f"{value:.3f}" for value in (*result[:3], schedule.seconds))
                self._run.append(TRAINING_LOG, f"{schedule.epoch} {schedule.step} {values}")
                schedule.step += 1
                self._record(schedule.steps, {"loss": result.loss, "accuracy": result.accuracy})
                report(schedule.done, f"loss {result.loss:.3f}")
        return True

    def _next_batches(self, epoch: Iterator[Batch]) -> list[Batch]:
        start = time.monotonic()
        batches = list(itertools.islice(epoch, self._config.accumulate))
        self._seconds_waiting += time.monotonic() - start
        return batches

    def _end_epoch(self) -> Scores:
        waiting = self._seconds_waiting / (time.monotonic() - self._epoch_start or 1)
        scores, lines = self._validation.run(
            self._schedule.epoch, _MOST_TIME_FOR_A_VALIDATION * self._schedule.seconds_allowed
        )
        for log, line in lines.items():
            self._run.append(log, line)
        schedule = self._schedule
        named = scores.totals | {f"iou/{name}": iou for name, iou in scores.iou.items()}
        self._record(schedule.steps, {f"validation/{name}": value for name, value in named.items()})
        schedule.epoch, schedule.step = schedule.epoch + 1, 0
        self._tick()

        name, score = self._validation.headline(scores)
        is_best = self._best_score is None or self._validation.is_better(score, self._best_score)
        self._score = score
        if not self._config.val_data:
            # A few held-out labels cannot tell a better model from a luckier one, and a test set
            # must not choose the model that it scores.
            is_best |= self._config.holdout_shape == "squares" or self._config.val_folders == "test"
        if is_best:
            self._best_score = score
            if schedule.epoch == 1:  # A run must never have weights and no way to continue.
                self._save_progress(self._training.copy_potentials())
            self._save_weights(BEST)
        if schedule.epoch % self._config.checkpoint_every == 0 and self._ranks.is_first:
            self._save_weights(f"chkp_{schedule.epoch:04d}.tar")
            self._validation.memory.write_snapshot(schedule.epoch)
        self._save_progress(self._training.copy_potentials())
        _log.info(
            "Epoch %d at %s: validation %s %.3f%s; %.0f%% of the time waiting for data",
            schedule.epoch,
            duration(schedule.seconds),
            name,
            score,
            " (best)" if is_best else "",
            100 * waiting,
        )
        return scores

    def _tick(self) -> None:
        """The ranks keep one clock, so that they take the same steps at the same rates."""
        self._schedule.tick()
        self._schedule.seconds = self._ranks.largest(self._schedule.seconds)

    def _start(self) -> None:
        if self._resumed is None or self._resumed.progress is None:
            torch.manual_seed(self._config.seed + self._ranks.rank)
            self._run.append(TRAINING_LOG, TRAINING_HEADER)
        else:
            try:
                self._restore(self._resumed, self._resumed.progress)
            except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
                raise ModelError(
                    f"{self._resumed.path} was trained on other data than this, or lacks part of "
                    f"its run's state ({error!r}). Name the run's own data, or fine-tune from it."
                ) from None
            if self._schedule.done == 1 and self._schedule.step == 0:
                _log.info(
                    "%s has finished. Give more --epochs or --minutes to extend it.", self.out
                )
        if self._ranks.is_first:
            write_settings(self.out / SETTINGS, self._config)
            if self._config.save_kernel_points:
                save_kernel_points(self._net, self.out / "kernel_points")

    def _restore(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        self._schedule = Schedule(self._config, checkpoint.epoch, *saved["step_and_seconds"])
        self._score, self._best_score = checkpoint.score, saved["best_score"]
        self._optimizer.restore(saved["optimizer"])
        self._validation.memory.restore(saved["validation"])
        own = saved["ranks"][self._ranks.rank % len(saved["ranks"])]
        self._training.sampler.potentials = own["training_potentials"]
        self._validation.loader.sampler.potentials = own["validation_potentials"]
        torch.set_rng_state(own["random_state"])
        self._run.rewind_logs(saved["log_sizes"])

    def _save_progress(self, potentials_at_epoch_start: Potentials | None) -> None:
        own = {
            "training_potentials": potentials_at_epoch_start,
            "validation_potentials": self._validation.loader.sampler.potentials,
            "random_state": torch.get_rng_state(),
        }
        state = {
            "step_and_seconds": [self._schedule.step, self._schedule.seconds],
            "best_score": self._best_score,
            "optimizer": self._optimizer.state(),
            "validation": self._validation.memory.state(),
            "ranks": self._ranks.to_first(own),
            "log_sizes": self._run.log_sizes(),
        }
        if self._old and self._ranks.is_first and not self._run.checkpoint(START).exists():
            self._old.without_paths().save(self._run.checkpoint(START))
        self._save_weights(CURRENT, state)

    def _save_weights(self, name: str, state: dict[str, Any] | None = None) -> None:
        if self._ranks.is_first:
            weights, epoch = self._net.state_dict(), self._schedule.epoch
            checkpoint = Checkpoint(
                self._config, weights, epoch, self._score, state, own_network=self._own_network
            )
            (checkpoint if state else checkpoint.without_paths()).save(self._run.checkpoint(name))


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
    check_same_kind_of_loss(checkpoint.config, config)
    free = Config.that_shape(RUN)
    for name, value in config:
        if name not in free and value != (old := getattr(checkpoint.config, name)):
            raise ModelError(
                f"The run has {name}={old!r}, so it cannot continue with {value!r}. "
                "Fine-tune from it instead."
            )
