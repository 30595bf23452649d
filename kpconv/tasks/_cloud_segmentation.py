"""A label for each point of large clouds."""

from pathlib import Path
from typing import Any

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.data._labels import class_codes
from kpconv.data._loader import Loader
from kpconv.data._sampling import PotentialSampler
from kpconv.io import write_cloud
from kpconv.metrics import RunningVotes, Scores, rescale_rows
from kpconv.tasks._task import Seen, Tally, Task, Validation, iou_line


class VotingValidation(Validation):
    def __init__(self, task: Task, loader: Loader, folder: Path) -> None:
        super().__init__(task, loader, folder)
        self.votes = RunningVotes(loader.clouds.sizes.tolist(), len(task.config.classes))

    def add(self, seen: Seen) -> None:
        super().add(seen)
        self.votes.add(seen.cloud, seen.rows, seen.probabilities)

    def vote_scores(self) -> Scores:
        tally: Tally = self.task.tally_type(self.task.config)
        for cloud, (rows, votes) in self.votes.results().items():
            tally.add(self.loader.clouds[cloud].labels[rows], votes.argmax(axis=1))
        return tally.scores()

    def state(self) -> dict[Any, Any]:
        return self.votes.results()

    def restore(self, state: dict[Any, Any]) -> None:
        self.votes.restore(state)


class _CloudValidation(VotingValidation):
    def conclude(self, scores: Scores) -> tuple[Scores, dict[str, str]]:
        this_pass, voted = (
            Scores(s.names, rescale_rows(s.confusion, self.loader.clouds.class_points))
            for s in (scores, self.vote_scores())
        )
        lines = {"val_IoUs.txt": iou_line(this_pass.iou), "vote_IoUs.txt": iou_line(voted.iou)}
        return this_pass, lines

    def write_snapshot(self, epoch: int) -> None:
        # Indexed by IGNORED, the last entry marks an ignored label or a cell without a vote.
        codes = np.append(class_codes(self.task.config).astype(np.int32), np.int32(IGNORED))
        sampler = self.loader.sampler
        for cloud, (rows, votes) in self.votes.results().items():
            source, cells = self.loader.sources[cloud], self.loader.clouds[cloud]
            classes = np.full(len(cells), IGNORED)
            classes[rows] = votes.argmax(axis=1)
            predicted = np.where(cells.inverse >= 0, classes[cells.inverse], IGNORED)
            xyz = np.concatenate([part.xyz for part in source.read()])
            write_cloud(
                self.folder / f"val_preds_{epoch}" / f"{source.name}.ply",
                Cloud(
                    xyz,
                    {"preds": codes[predicted], "class": codes[cells.truth]},
                    predicted_classes=self.task.config.classes,
                ),
            )
            if (
                isinstance(sampler, PotentialSampler)
                and sampler.potentials
                and cloud in sampler.potentials
            ):
                write_cloud(
                    self.folder / "potentials" / f"{source.name}.ply",
                    Cloud(cells.xyz[sampler.landmarks(cloud)], {"pots": sampler.potentials[cloud]}),
                )


class CloudSegmentation(Task):
    validation_type = _CloudValidation
