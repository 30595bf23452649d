"""The tasks on whole shapes: one label for each, or one of its category's parts for each point."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from torch import Tensor

from kpconv.batch import Batch
from kpconv.data.cache import CloudSet
from kpconv.metrics import Scores, confusion_matrix
from kpconv.nn import KPCNN
from kpconv.settings import ClassScheme
from kpconv.tasks.task import CropResult, Tally, Task, Validation, VotingValidation, iou_line


class _ShapeTally(Tally):
    """Every point of a shape carries the shape's label, so its first one stands for it."""

    def add(self, truth: np.ndarray, predicted: np.ndarray) -> None:
        super().add(truth[:1], predicted[:1])


class _ClassificationValidation(VotingValidation):
    def _rows_that_vote(self) -> list[int]:
        return [1] * len(self.loader.clouds)

    def add(self, crop: CropResult) -> None:
        super().add(CropResult(crop.cloud, crop.rows[:1], crop.truth[:1], crop.probabilities[:1]))

    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        matrices = {"val_confs.txt": scores, "vote_confs.txt": self.vote_scores()}
        return scores, {
            file: " ".join(map(str, part.confusion.ravel())) for file, part in matrices.items()
        }


class _ShapeTask(Task):
    def scored_together(self, count: int) -> Iterable[slice]:
        return [slice(None)]


class Classification(_ShapeTask):
    network_type = KPCNN
    tally_type = _ShapeTally
    validation_type = _ClassificationValidation

    def targets(self, batch: Batch) -> Tensor:
        lengths = batch.lengths[0]
        return super().targets(batch)[lengths.cumsum(0) - lengths]

    def target_counts(self, clouds: CloudSet) -> np.ndarray:
        return np.count_nonzero(clouds.class_cells, axis=0)

    def count_rows(self, batch: Batch) -> int:
        return len(batch.lengths[0])

    def for_each_point(self, values: Tensor, batch: Batch) -> Tensor:
        return values.repeat_interleave(batch.lengths[0], dim=0)

    def headline(self, scores: Scores) -> tuple[str, float | None]:
        return "accuracy", scores.accuracy


def _parts_by_category(config: ClassScheme) -> dict[str, np.ndarray]:
    """For each category, which classes are its parts. Without categories, one has them all."""
    categories = config.categories or {"shape": list(config.classes)}
    return {name: np.isin(list(config.classes), parts) for name, parts in categories.items()}


def _category_with_most(evidence: np.ndarray, categories: dict[str, np.ndarray]) -> str:
    return max(categories, key=lambda name: evidence[categories[name]].sum())


class _PartTally(Tally):
    def __init__(self, config: ClassScheme) -> None:
        super().__init__(config)
        self._categories = _parts_by_category(config)
        self._shape_ious: dict[str, list[float]] = {name: [] for name in self._categories}

    def add(self, truth: np.ndarray, predicted: np.ndarray) -> None:
        confusion = confusion_matrix(truth, predicted, len(self.names))
        if not confusion.any():
            return
        self.confusion += confusion
        category = _category_with_most(confusion.sum(axis=1), self._categories)
        hits = np.diag(confusion)
        unions = confusion.sum(axis=0) + confusion.sum(axis=1) - hits
        # The benchmark's rule: a part that is neither there nor predicted is a perfect answer.
        ious = np.where(unions > 0, hits / np.maximum(unions, 1), 1)
        self._shape_ious[category].append(float(ious[self._categories[category]].mean()))

    def scores(self) -> Scores:
        def mean(values: list[float]) -> float | None:
            return float(np.mean(values)) if values else None

        by_category = {name: mean(ious) for name, ious in self._shape_ious.items()}
        details = {
            "instance_miou": mean([iou for ious in self._shape_ious.values() for iou in ious]),
            "category_miou": mean([iou for iou in by_category.values() if iou is not None]),
            "category_iou": by_category,
        }
        return replace(super().scores(), details=details)


class _PartValidation(Validation):
    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        return scores, {"val_IoUs.txt": iou_line(scores.details["category_iou"])}


class PartSegmentation(_ShapeTask):
    tally_type = _PartTally
    validation_type = _PartValidation

    def decide(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """The benchmark gives each shape's category; an unlabelled shape gets its likeliest."""
        evidence = np.bincount(truth[truth >= 0], minlength=probabilities.shape[1])
        if not evidence.any():
            evidence = probabilities.sum(axis=0)
        categories = _parts_by_category(self.config)
        parts = categories[_category_with_most(evidence, categories)]
        return np.where(parts, probabilities, -1).argmax(axis=1)

    def headline(self, scores: Scores) -> tuple[str, float | None]:
        return "instance mIoU", scores.details["instance_miou"]
