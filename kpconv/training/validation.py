"""The pass over validation crops that follows each epoch."""

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from kpconv.batch import Batch
from kpconv.data.batches import split_by_crop
from kpconv.data.loader import Loader
from kpconv.errors import SettingsError
from kpconv.geometry.arguments import to_numpy
from kpconv.inference.engine import Engine
from kpconv.metrics import Scores
from kpconv.model.checkpoint import last_is_best
from kpconv.nn.losses import CrossEntropy, OwnLoss
from kpconv.nn.outputs import logits_of
from kpconv.nn.plan import plan_for
from kpconv.runtime import autocast, evaluating
from kpconv.tasks.task import CropResult, Task, Validation
from kpconv.training.diagnostics import explain_divergence
from kpconv.training.instances import CentreLoss
from kpconv.training.ranks import Ranks
from kpconv.training.run_folder import VALIDATION_LOSS

VALIDATION = "validation/"  # before the name of each score in the logs


class Headline(NamedTuple):
    """The score that makes a checkpoint the best."""

    name: str
    score: float
    is_cost: bool  # whether lower is better

    def matches(self, best: float | None) -> bool:
        """Whether it is at least as good as the best so far."""
        if best is None or math.isnan(best):
            return True
        return self.score <= best if self.is_cost else self.score >= best


def logs_of(scores: Scores) -> dict[str, float]:
    named = scores.totals | {f"iou/{name}": iou for name, iou in scores.iou.items()}
    return {VALIDATION + name: value for name, value in named.items() if value is not None}


class ValidationPass:
    """Every rank runs its own crops; the first pools them."""

    def __init__(self, engine: Engine, loader: Loader, ranks: Ranks, folder: Path) -> None:
        self._engine, self._ranks, self._folder = engine, ranks, folder
        self.loader = loader
        self.memory = self._memory_type()(engine.task, loader, folder)

    def _memory_type(self) -> type[Validation]:
        return self._engine.task.validation_type

    def headline(self, scores: Scores, logs: Mapping[str, float]) -> Headline:
        """What the setting `best_by` names among an epoch's logs, or else the usual score."""
        if not (chosen := self._engine.config.best_by):
            return self._usual_headline(scores)
        if (name := chosen.removeprefix("-")) not in logs:
            raise SettingsError(
                f"best_by names {name!r}, which is not among the epoch's logs: {', '.join(logs)}. "
                "Name one of them, or add it to the logs in a callback's on_epoch."
            )
        return Headline(name.removeprefix(VALIDATION), float(logs[name]), name != chosen)

    def _usual_headline(self, scores: Scores) -> Headline:
        name, score = self._engine.task.headline(scores)
        return Headline(name, score or 0, is_cost=False)

    def _repeats_its_crops(self) -> bool:
        """Scores that choose the model must compare, or the easiest crops would choose it.

        Where the last weights are used anyway, new crops let the votes cover the data.
        """
        config = self._engine.config
        return config.dataset is None and not last_is_best(config)

    def run(self, epoch: int, most_seconds: float) -> tuple[Scores, dict[str, str]]:
        """The scores, and a line for each of the task's logs."""
        if self._repeats_its_crops():
            self.loader.sampler.potentials, epoch = None, 0
        net, ranks, start = self._engine.net, self._ranks, time.monotonic()
        ranks.share_buffers(net)
        batches = self.loader.epoch(epoch, 0, ranks.rank, self._engine.device)
        with evaluating(net), contextlib.closing(batches):
            plan = plan_for(net)
            for batch in batches:
                result = self._result(plan, batch)
                if ranks.largest(not np.isfinite(result).all()):
                    raise explain_divergence(net, [batch], self._folder, ranks, "validation")
                for results in ranks.to_first(self._by_crop(batch, result)):
                    for crop in results:
                        self.memory.add(crop)
                if ranks.largest(time.monotonic() - start) > most_seconds:
                    break
        return ranks.from_first([self.memory.finish()] if ranks.is_first else [])[0]

    def _result(self, net: nn.Module, batch: Batch) -> np.ndarray:
        return to_numpy(self._engine.probabilities(net, batch))

    def _by_crop(self, batch: Batch, result: np.ndarray) -> list[Any]:
        by_crop = split_by_crop(batch, batch.cells, batch.labels, result)
        return list(map(CropResult, to_numpy(batch.clouds).tolist(), *by_crop))


class _MeanLoss(Validation):
    def __init__(self, task: Task, loader: Loader, folder: Path) -> None:
        super().__init__(task, loader, folder)
        self._losses: list[float] = []

    def add(self, crop: Any) -> None:
        self._losses.append(crop)

    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        loss, self._losses = float(np.mean(self._losses)), []
        return Scores([], np.zeros((0, 0)), details={"loss": loss}), {
            VALIDATION_LOSS: f"{loss:.6g}"
        }


class LossValidationPass(ValidationPass):
    """For a network with no class scores. Its crops are the same each time, so losses compare."""

    def __init__(
        self, engine: Engine, loader: Loader, ranks: Ranks, folder: Path, loss: OwnLoss
    ) -> None:
        super().__init__(engine, loader, ranks, folder)
        self._loss = loss

    def _repeats_its_crops(self) -> bool:
        return True

    def _usual_headline(self, scores: Scores) -> Headline:
        return Headline("loss", scores.details["loss"], is_cost=True)

    def _memory_type(self) -> type[Validation]:
        return _MeanLoss

    def _result(self, net: nn.Module, batch: Batch) -> np.ndarray:
        with autocast(self._engine.config.precision, self._engine.device):
            outputs = net(batch)
        return to_numpy(self._loss.sums_and_terms(outputs, batch)[0][:1])

    def _by_crop(self, batch: Batch, result: np.ndarray) -> list[Any]:
        return result.tolist()


class InstanceValidationPass(ValidationPass):
    """Classes are soon learnt, so the best model is also the one whose cells vote on target."""

    def run(self, epoch: int, most_seconds: float) -> tuple[Scores, dict[str, str]]:
        self._centres = CentreLoss(self._engine.config, self._engine.device)
        self._hits = torch.zeros(2, device=self._engine.device)
        scores, lines = super().run(epoch, most_seconds)
        hits, cells = self._ranks.total(self._hits).tolist()
        return replace(scores, details={"on_target": hits / cells if cells else None}), lines

    def _usual_headline(self, scores: Scores) -> Headline:
        known = [score for score in (scores.miou, scores.details["on_target"]) if score is not None]
        return Headline("mIoU times votes on target", math.prod(known), is_cost=False)

    def _result(self, net: nn.Module, batch: Batch) -> np.ndarray:
        with autocast(self._engine.config.precision, self._engine.device):
            outputs = net(batch)
        self._hits += self._centres.hits(outputs, batch)
        return to_numpy(self._engine.task.point_probabilities(logits_of(outputs), batch))


def validation_for(
    engine: Engine, loader: Loader, ranks: Ranks, folder: Path, loss: CrossEntropy | OwnLoss
) -> ValidationPass:
    if isinstance(loss, OwnLoss) and loss.scores is None:
        return LossValidationPass(engine, loader, ranks, folder, loss)
    if loader.transform is not None:
        raise SettingsError(
            "Class scores are validated on the data as it is. Leave val_transform out: it is for a "
            "run that is judged by its loss."
        )
    kind = InstanceValidationPass if engine.config.instances else ValidationPass
    return kind(engine, loader, ranks, folder)
