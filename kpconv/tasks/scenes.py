"""The tasks on scenes: a label for each point of large clouds, or of each scan in a sequence."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.data.cells import Role
from kpconv.data.labels import class_codes, label_codes
from kpconv.data.loader import Loader
from kpconv.data.sampling import PotentialSampler
from kpconv.io import ply, write_cloud
from kpconv.io.disk import release
from kpconv.io.files import write_atomically
from kpconv.metrics import Scores, rescale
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
                ply.write_parts(stream, self._voted_parts(cloud), len(cells.truth))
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
            is_member = cells.point_roles[points] == Role.MEMBER
            predicted = np.where(is_member, classes[cells.point_cells[points]], IGNORED)
            fields = {"preds": codes[predicted], "class": codes[cells.truth[points]]}
            release(cells.point_cells, cells.point_roles)
            yield Cloud(xyz, fields, predicted_classes=config.classes)


class CloudSegmentation(Task):
    validation_type = _CloudValidation


class _SlamValidation(Validation):
    """Each crop is a whole frame, so a frame's latest predictions replace its earlier ones."""

    def __init__(self, task: Task, loader: Loader, folder: Path) -> None:
        super().__init__(task, loader, folder)
        self.frame_confusions: dict[int, np.ndarray] = {}

    def add(self, crop: CropResult) -> None:
        cells, config = self.loader.clouds[crop.cloud], self.task.config
        predicted = crop.probabilities.argmax(axis=1)[cells.point_cells]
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
    validates_whole_clouds = True
