"""What a task decides. The defaults are those of segmentation."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data._clouds import CloudSet
from kpconv.data._loader import Loader
from kpconv.metrics import Scores, confusion_matrix
from kpconv.nn import KPFCNN


class Tally:
    """Pools labelled points into scores. A shape is always added whole."""

    def __init__(self, config: Config) -> None:
        self.config, self.names = config, list(config.classes)
        self.confusion = np.zeros((len(self.names), len(self.names)), np.int64)

    def add(self, truth: np.ndarray, predicted: np.ndarray) -> None:
        self.confusion += confusion_matrix(truth, predicted, len(self.names))

    def scores(self) -> Scores:
        return Scores(self.names, self.confusion)


class Seen(NamedTuple):
    """One crop of a validation batch, after the network."""

    cloud: int
    rows: np.ndarray
    truth: np.ndarray
    probabilities: np.ndarray


class Validation(ABC):
    """Scores the pass after each epoch, and remembers what adds up over the passes."""

    def __init__(self, task: "Task", loader: Loader, folder: Path) -> None:
        self.task, self.loader, self.folder = task, loader, folder
        self.tally = task.tally_type(task.config)

    def add(self, seen: Seen) -> None:
        self.tally.add(seen.truth, self.task.decide(seen.probabilities, seen.truth))

    def finish(self) -> tuple[Scores, dict[str, str]]:
        """The scores of this pass, and a line for each of the task's log files."""
        scores, self.tally = self.tally.scores(), self.task.tally_type(self.task.config)
        return self.conclude(scores)

    @abstractmethod
    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]: ...

    def state(self) -> dict[Any, Any]:
        """Arrays and plain values, for a checkpoint."""
        return {}

    def restore(self, state: dict[Any, Any]) -> None:  # noqa: B027
        pass

    def write_snapshot(self, epoch: int) -> None:  # noqa: B027
        """Files that go with a numbered checkpoint."""


class Task:
    network_type: type[nn.Module] = KPFCNN
    tally_type: type[Tally] = Tally
    validation_type: type[Validation]

    def __init__(self, config: Config) -> None:
        self.config = config

    def targets(self, batch: Batch) -> Tensor:
        """The label that each row of the logits should give."""
        assert batch.labels is not None, "a loader's batches have labels"
        return batch.labels

    def target_counts(self, clouds: CloudSet) -> np.ndarray:
        return clouds.class_points

    def point_probabilities(self, logits: Tensor, batch: Batch) -> Tensor:
        return logits.float().softmax(dim=1)

    def decide(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def headline(self, scores: Scores) -> tuple[str, float | None]:
        """The score that makes a checkpoint the best, and its name."""
        return "mIoU", scores.miou

    def validation_config(self) -> Config:
        return self.config.replace(sampling="potentials")


def iou_line(by_class: dict[str, float | None]) -> str:
    """As the original writes it: an absent class gets the mean, which then stays the same."""
    present = [value for value in by_class.values() if value is not None]
    mean = sum(present) / max(len(present), 1)
    return " ".join(f"{mean if value is None else value:.3f}" for value in by_class.values())
