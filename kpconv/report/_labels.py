"""The predicted and the true classes that a labelled file holds."""

from dataclasses import dataclass

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data._labels import classes_of, find_label_field, read_codes, usable_points
from kpconv.errors import DataError
from kpconv.metrics import Scores, confusion_matrix


@dataclass(frozen=True)
class FileLabels:
    names: list[str]
    predicted: np.ndarray  # places in `names`, or IGNORED
    truth: np.ndarray | None

    @classmethod
    def of(cls, cloud: Cloud) -> "FileLabels":
        field = next((name for name in cloud.predicted_fields if name.endswith("preds")), "preds")
        if cloud.find(field) is None:
            raise DataError(
                f"{cloud.name} is not a prediction: it has no field 'preds'. "
                f"It has: {', '.join(cloud.fields) or 'none'}."
            )
        predicted = read_codes(cloud, Config(label_field=field))
        has_truth = find_label_field(cloud, Config()) is not None
        truth = read_codes(cloud, Config()) if has_truth else None
        found = np.unique(predicted if truth is None else np.concatenate([predicted, truth]))
        numbered = {f"class_{code}": [code] for code in found[found >= 0].tolist()}
        config = Config(classes=cloud.predicted_classes or numbered or ["class_0"])
        if truth is not None:
            truth = np.where(usable_points(cloud, config), classes_of(truth, config), IGNORED)
            # An unclassified LAS file has the field too, with one code throughout.
            if cloud.las_codes and np.isin(cloud.fields["classification"], (0, 1)).all():
                truth = None
        return cls(list(config.classes), classes_of(predicted, config), truth)

    def counts(self) -> list[int]:
        return np.bincount(self.predicted[self.predicted >= 0], minlength=len(self.names)).tolist()

    def scores(self) -> Scores | None:
        if self.truth is None:
            return None
        voted = self.predicted >= 0
        matrix = confusion_matrix(self.truth[voted], self.predicted[voted], len(self.names))
        return Scores(self.names, matrix)
