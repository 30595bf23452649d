"""The tasks on scenes: a label for each point of large clouds, or of each scan in a sequence."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.config import Config, has_context, pyramid_spec
from kpconv.data.crops import crop_axes
from kpconv.data.disk import release
from kpconv.data.labels import class_codes, label_codes
from kpconv.data.loader import Loader
from kpconv.data.sampling import PotentialSampler
from kpconv.features.table import frames_of
from kpconv.features.terrain import WIDE_REACH
from kpconv.io import ply, write_cloud
from kpconv.io.files import write_atomically
from kpconv.metrics import Scores, rescale
from kpconv.specs import BUCKET_IN_CELLS
from kpconv.tasks.task import CropResult, Tally, Task, Validation, VotingValidation, iou_line


class _CloudValidation(VotingValidation):
    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        counts = self.loader.clouds.class_points
        this_pass, voted = rescale(scores, counts), rescale(self.vote_scores(), counts)
        lines = {"val_IoUs.txt": iou_line(this_pass.iou), "vote_IoUs.txt": iou_line(voted.iou)}
        return this_pass, lines

    def write_snapshot(self, epoch: int) -> None:
        sampler = self.loader.sampler
        for cloud in self.votes.clouds():
            source, cells = self.loader.sources[cloud], self.loader.clouds[cloud]
            with write_atomically(self.folder / f"val_preds_{epoch}/{source.name}.ply") as stream:
                ply.write_parts(stream, self._voted_parts(cloud), len(cells.inverse))
            if (
                isinstance(sampler, PotentialSampler)
                and sampler.potentials
                and cloud in sampler.potentials
            ):
                write_cloud(
                    self.folder / "potentials" / f"{source.name}.ply",
                    Cloud(
                        cells.xyz[sampler.candidates(cloud)], {"pots": sampler.potentials[cloud]}
                    ),
                )

    def _voted_parts(self, cloud: int) -> Iterator[Cloud]:
        config, cells = self.task.config, self.loader.clouds[cloud]
        codes, classes = label_codes(config), self.votes.classes(cloud)
        for points, xyz in self.loader.sources[cloud].positions():
            rows = cells.inverse[points]
            predicted = np.where(rows >= 0, classes[rows.clip(min=0)], IGNORED)
            fields = {"preds": codes[predicted], "class": codes[cells.truth[points]]}
            release(cells.inverse)
            yield Cloud(xyz, fields, predicted_classes=config.classes)


class CloudSegmentation(Task):
    validation_type = _CloudValidation

    @property
    def halo_width(self) -> float:
        """As far as a window reaches, then its context, then the terrain under that."""
        config = self.config
        width = 2 * (config.crop_radius + config.cell_size)
        if has_context(config):
            width += pyramid_spec(config).reach()[1] / min(config.augment_scale[0], 1)
        if "world" in frames_of(config.features):
            width += (WIDE_REACH + 1) * BUCKET_IN_CELLS * config.cell_size
        return width if crop_axes(config).any() else 0


class _SlamValidation(Validation):
    """Each crop is a whole frame, so a frame's latest predictions replace its earlier ones."""

    def __init__(self, task: Task, loader: Loader, folder: Path) -> None:
        super().__init__(task, loader, folder)
        self.frame_confusions: dict[int, np.ndarray] = {}

    def add(self, crop: CropResult) -> None:
        cells, config = self.loader.clouds[crop.cloud], self.task.config
        predicted = crop.probabilities.argmax(axis=1)[cells.point_rows(slice(None))]
        self.tally.add(cells.truth, predicted)
        frame = Tally(config)
        frame.add(cells.truth, predicted)
        self.frame_confusions[crop.cloud] = frame.confusion
        name = self.loader.sources[crop.cloud].name
        with write_atomically(self.folder / "val_preds" / f"{name}.npy") as stream:
            np.save(stream, class_codes(config)[predicted])

    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        this_pass, frames = (
            rescale(scores, self.loader.clouds.class_points),
            Tally(self.task.config),
        )
        frames.confusion = np.sum(list(self.frame_confusions.values()), axis=0)
        so_far = frames.scores()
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
