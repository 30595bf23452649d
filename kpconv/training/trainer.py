"""The training loop."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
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
from kpconv.model.checkpoint import BEST, CURRENT, START, Checkpoint, last_is_best
from kpconv.model.loading import load_checkpoint, load_weights, own_network, uncompiled
from kpconv.model.settings_file import write_settings
from kpconv.progress import Report, duration, progress
from kpconv.runtime import choose_device
from kpconv.tasks import task_for
from kpconv.training.average import WeightAverage
from kpconv.training.callbacks import TERM, Callbacks, Logs, TensorBoard, TermsLog
from kpconv.training.diagnostics import (
    explain_divergence,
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
    choose_loss,
    choose_objective,
    settings_with_loss,
)
from kpconv.training.optimizer import Optimizer, StepResult, check_own_optimizer
from kpconv.training.own_code import check_same_part, how_to_continue, name_of
from kpconv.training.ranks import Ranks
from kpconv.training.resuming import check_resumable
from kpconv.training.retention import Retention
from kpconv.training.run_folder import (
    SETTINGS,
    TRAINING_HEADER,
    TRAINING_LOG,
    RunFolder,
    new_folder_name,
    run_of,
)
from kpconv.training.schedule import Schedule
from kpconv.training.validation import LossValidationPass, logs_of, validation_for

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
        loss: A function of the network's outputs and their `Batch`, in place of the cross-entropy.
            It returns a scalar, or a dict of named terms that are added up. Outputs without a
            logit for each class are judged by this loss on the validation crops, where lower is
            better. By default, the network's own `loss(outputs, labels)` if it has one.
        extra_loss: Instead, such a function whose result is added to the cross-entropy.
        optimizer: One of torch's, made for `net`. The schedule scales the rate of each group.
        callbacks: Objects with any of `on_start(trainer)`, `on_step(trainer, logs)`,
            `on_epoch(trainer, logs)` and `on_end(trainer)`. docs/research.md lists the logs.

    Attributes:
        net: The network.
        config: The settings, as the run stores them.
        out: The run folder.
        rank: Of this process, under torchrun; otherwise 0.

    Raises:
        ModelError: The checkpoint cannot be opened, or continued with these settings.
        SettingsError: The device cannot be used, the network needs a `loss`, or a part of your own
            is not of its kind.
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
        extra_loss: LossFunction | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        callbacks: Sequence[object] = (),
    ) -> None:
        self._stepped_net, net = net, uncompiled(net)
        is_resumed = chkp_path is not None and not finetune
        self._resumed = load_checkpoint(chkp_path, last=True) if chkp_path and is_resumed else None
        old = self._resumed.config if self._resumed else None
        self._objective = choose_objective(net, config, loss, extra_loss, old)
        if optimizer is not None:
            check_own_optimizer(optimizer, net)
        if old is not None:
            check_same_part("own_optimizer", old, name_of(optimizer))
        config = settings_with_loss(net, config, self._objective)
        config, self._own_optimizer = config.replace(own_optimizer=name_of(optimizer)), optimizer
        self._own_network = own_network(net, config)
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
        self.config, self._task = config, task_for(config)
        self._device = choose_device(device)
        self._ranks = Ranks(self._device)
        self.out = self._ranks.from_first(Path(out or new_folder_name(config.dataset or "run")))
        self.net = net.to(self._device)
        self._run = RunFolder(self.out, writes=self._ranks.is_first)
        self._schedule = Schedule(config)
        self._score: float | None = None
        self._best_score: float | None = None
        self.rank = self._ranks.rank
        self._average = (
            WeightAverage(net, config.average_weights) if config.average_weights else None
        )
        board = TensorBoard() if config.tensorboard and self._ranks.is_first else None
        given = callbacks if isinstance(callbacks, Iterable) else [callbacks]
        # The logs come last, so that they get what the user's callbacks add.
        every = [self._average, *given, TermsLog(self._run), board]
        self._callbacks = Callbacks([callback for callback in every if callback is not None])

    @property
    def step(self) -> int:
        """How many steps the run has taken, those before it was resumed included."""
        return self._schedule.steps

    @property
    def epoch(self) -> int:
        """How many epochs the run has finished."""
        return self._schedule.epoch

    def stop(self) -> None:
        """From a callback: save and stop before the next step, as Ctrl-C does."""
        self._run.ask_to_stop()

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
            SettingsError: A loader has an `__iter__` of your own, which would not be called; or
                `best_by` names nothing that is logged.
        """
        check_loaders(training_loader, val_loader)
        self.config = self.config.replace(own_transform=name_of(training_loader.transform))
        if self._resumed is not None:
            check_same_part("own_transform", self._resumed.config, self.config.own_transform)
        self._training = training_loader
        engine = Engine(self.net, self.config, self._device)
        loss = choose_loss(self.net, self._task, training_loader, self._objective, self._device)
        self._validation = validation_for(engine, val_loader, self._ranks, self.out, loss)
        if self._old and self._resumed is None:
            batches = (training_loader.sample(seed).to(self._device) for seed in itertools.count())
            seed_new_classes(self.net, self._old.config, self.config, batches)
        counts = training_loader.clouds.class_points
        retention = Retention(self._old, self.config, self._device, counts) if self._old else None
        self._optimizer = Optimizer(
            self._stepped_net,
            self.config,
            loss,
            self._device,
            self._ranks,
            retention,
            self._own_optimizer,
        )
        with self._run.held(is_new=self._resumed is None), self._run.catching_signals():
            self._start()
            self._callbacks.tell("on_start", self)
            try:
                self._callbacks.state()  # One that cannot be saved is refused before any step.
                with progress("Training") as report:
                    scores = self._train_epochs(report)
            finally:
                self._callbacks.tell("on_end", self)
        if retention and scores and self._schedule.done >= 1 and self._ranks.is_first:
            retention.report(self.net, self.config, val_loader.sources)
        return scores

    def _train_epochs(self, report: Report) -> Scores | None:
        scores = None
        while self._schedule.done < 1 or self._schedule.step > 0:
            potentials = self._training.copy_potentials()
            with self._average.set_aside() if self._average else contextlib.nullcontext():
                is_whole = self._train_epoch(report)
            if not is_whole:
                self._save_progress(potentials)
                _log.info("Stopped. %s", how_to_continue(self.config, self._own_network, self.out))
                break
            scores = self._end_epoch()
        return scores

    def _train_epoch(self, report: Report) -> bool:
        """False if asked to stop first."""
        config, schedule = self.config, self._schedule
        self.net.train()
        # A few crops are a poor sample of a survey. So a run can end with its norms fixed, and the
        # weights then settle on the very statistics that prediction will use.
        norms = [p for p in self.net.modules() if isinstance(p, nn.BatchNorm1d | nn.SyncBatchNorm)]
        self._epoch_start, self._seconds_waiting = time.monotonic(), 0.0
        epoch = self._training.epoch(
            schedule.epoch, schedule.step * config.accumulate, self._ranks.rank, self._device
        )
        with contextlib.closing(epoch):
            while schedule.done < 1 and (batches := self._next_batches(epoch)):
                if self._ranks.largest(self._run.asked_to_stop):
                    return False
                if config.report_memory and schedule.epoch == schedule.step == 0:
                    report_memory(self.net, batches[0])
                for norm in norms if schedule.done >= 1 - config.frozen_norms else ():
                    norm.eval()
                result = self._optimizer.step(batches, schedule.learning_rate())
                if result.failed:
                    when = f"step {schedule.step} of epoch {schedule.epoch}"
                    raise explain_divergence(self.net, batches, self.out, self._ranks, when)
                self._tick()
                values = " ".join(f"{value:.3f}" for value in (*result[:3], schedule.seconds))
                self._run.append(TRAINING_LOG, f"{schedule.epoch} {schedule.step} {values}")
                schedule.step += 1
                self._callbacks.tell("on_step", self, self._step_logs(result))
                report(schedule.done, f"loss {result.loss:.3f}")
        return True

    def _step_logs(self, result: StepResult) -> Logs:
        logs = {"loss": result.loss, "regularizer": result.regularizer}
        logs["learning_rate"] = result.learning_rate
        if not isinstance(self._validation, LossValidationPass):
            logs["accuracy"] = result.accuracy
        return logs | {TERM + name: value for name, value in result.terms.items()}

    def _next_batches(self, epoch: Iterator[Batch]) -> list[Batch]:
        start = time.monotonic()
        batches = list(itertools.islice(epoch, self.config.accumulate))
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
        schedule.epoch, schedule.step = schedule.epoch + 1, 0
        self._callbacks.tell("on_epoch", self, logs := logs_of(scores))
        self._tick()

        headline = self._validation.headline(scores, self._ranks.from_first(logs))
        name, score, is_best = headline.name, headline.score, headline.matches(self._best_score)
        self._score = score if math.isfinite(score) else None
        if is_best or last_is_best(self.config):
            self._best_score = score
            if schedule.epoch == 1:  # A run must never have weights and no way to continue.
                self._save_progress(self._training.copy_potentials())
            self._save_weights(BEST)
        if schedule.epoch % self.config.checkpoint_every == 0 and self._ranks.is_first:
            self._save_weights(f"chkp_{schedule.epoch:04d}.tar")
            self._validation.memory.write_snapshot(schedule.epoch)
        self._save_progress(self._training.copy_potentials())
        _log.info(
            "Epoch %d at %s: validation %s %.3f%s; %.0f%% of the time waiting for data",
            schedule.epoch,
            duration(schedule.seconds),
            name,
            score,
            " (best)" if is_best and not last_is_best(self.config) else "",
            100 * waiting,
        )
        return scores

    def _tick(self) -> None:
        """The ranks keep one clock, so that they take the same steps at the same rates."""
        self._schedule.tick()
        self._schedule.seconds = self._ranks.largest(self._schedule.seconds)

    def _start(self) -> None:
        if self._resumed is None or self._resumed.progress is None:
            torch.manual_seed(self.config.seed + self._ranks.rank)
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
            write_settings(self.out / SETTINGS, self.config)
            if self.config.save_kernel_points:
                save_kernel_points(self.net, self.out / "kernel_points")

    def _restore(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        self._schedule = Schedule(self.config, checkpoint.epoch, *saved["step_and_seconds"])
        self._score, self._best_score = checkpoint.score, saved["best_score"]
        self._optimizer.restore(saved["optimizer"])
        self._validation.memory.restore(saved["validation"])
        own = saved["ranks"][self._ranks.rank % len(saved["ranks"])]
        self._training.sampler.potentials = own["training_potentials"]
        self._validation.loader.sampler.potentials = own["validation_potentials"]
        self._callbacks.restore(own.get("callbacks", []))
        torch.set_rng_state(own["random_state"])
        self._run.rewind_logs(saved["log_sizes"])

    def _save_progress(self, potentials_at_epoch_start: Potentials | None) -> None:
        own = {
            "training_potentials": potentials_at_epoch_start,
            "validation_potentials": self._validation.loader.sampler.potentials,
            "random_state": torch.get_rng_state(),
            "callbacks": self._callbacks.state(),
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
            weights, epoch = self.net.state_dict(), self._schedule.epoch
            checkpoint = Checkpoint(
                self.config, weights, epoch, self._score, state, own_network=self._own_network
            )
            (checkpoint if state else checkpoint.without_paths()).save(self._run.checkpoint(name))
