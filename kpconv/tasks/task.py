"""What a task owns: its network, its loss, its crops and its scores. The defaults segment."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data.cache import CloudSet
from kpconv.data.labels import allowed_classes, class_of_the_rest
from kpconv.data.loader import Loader
from kpconv.io.disk import row_slices
from kpconv.metrics import RunningVotes, Scores, confusion_matrix, scores_of
from kpconv.nn import KPFCNN
from kpconv.nn.losses import CrossEntropy
from kpconv.settings import ClassScheme


class Tally:
    """Pools labelled points into scores. A shape is always added whole."""

    def __init__(self, config: ClassScheme) -> None:
        self.config, self.names = config, list(config.classes)
        self._allowed = allowed_classes(config)
        self.confusion = np.zeros(self._allowed.shape, np.int64)  # a row for each label

    def add(self, truth: np.ndarray, predicted: np.ndarray) -> None:
        self.confusion += confusion_matrix(truth, predicted, len(self.names), len(self._allowed))

    def scores(self) -> Scores:
        return scores_of(self.names, self.confusion, self._allowed)

    def scores_of_file(self, las_codes: Collection[int]) -> Scores:
        """Score the points of one file with these codes, which may be classified only in part."""
        rest = class_of_the_rest(las_codes, self.config)
        return scores_of(self.names, self.confusion, self._allowed, rest)


class CropResult(NamedTuple):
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

    def add(self, crop: CropResult) -> None:
        self.tally.add(crop.truth, self.task.decide(crop.probabilities, crop.truth))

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


class VotingValidation(Validation):
    """Also keeps a running vote for each cell."""

    def __init__(self, task: "Task", loader: Loader, folder: Path) -> None:
        super().__init__(task, loader, folder)
        self.votes = RunningVotes(self._rows_that_vote(), len(task.config.classes))

    def _rows_that_vote(self) -> list[int]:
        """For each cloud: how many, from its first cell on."""
        return self.loader.clouds.sizes.tolist()

    def add(self, crop: CropResult) -> None:
        super().add(crop)
        self.votes.add(crop.cloud, crop.rows, crop.probabilities)

    def vote_scores(self) -> Scores:
        tally: Tally = self.task.tally_type(self.task.config)
        for cloud in self.votes.clouds():
            classes = self.votes.classes(cloud)
            voted = np.flatnonzero(classes >= 0)
            tally.add(self.loader.clouds[cloud].labels[voted], classes[voted])
        return tally.scores()

    def state(self) -> dict[Any, Any]:
        return self.votes.results()

    def restore(self, state: dict[Any, Any]) -> None:
        self.votes.restore(state)


class Task:
    network_type: type[nn.Module] = KPFCNN
    tally_type: type[Tally] = Tally
    validation_type: type[Validation]
    validates_whole_clouds = False

    def __init__(self, config: Config) -> None:
        self.config = config

    def targets(self, batch: Batch) -> Tensor:
        """The label that each row of the logits should give."""
        assert batch.labels is not None, "a loader's batches have labels"
        return batch.labels

    def loss(self, counts: np.ndarray, device: torch.device) -> CrossEntropy:
        """`counts` are the `target_counts` of the training data, which weigh the classes."""
        setting, allowed = self.config.class_weights, allowed_classes(self.config)
        # A partial label's points are shared among its classes, as their own labels are.
        shares = allowed * (counts[: allowed.shape[1]] + 1e-3)
        shares /= shares.sum(axis=1, keepdims=True)
        counts = counts @ shares
        if setting == "inverse_sqrt":
            weights = np.sqrt(counts.sum() / np.where(counts > 0, counts, np.inf))
        else:
            weights = np.ones(len(counts)) if setting == "none" else np.array(setting)
        return CrossEntropy(
            torch.tensor(shares @ weights, dtype=torch.float32, device=device),
            torch.tensor(allowed, device=device),
            self.targets,
            *(self.config.label_smoothing, self.config.focal_gamma, self.config.lovasz_weight),
        )

    def target_counts(self, clouds: CloudSet) -> np.ndarray:
        return clouds.class_points

    def count_rows(self, batch: Batch) -> int:
        """How many the network gives."""
        return len(batch.features)

    def for_each_point(self, values: Tensor, batch: Batch) -> Tensor:
        """From the rows that the network gives."""
        return values

    def point_probabilities(self, logits: Tensor, batch: Batch) -> Tensor:
        # By class and then by point, which is several times faster than along short rows.
        probabilities = logits.float().T.contiguous().softmax(dim=0).T.contiguous()
        return self.for_each_point(probabilities, batch)

    def decide(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def headline(self, scores: Scores) -> tuple[str, float | None]:
        """The score that makes a checkpoint the best, and its name."""
        return "mIoU", scores.miou

    def scored_together(self, count: int) -> Iterable[slice]:
        """The ranges of a cloud's points that `decide` and the tally take at a time."""
        return row_slices(count)

    def validation_config(self) -> Config:
        """The settings that cut the validation crops."""
        is_sparse = self.config.holdout_shape == "squares" and not self.config.val_data
        config = self.config if is_sparse else self.config.replace(sampling="potentials")
        return config.replace(crop_shape="whole") if self.validates_whole_clouds else config


def iou_line(by_class: dict[str, float | None]) -> str:
    """As the original writes it: an absent class gets the mean, which then stays the same."""
    present = [value for value in by_class.values() if value is not None]
    mean = sum(present) / max(len(present), 1)
    return " ".join(f"{mean if value is None else value:.3f}" for value in by_class.values())
