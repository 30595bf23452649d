"""Confusion matrices, the scores that follow from them, and running votes."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kpconv.errors import SettingsError

__all__ = ["Scores"]


def confusion_matrix(
    truth: np.ndarray, predicted: np.ndarray, classes: int, labels: int | None = None
) -> np.ndarray:
    """Rows are the truth and columns the prediction. A negative truth is ignored."""
    labels = labels or classes
    for name, values, count in (("truth", truth, labels), ("prediction", predicted, classes)):
        if values.max(initial=0) >= count:
            raise ValueError(f"The {name} has the label {values.max()}, with {classes} classes.")
    counted = truth >= 0
    pairs = truth[counted].astype(np.int64) * classes + predicted[counted]
    return np.bincount(pairs, minlength=labels * classes).reshape(labels, classes)


def scores_of(
    names: list[str], table: np.ndarray, allowed: np.ndarray, rest: int | None = None
) -> "Scores":
    """Score a table of counts, which like `allowed` has rows for the classes and partial labels.

    The points of the class `rest` are only known not to be of the other classes that have any.
    """
    confusion, counts, fits = table[: len(names)], table[len(names) :], allowed[len(names) :]
    if rest is not None:
        confusion = confusion.copy()
        confusion[rest] = 0
        if confusion.any():  # Otherwise nothing at all is known of them.
            counts = np.vstack([counts, table[rest]])
            fits = np.vstack([fits, ~confusion.any(axis=1)])
    partial = np.array([(counts * fits).sum(axis=0), (counts * ~fits).sum(axis=0)])
    return Scores(names, confusion, partial=partial if len(counts) else None)


def rescale(scores: "Scores", true_counts: np.ndarray) -> "Scores":
    """Undo the bias of a sample of crops: give each label the weight it has in the clouds."""
    confusion, partial, classes = scores.confusion, scores.partial, len(scores.names)
    if partial is not None:
        partial = partial * (true_counts[classes:].sum() / max(partial.sum(), 1))
    factors = true_counts[:classes] / np.maximum(confusion.sum(axis=1), 1)
    return Scores(scores.names, confusion * factors[:, None], partial=partial)


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of a model, as fractions. A class absent from the truth is in no mean.

    Args:
        names: Of the C classes.
        confusion: (C, C) counts of points or shapes. Rows are the truth, columns the prediction.
        protocol: In words: which weights, which data and how many votes.
        details: The scores that only some tasks report, such as `instance_miou`.
        partial: (2, C) counts of the points with a partial label, by their predicted class: those
            that the label allows, and those that it rules out. The second count against the IoU.
    """

    names: list[str]
    confusion: np.ndarray
    protocol: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    partial: np.ndarray | None = None

    @property
    def iou(self) -> dict[str, float | None]:
        """The intersection over union of each class; None for one absent from the truth."""
        hits, truths = np.diag(self.confusion), self.confusion.sum(axis=1)
        ruled_out = 0 if self.partial is None else self.partial[1]
        return self._by_class(hits, truths + self.confusion.sum(axis=0) - hits + ruled_out)

    @property
    def miou(self) -> float | None:
        """The mean of `iou`; None if nothing was scored."""
        return _mean(self.iou)

    @property
    def accuracy(self) -> float | None:
        """The share of right answers; None if nothing was scored."""
        right, wrong = (0, 0) if self.partial is None else self.partial.sum(axis=1)
        total = self.confusion.sum() + right + wrong
        return float((np.trace(self.confusion) + right) / total) if total else None

    @property
    def mean_accuracy(self) -> float | None:
        """The mean over the classes of their share of right answers; None if nothing was scored."""
        return _mean(self._by_class(np.diag(self.confusion), self.confusion.sum(axis=1)))

    @property
    def totals(self) -> dict[str, float | None]:
        """The scores that are one number for all classes."""
        overall = {
            "miou": self.miou,
            "accuracy": self.accuracy,
            "mean_accuracy": self.mean_accuracy,
        }
        return overall | {k: v for k, v in self.details.items() if not isinstance(v, dict | list)}

    def as_dict(self) -> dict[str, Any]:
        """Return every score as plain values, as `kpconv test --json` prints them."""
        return {
            **self.totals,
            "iou": self.iou,
            "confusion": self.confusion.tolist(),
            **({} if self.partial is None else {"partial": self.partial.tolist()}),
            "protocol": self.protocol,
            **self.details,
        }

    def _by_class(self, hits: np.ndarray, totals: np.ndarray) -> dict[str, float | None]:
        present = self.confusion.sum(axis=1) > 0
        return {
            name: float(hits[i] / totals[i]) if present[i] else None
            for i, name in enumerate(self.names)
        }


def _mean(by_class: dict[str, float | None]) -> float | None:
    present = [value for value in by_class.values() if value is not None]
    return sum(present) / len(present) if present else None


class RunningVotes:
    """For the rows of several clouds, a moving average of each class's probability."""

    _MEMORY = 0.95

    def __init__(self, sizes: list[int], classes: int) -> None:
        self._sizes, self._classes = sizes, classes
        self._votes: dict[int, np.ndarray] = {}
        self._voted: dict[int, np.ndarray] = {}

    def add(self, cloud: int, rows: np.ndarray, probabilities: np.ndarray) -> None:
        votes = self._open(cloud)
        votes[rows] = self._MEMORY * votes[rows] + (1 - self._MEMORY) * probabilities
        self._voted[cloud][rows] = True

    def clouds(self) -> list[int]:
        return list(self._votes)

    def classes(self, cloud: int) -> np.ndarray:
        """int16: the class of each row; -1 where there is no vote yet."""
        classes = np.full(self._sizes[cloud], -1, np.int16)
        rows = np.flatnonzero(self._voted[cloud])
        for some in np.array_split(rows, 1 + len(rows) // 1_000_000):
            classes[some] = self._votes[cloud][some].argmax(axis=1)
        return classes

    def results(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each cloud seen so far, the rows that have a vote, and their votes."""
        rows = {cloud: np.flatnonzero(voted) for cloud, voted in self._voted.items()}
        return {cloud: (rows[cloud], votes[rows[cloud]]) for cloud, votes in self._votes.items()}

    def restore(self, results: dict[int, tuple[np.ndarray, np.ndarray]]) -> None:
        for cloud, (rows, votes) in results.items():
            self._open(cloud)[rows] = votes
            self._voted[cloud][rows] = True

    def _open(self, cloud: int) -> np.ndarray:
        if cloud not in self._votes:
            # Pages of zeros take no memory until a crop reaches them.
            self._votes[cloud] = np.zeros((self._sizes[cloud], self._classes), np.float32)
            self._voted[cloud] = np.zeros(self._sizes[cloud], bool)
        return self._votes[cloud]


def pool_scores(runs: Sequence[Scores]) -> Scores:
    """One confusion matrix over folds that were scored on different data."""
    if any(run.names != runs[0].names for run in runs):
        raise SettingsError("Runs with different classes cannot be pooled.")
    confusion = np.sum([run.confusion for run in runs], axis=0)
    partials = [run.partial for run in runs if run.partial is not None]
    partial = np.sum(partials, axis=0) if partials else None
    return Scores(runs[0].names, confusion, f"{len(runs)} runs pooled", partial=partial)


def spread(runs: Sequence[Scores]) -> dict[str, dict[str, Any]]:
    """The mean and the sample deviation of each score, over the runs that have it."""

    def over_runs(statistic: Callable[[list[float]], float], fewest: int) -> dict[str, Any]:
        def of(values: list[float | None]) -> float | None:
            present = [value for value in values if value is not None]
            return statistic(present) if len(present) >= fewest else None

        totals = {name: of([run.totals.get(name) for run in runs]) for name in runs[0].totals}
        return {**totals, "iou": {n: of([run.iou.get(n) for run in runs]) for n in runs[0].names}}

    return {"mean": over_runs(statistics.fmean, 1), "deviation": over_runs(statistics.stdev, 2)}
