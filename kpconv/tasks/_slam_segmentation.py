"""A label for each point of each scan in a sequence."""

from pathlib import Path
from typing import Any

import numpy as np

from kpconv.config import Config
from kpconv.data._labels import class_codes
from kpconv.data._loader import Loader
from kpconv.io._atomic import write_atomically
from kpconv.metrics import Scores, confusion_matrix, rescale_rows
from kpconv.tasks._task import Seen, Task, Validation, iou_line


class _SlamValidation(Validation):
    """Each crop is a whole frame, so a frame's latest predictions replace its earlier ones."""

    def __init__(self, task: Task, loader: Loader, folder: Path) -> None:
        super().__init__(task, loader, folder)
        self.frame_confusions: dict[int, np.ndarray] = {}

    def add(self, seen: Seen) -> None:
        cells, config = self.loader.clouds[seen.cloud], self.task.config
        predicted = seen.probabilities.argmax(axis=1)[cells.point_rows(slice(None))]
        self.tally.add(cells.truth, predicted)
        self.frame_confusions[seen.cloud] = confusion_matrix(
            cells.truth, predicted, len(config.classes)
        )
        name = self.loader.sources[seen.cloud].name
        with write_atomically(self.folder / "val_preds" / f"{name}.npy") as stream:
            np.save(stream, class_codes(config)[predicted])

    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        rescaled = rescale_rows(scores.confusion, self.loader.clouds.class_points)
        this_pass = Scores(scores.names, rescaled)
        so_far = Scores(scores.names, np.sum(list(self.frame_confusions.values()), axis=0))
        lines = {"subpart_IoUs.txt": iou_line(this_pass.iou), "val_IoUs.txt": iou_line(so_far.iou)}
        return this_pass, lines

    def state(self) -> dict[Any, Any]:
        return self.frame_confusions

    def restore(self, state: dict[Any, Any]) -> None:
        self.frame_confusions = state


class SlamSegmentation(Task):
    validation_type = _SlamValidation

    def validation_config(self) -> Config:
        return super().validation_config().replace(crop_shape="whole")
