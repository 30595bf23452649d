"""What the engine finds. Writers, scores and reports read it, and know nothing of the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.data.cells import CellCounts, Cells, Role
from kpconv.data.labels import class_codes
from kpconv.data.source import Source
from kpconv.io.disk import release, zeros
from kpconv.runtime import in_parallel
from kpconv.tasks.task import Tally, Task


@dataclass(frozen=True)
class Prediction:
    """What a model says of each of a cloud's N points, in the cloud's order.

    Noise and withheld points have the class of a point nearby, and probabilities of zero.
    A point at NaN has the code 0, or 255 if that is a class.

    Args:
        labels: (N,) the first code of each point's class.
        confidence: (N,) float32, the probability of that class.
        probabilities: (N, classes) float32, in the order of `config.classes`.
    """

    labels: np.ndarray
    confidence: np.ndarray
    probabilities: np.ndarray


def decide_cells(task: Task, cells: Cells, votes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The votes, and from them each cell's class and its probability."""
    classes, confidence = zeros((len(votes),), np.int16), zeros((len(votes),), np.float32)

    def decide(rows: slice) -> None:
        own = votes[rows]
        classes[rows] = best = task.decide(own, cells.labels[rows])
        confidence[rows] = own.take(np.arange(len(own)) * own.shape[1] + best) / _totals(own)
        release(votes, classes, confidence, cells.labels)

    list(in_parallel(decide, task.scored_together(len(votes))))
    return votes, classes, confidence


def _totals(votes: np.ndarray) -> np.ndarray:
    """Above zero, since noise may lie nearest to a cell of the halo, which has no vote."""
    return np.maximum(np.einsum("ij->i", votes), 1e-30)


@dataclass(frozen=True)
class Labelling:
    """The engine's result for each cell of a source, and through them for its points.

    Noise and withheld points take the class of a cell nearby, with no probability at all.
    """

    task: Task
    cells: Cells
    counts: CellCounts
    votes: np.ndarray  # (M, classes): weighted sums of probabilities
    cell_classes: np.ndarray
    cell_confidence: np.ndarray

    def __len__(self) -> int:
        return len(self.cells.truth)

    def classes(self, points: slice) -> np.ndarray:
        """For a range of the original points, the place of each one's class in the settings."""
        return self._at(points, self.cell_classes).astype(np.intp)

    def codes(self, points: slice) -> np.ndarray:
        codes = class_codes(self.task.config)
        labels = codes.take(self._at(points, self.cell_classes))
        labels[self.cells.point_roles[points] == Role.UNPLACED] = next(
            (code for code in (0, *range(255, 0, -1)) if code not in codes), 0
        )
        return labels

    def confidence(self, points: slice) -> np.ndarray:
        is_member = self.cells.point_roles[points] == Role.MEMBER
        return self._at(points, self.cell_confidence) * is_member

    def probabilities(self, points: slice) -> np.ndarray:
        is_member = self.cells.point_roles[points] == Role.MEMBER
        votes = self._at(points, self.votes)
        return votes / _totals(votes)[:, None] * is_member[:, None]

    def prediction(self, points: slice) -> Prediction:
        return Prediction(self.codes(points), self.confidence(points), self.probabilities(points))

    def add_to(self, tally: Tally) -> None:
        for points in self.task.scored_together(len(self)):
            tally.add(self.cells.truth[points], self.classes(points))

    def _at(self, points: slice, of_cells: np.ndarray) -> np.ndarray:
        values = of_cells.take(self.cells.point_cells[points], axis=0)
        release(of_cells, self.cells.point_cells, self.cells.point_roles, self.cells.truth)
        return values


class Mosaic(NamedTuple):
    """Sources that were labelled as one cloud."""

    parts: list[tuple[Source, Labelling]]
    # The files around them. Only the points within the margin have a confidence above zero.
    margins: list[tuple[Source, Labelling]]
    unread: set[Path]  # files around them that could not be read
