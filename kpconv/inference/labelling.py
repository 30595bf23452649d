"""What the engine finds. Writers, scores and reports read it, and know nothing of the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.data.cells import CellCounts, Cells, Role
from kpconv.data.disk import release
from kpconv.data.labels import class_codes
from kpconv.data.source import Source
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


@dataclass(frozen=True)
class Labelling:
    """The engine's result for each cell of a source, and through them for its points."""

    task: Task
    cells: Cells
    counts: CellCounts
    votes: np.ndarray  # (M, classes): weighted sums of probabilities

    def __len__(self) -> int:
        return len(self.cells.truth)

    def at(self, points: slice) -> tuple[np.ndarray, np.ndarray]:
        """The class (n,) and the probabilities (n, classes) of a range of original points.

        Noise and withheld points take the class of a cell nearby, with no probability at all.
        """
        votes = self.votes.take(self.cells.point_cells[points], axis=0)
        # Noise may lie nearest to a cell of the halo, which has no vote.
        probabilities = votes / np.maximum(np.einsum("ij->i", votes), 1e-30)[:, None]
        classes = self.task.decide(probabilities, self.cells.truth[points])
        probabilities[self.cells.point_roles[points] != Role.MEMBER] = 0
        release(self.votes, self.cells.point_cells, self.cells.point_roles, self.cells.truth)
        return classes, probabilities

    def add_to(self, tally: Tally) -> None:
        for points in self.task.scored_together(len(self)):
            tally.add(self.cells.truth[points], self.at(points)[0])

    def prediction(self, points: slice) -> Prediction:
        classes, probabilities = self.at(points)
        confidence = probabilities[np.arange(len(classes)), classes]
        codes = class_codes(self.task.config)
        labels = codes[classes]
        labels[self.cells.point_roles[points] == Role.UNPLACED] = next(
            (code for code in (0, *range(255, 0, -1)) if code not in codes), 0
        )
        return Prediction(labels, confidence, probabilities)


class Mosaic(NamedTuple):
    """Sources that were labelled as one cloud."""

    parts: list[tuple[Source, Labelling]]
    # The files around them. Only the points within the margin have a confidence above zero.
    margins: list[tuple[Source, Labelling]]
    unread: set[Path]  # files around them that could not be read
