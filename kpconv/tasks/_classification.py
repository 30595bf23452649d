"""One label for each shape."""

import numpy as np
from torch import Tensor

from kpconv.batch import Batch
from kpconv.data._clouds import CloudSet
from kpconv.metrics import Scores
from kpconv.nn import KPCNN
from kpconv.tasks._cloud_segmentation import VotingValidation
from kpconv.tasks._task import Seen, Tally, Task


class _ShapeTally(Tally):
    """Every point of a shape carries the shape's label, so its first one stands for it."""

    def add(self, truth: np.ndarray, predicted: np.ndarray) -> None:
        super().add(truth[:1], predicted[:1])


class _ClassificationValidation(VotingValidation):
    def add(self, seen: Seen) -> None:
        super().add(Seen(seen.cloud, seen.rows[:1], seen.truth[:1], seen.probabilities[:1]))

    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        matrices = {"val_confs.txt": scores, "vote_confs.txt": self.vote_scores()}
        return scores, {
            file: " ".join(map(str, part.confusion.ravel())) for file, part in matrices.items()
        }


class Classification(Task):
    network_type = KPCNN
    tally_type = _ShapeTally
    validation_type = _ClassificationValidation

    def targets(self, batch: Batch) -> Tensor:
        lengths = batch.lengths[0]
        return super().targets(batch)[lengths.cumsum(0) - lengths]

    def target_counts(self, clouds: CloudSet) -> np.ndarray:
        return np.count_nonzero(clouds.class_cells, axis=0)

    def point_probabilities(self, logits: Tensor, batch: Batch) -> Tensor:
        return super().point_probabilities(logits, batch).repeat_interleave(batch.lengths[0], dim=0)

    def headline(self, scores: Scores) -> tuple[str, float | None]:
        return "accuracy", scores.accuracy
