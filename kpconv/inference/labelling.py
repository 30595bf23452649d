"""What the engine finds. Writers, scores and reports read it, and know nothing of the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.data.cells import CellCounts, Cells, Role
from kpconv.data.labels import class_codes, class_with_code
from kpconv.data.source import Source
from kpconv.io.disk import release, zeros
from kpconv.runtime import in_parallel
from kpconv.settings import ClassScheme
from kpconv.tasks.task import Tally, Task

KEPT_CODES = (2, 9)  # Judging objects needs the probabilities of ground and water everywhere.


@dataclass(frozen=True)
class Prediction:
    """What a model says of each of a cloud's N points, in the cloud's order.

    Noise and withheld points have the class of a point nearby, and probabilities of zero.
    A point at NaN has the code 0, or 255 if that is a class.

    Args:
        labels: (N,) the first code of each point's class.
        confidence: (N,) float32, the probability of that class.
        probabilities: (N, classes) float32, in the order of `config.classes`.
        instances: (N,) uint32, from 1, and 0 for a point in none. None if the model has none.
    """

    labels: np.ndarray
    confidence: np.ndarray
    probabilities: np.ndarray
    instances: np.ndarray | None = None


class Instances(NamedTuple):
    """Those of a mosaic. Each has a place from 1 in `scores` and `numbers`; 0 is for none."""

    of_cells: np.ndarray  # each cell's place
    peaks: list[tuple[int, ...]]  # from place 1: what names it in any mosaic that has a part of it
    scores: np.ndarray  # higher for the surer
    numbers: np.ndarray  # that the user sees


class CellResults(NamedTuple):
    """A row for each cell. The arrays may be mapped from disk."""

    classes: np.ndarray  # the place of its class in the settings; whole numbers of any type
    confidence: np.ndarray
    votes: np.ndarray | None  # (M, classes): weighted sums of probabilities, if they were asked for
    to_centres: np.ndarray | None = None  # (M, 3), if the pass that gave the classes gave them too
    instances: Instances | None = None
    kept: np.ndarray | None = None  # the probabilities of KEPT_CODES, where the votes are not

    @classmethod
    def of_votes(cls, task: Task, cells: Cells, votes: np.ndarray) -> "CellResults":
        classes, confidence = zeros((len(votes),), np.int16), zeros((len(votes),), np.float32)

        def decide(rows: slice) -> None:
            classes[rows] = chosen = task.decide(votes[rows], cells.labels[rows])
            confidence[rows] = _share_of(chosen, votes[rows])
            release(votes, classes, confidence, cells.labels)

        list(in_parallel(decide, task.scored_together(len(votes))))
        return cls(classes, confidence, votes)

    def probability(self, rows: slice | np.ndarray, code: int, scheme: ClassScheme) -> np.ndarray:
        """That of one of KEPT_CODES, or zero if no class has the code."""
        if self.kept is not None:
            return self.kept[rows, KEPT_CODES.index(code)]
        assert self.votes is not None
        shares = share_of_code(self.votes[rows], code, scheme)
        release(self.votes)
        return shares


def best_classes(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's likeliest class, and its probability."""
    classes = probabilities.argmax(axis=1)
    return classes, _share_of(classes, probabilities)


def share_of_code(votes: np.ndarray, code: int, scheme: ClassScheme) -> np.ndarray:
    place = class_with_code(scheme, code)
    return votes[:, place] / _totals(votes) if place >= 0 else np.zeros(len(votes), np.float32)


def _share_of(classes: np.ndarray, votes: np.ndarray) -> np.ndarray:
    return votes.take(np.arange(len(votes)) * votes.shape[1] + classes) / _totals(votes)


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
    results: CellResults

    def __len__(self) -> int:
        return len(self.cells.truth)

    def classes(self, points: slice) -> np.ndarray:
        """For a range of the original points, the place of each one's class in the settings."""
        return self._at(points, self.results.classes).astype(np.intp)

    def codes(self, points: slice) -> np.ndarray:
        codes = class_codes(self.task.config)
        labels = codes.take(self.classes(points))
        labels[self.cells.point_roles[points] == Role.UNPLACED] = next(
            (code for code in (0, *range(255, 0, -1)) if code not in codes), 0
        )
        return labels

    def confidence(self, points: slice) -> np.ndarray:
        is_member = self.cells.point_roles[points] == Role.MEMBER
        return self._at(points, self.results.confidence) * is_member

    def probabilities(self, points: slice) -> np.ndarray:
        is_member = self.cells.point_roles[points] == Role.MEMBER
        assert self.results.votes is not None
        votes = self._at(points, self.results.votes)
        return votes / _totals(votes)[:, None] * is_member[:, None]

    def instances(self, points: slice) -> np.ndarray:
        found = self.results.instances
        assert found is not None
        is_member = self.cells.point_roles[points] == Role.MEMBER
        return found.numbers.take(self._at(points, found.of_cells) * is_member)

    def prediction(self, points: slice) -> Prediction:
        instances = self.instances(points) if self.results.instances else None
        classes = self.codes(points), self.confidence(points), self.probabilities(points)
        return Prediction(*classes, instances)

    def add_to(self, tally: Tally) -> None:
        for points in self.task.scored_together(len(self)):
            tally.add(self.cells.truth[points], self.classes(points))

    def _at(self, points: slice, of_cells: np.ndarray) -> np.ndarray:
        rows = self.cells.point_cells[points]
        # `take` is the faster, but would first copy the whole of a column.
        values = of_cells.take(rows, axis=0) if of_cells.flags.c_contiguous else of_cells[rows]
        release(of_cells, self.cells.point_cells, self.cells.point_roles, self.cells.truth)
        return values


class Mosaic(NamedTuple):
    """Sources that were labelled as one cloud."""

    parts: list[tuple[Source, Labelling]]
    # The files around them. Only the points within the margin have a confidence above zero.
    margins: list[tuple[Source, Labelling]]
    unread: set[Path]  # files around them that could not be read
