"""One pass over a file of any size: its true and predicted classes, and a sample of its points."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud, join_clouds, match_field
from kpconv.data.edits import Fingerprint
from kpconv.data.labels import (
    LAS_CLASS_NAMES,
    LAS_NO_LABEL,
    LAS_UNCLASSIFIED,
    allowed_classes,
    class_of_the_rest,
    classes_of,
    find_label_field,
    has_las_labels,
    holds_predictions,
    read_codes,
    read_meant_codes,
    usable_points,
)
from kpconv.io.formats import read_chunks
from kpconv.metrics import Scores, scores_of
from kpconv.settings import CellSettings, ClassScheme
from kpconv.settings.data import MOST_CLASSES

NO_CODE = -(2**31)  # of a withheld or noise point, and of every point without such a field
_UNCLASSIFIED = {NO_CODE, *LAS_NO_LABEL, LAS_UNCLASSIFIED}


def output_name(cloud: Cloud, name: str) -> str | None:
    """A field that `predict` writes, under the other name that it took if this one was in use."""
    taken = next((own for own in cloud.predicted_fields if own.endswith(name)), name)
    return match_field(taken, cloud.fields)


def find_output(cloud: Cloud, name: str) -> np.ndarray | None:
    return cloud.fields.get(output_name(cloud, name) or "")


def stored_codes(cloud: Cloud, config: CellSettings) -> tuple[np.ndarray, np.ndarray]:
    """Each point's true code and its predicted one."""
    truth = predicted = np.full(len(cloud), NO_CODE)
    if config.label_field or (
        find_label_field(cloud, config) and not holds_predictions(cloud, config)
    ):
        # A prediction's classes say what the codes mean, as its model's do in a test.
        scored = config.replace(classes=config.classes or cloud.predicted_classes)
        truth = np.where(usable_points(cloud, scored), read_meant_codes(cloud, scored), NO_CODE)
    if (values := find_output(cloud, "preds")) is not None:
        alone = Cloud(cloud.xyz, {"preds": values}, name=cloud.name)
        predicted = read_codes(alone, CellSettings(label_field="preds"))
    return truth, predicted


def count_pairs(truth: np.ndarray, predicted: np.ndarray) -> Counter[tuple[int, int]]:
    pairs, counts = np.unique((truth << 32) + (predicted - NO_CODE), return_counts=True)
    keys = zip((pairs >> 32).tolist(), (pairs % 2**32 + NO_CODE).tolist(), strict=True)
    return Counter(dict(zip(keys, counts.tolist(), strict=True)))


@dataclass(frozen=True)
class FileLabels:
    """A whole file's points by their pair of codes, and the classes that the codes stand for."""

    classes: dict[str, list[int]]
    pairs: Counter[tuple[int, int]]
    has_truth: bool
    has_prediction: bool
    rest: int | None = None  # in a ground-only file, the class of code 1, which is no truth

    @classmethod
    def of(
        cls, cloud: Cloud, pairs: Counter[tuple[int, int]], config: CellSettings
    ) -> "FileLabels":
        """`cloud` is any part of the file."""
        truths, predictions = ({pair[side] for pair in pairs} for side in (0, 1))
        is_las = has_las_labels(cloud, config)
        # An unclassified LAS file has the field too. So many codes number objects, not classes.
        if (is_las and truths <= _UNCLASSIFIED) or len(truths) > MOST_CLASSES:
            truths = set()
        truths, predictions = truths - {NO_CODE}, predictions - {NO_CODE}
        labels = truths - set(LAS_NO_LABEL) if is_las else truths
        # In a prediction, a negative code is a point without a vote or a label.
        codes = sorted(code for code in labels | predictions if code >= 0 or not predictions)
        names = LAS_CLASS_NAMES if is_las else {}
        found = {names.get(code, f"class_{code}"): [code] for code in codes[:MOST_CLASSES]}
        classes = config.classes or (cloud.predicted_classes if predictions else {}) or found
        rest = None
        if is_las and predictions:
            rest = class_of_the_rest(truths, config.replace(classes=classes))
        return cls(classes, pairs, bool(truths and classes), bool(predictions and classes), rest)

    def places(self, codes: Iterable[int] | np.ndarray) -> np.ndarray:
        """The place of each code's class; -1 for a code of no class, or of several."""
        labels = classes_of(np.asarray(codes), ClassScheme(classes=self.classes))
        return np.where(labels < len(self.classes), labels, -1)

    def true_places(self, codes: np.ndarray) -> np.ndarray:
        """As `places`, for the truth: there, a ground-only file's code 1 is of several classes."""
        places = self.places(codes)
        return places if self.rest is None else np.where(places == self.rest, -1, places)

    def _table(self) -> np.ndarray:
        """Labels by predicted classes, with a last row and column for the codes of no class."""
        config, (truths, predictions) = (
            ClassScheme(classes=self.classes),
            zip(*self.pairs, strict=True),
        )
        table = np.zeros(np.add(allowed_classes(config).shape, 1), np.int64)
        places = classes_of(np.array(truths), config), self.places(predictions)
        np.add.at(table, places, list(self.pairs.values()))
        return table

    def counts(self, predicted: bool) -> dict[str, int]:
        if not (self.has_prediction if predicted else self.has_truth):
            return {}
        return dict(
            zip(self.classes, self._table().sum(axis=int(not predicted)).tolist(), strict=False)
        )

    def scores(self) -> Scores | None:
        if not (self.has_truth and self.has_prediction):
            return None
        allowed = allowed_classes(ClassScheme(classes=self.classes))
        return scores_of(list(self.classes), self._table()[:-1, :-1], allowed, self.rest)


@dataclass(frozen=True)
class FileSummary:
    points: int
    unplaced: int  # points with a coordinate that is not finite; they are in no sample
    corners: np.ndarray  # (2, 3), in the file's units
    labels: FileLabels
    sample: Cloud
    fingerprint: Fingerprint


def summarize_file(path: Path, config: CellSettings, most: int) -> FileSummary:
    """The sample is the whole file, in order, if that has no more than `most` points."""
    rng, pairs = np.random.default_rng(0), Counter[tuple[int, int]]()
    parts, fingerprint = list[Cloud](), Fingerprint()
    random_keys, points, placed = np.empty(0), 0, 0
    corners = np.array([[np.inf] * 3, [-np.inf] * 3])
    for cloud in read_chunks(path, config.columns):
        points += len(cloud)
        fingerprint.add(cloud)
        pairs += count_pairs(*stored_codes(cloud, config))
        cloud = cloud[np.isfinite(cloud.xyz).all(axis=1)]
        placed += len(cloud)
        both = np.vstack([corners, cloud.xyz]) if placed > len(cloud) else cloud.xyz
        corners = np.array([both.min(axis=0, initial=np.inf), both.max(axis=0, initial=-np.inf)])
        parts, random_keys = (
            [join_clouds([*parts, cloud])],
            np.append(random_keys, rng.random(len(cloud))),
        )
        if len(random_keys) > most:
            kept = np.sort(np.argpartition(random_keys, most)[:most])
            parts, random_keys = [parts[0][kept]], random_keys[kept]
    sample = replace(parts[0], name=path.name)
    return FileSummary(
        points, points - placed, corners, FileLabels.of(sample, pairs, config), sample, fingerprint
    )
