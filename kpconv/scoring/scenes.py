"""`kpconv test` on scenes: a row for each file, and how well the ground was found."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.data.frame import in_metres
from kpconv.data.labels import (
    LAS_GROUND,
    LAS_NO_LABEL,
    LAS_NOISE,
    LAS_UNCLASSIFIED,
    LAS_WATER,
    allowed_classes,
    classes_of,
    count_codes,
    ground_class,
    has_las_labels,
    read_meant_codes,
    usable_points,
)
from kpconv.data.source import Source
from kpconv.errors import SettingsError
from kpconv.inference.labelling import Labelling
from kpconv.io.ownership import write_output
from kpconv.metrics import Scores
from kpconv.products.layout import propose_resolution
from kpconv.products.pixels import Pixels
from kpconv.products.places import Entry, rank_places, save_places
from kpconv.products.surfaces import Terrain
from kpconv.scoring.disagreements import Disagreements
from kpconv.scoring.instances import InstanceJudge
from kpconv.scoring.tester import Judge
from kpconv.settings import CellSettings
from kpconv.specs import SHAPE_TASKS
from kpconv.tasks.task import Tally, Task

_log = logging.getLogger(__name__)

# LAS's codes for no label, for growth too low to tell from the ground, and for noise.
_NOT_JUDGED = (IGNORED, *LAS_NO_LABEL, 3, *LAS_NOISE)
_GROUND_SCORES = ("ground_error", "terrain_rmse")
_PLACES_SHOWN = 10


def judge_for(task: Task, classes: dict[str, list[int]], places: Path | None = None) -> Judge:
    """`places` is a GeoPackage to write, of where the labels and the model disagree."""
    if task.config.task not in SHAPE_TASKS:
        return _SceneJudge(task, classes, places)
    if places:
        raise SettingsError("--places is for scenes, and this model is for shapes.")
    if classes:
        raise SettingsError("--class is for scenes. Shapes are scored in the model's own classes.")
    return Judge(task)


class _SceneJudge(Judge):
    def __init__(self, task: Task, classes: dict[str, list[int]], review: Path | None) -> None:
        super().__init__(task)
        self._model, self._files = task.config, list[dict[str, Any]]()
        self._config, self._places = _match_classes(task.config, classes)
        self.tally, self._ground = Tally(self._config), ground_class(self._config)
        self.instances = InstanceJudge(self._model, self._config, self._places)
        self._review = review
        self._disagreements = Disagreements(self._config, self._model, self._places)

    def add(self, source: Source, labelling: Labelling) -> None:
        tally, done, las_codes = Tally(self._config), 0, set[int]()
        ground = _GroundCheck(self._config, self._model, self._ground, labelling.counts.density)
        # The cells hold neither the codes nor the points, so the file is read again for those.
        if self._config is self._model and self._ground is None and not self._review:
            self.unlisted.update(dict(labelling.counts.unlisted))
            labelling.add_to(tally)
        else:
            for cloud in source.read():
                rows, usable = (
                    slice(done, done := done + len(cloud)),
                    usable_points(cloud, self._model),
                )
                cloud, found = cloud[usable], labelling.classes(rows)[usable]
                if self._review:
                    probabilities = labelling.probabilities(rows)[usable]
                    self._disagreements.add(source, labelling, cloud, probabilities)
                codes = read_meant_codes(cloud, self._config)
                labels = classes_of(codes, self._config)
                self.unlisted += count_codes(codes[labels == IGNORED])
                if has_las_labels(cloud, self._config):
                    las_codes.update(np.unique(codes).tolist())
                tally.add(labels, self._places[found])
                if self._ground is not None:
                    ground.add(cloud, labels, found, self._places[found])
        scores = tally.scores_of_file(las_codes)
        self.by_file.append(scores)
        path = source.files[0] if source.files else source.name
        row = {"path": str(path), **scores.totals, "iou": scores.iou}
        if self._ground is not None:
            # An unclassified file does not say that none of its points is ground.
            row |= dict.fromkeys(_GROUND_SCORES) if scores.accuracy is None else ground.result()
        self._files.append(row)

    def scores(self) -> Scores:
        scores, details = super().scores(), dict[str, Any]()
        for key in _GROUND_SCORES if self._ground is not None else ():
            values = [file[key] for file in self._files if file[key] is not None]
            details[key] = float(np.mean(values)) if values else None
        unseen = scores.confusion[:, scores.confusion.sum(axis=1) == 0].sum()
        if unseen > 0.1 * scores.confusion.sum():
            _log.warning(
                "Many points are predicted as classes that no label has. If these files are only "
                "partly classified, list their code for the rest in each class that it may be."
            )
        details["files"] = sorted(self._files, key=_path)
        if self._review and scores.accuracy is not None:
            entries = rank_places(self._disagreements.places())
            save_places(self._review, entries, write_output)
            first = [_described(entry) for entry in entries[:_PLACES_SHOWN]]
            details["places"] = {"count": len(entries), "first": first}
        return replace(scores, details=details)


def _described(entry: Entry) -> dict[str, Any]:
    place, file, _, command = entry
    shown = {name: getattr(place, name) for name in ("x", "y", "cost", "description")}
    return {"file": file, **shown, "command": command}


def _path(file: dict[str, Any]) -> str:
    return str(file["path"])


def _match_classes(
    model: CellSettings, classes: dict[str, list[int]]
) -> tuple[CellSettings, np.ndarray]:
    """The classes to score, and which of them each class of the model counts as.

    That is the one of its name, or else the one with its code. Any other is always wrong.
    """
    if not classes:
        return model, np.arange(len(model.classes))
    scored, places, spare = dict(classes), [], -(2**31)
    for number, (name, (code, *_)) in enumerate(model.classes.items()):
        owners = [other for other, codes in classes.items() if code in codes]
        match = owners[0] if name not in classes and len(owners) == 1 else name
        scored.setdefault(match, [spare + number])
        places.append(list(scored).index(match))
    shared = model.model_dump(include=set(CellSettings.model_fields) - {"instance_sizes"})
    return CellSettings(**shared | {"classes": scored}), np.array(places)


class _GroundCheck:
    """Water counts as ground."""

    def __init__(
        self, config: CellSettings, model: CellSettings, ground: int | None, density: float
    ) -> None:
        self._config, self._ground, self._wrong, self._judged = config, ground, 0, 0
        self._is_water = np.array([name == "water" for name in model.classes])
        self._terrains = TerrainComparison(density)

    def add(self, cloud: Cloud, labels: np.ndarray, found: np.ndarray, places: np.ndarray) -> None:
        codes, allowed = read_meant_codes(cloud, self._config), allowed_classes(self._config)
        is_ground = np.array([n == "water" for n in self._config.classes])
        is_ground[self._ground] = True
        may_be, may_not_be = allowed @ is_ground, allowed @ ~is_ground
        real = (labels != IGNORED) & ~may_not_be[labels]
        judged = (labels != IGNORED) & (may_be != may_not_be)[labels]
        if cloud.las_codes and LAS_GROUND in list(self._config.classes.values())[self._ground or 0]:
            real |= codes == LAS_WATER
            judged = (judged | (labels == IGNORED)) & ~np.isin(codes, _NOT_JUDGED)
        predicted = is_ground[places] | self._is_water[found]
        self._wrong += int(((real != predicted) & judged).sum())
        self._judged += int(judged.sum())
        self._terrains.add(in_metres(cloud, self._config), real, predicted)

    def result(self) -> dict[str, float | None]:
        error = self._wrong / self._judged if self._judged else None
        return {"ground_error": error, "terrain_rmse": self._terrains.rmse()}


class TerrainComparison:
    """The terrain of the true ground and that of the ground found, made in the same way."""

    def __init__(self, density: float) -> None:
        side = propose_resolution(density)
        self._pixels = Pixels(side, side), Pixels(side, side)

    def add(self, xyz: np.ndarray, real: np.ndarray, found: np.ndarray) -> None:
        for pixels, is_ground in zip(self._pixels, (real, found), strict=True):
            pixels.add(xyz, np.where(is_ground, LAS_GROUND, LAS_UNCLASSIFIED).astype(np.uint8))

    def rmse(self) -> float | None:
        """Over the pixels that both cover; None if either has no ground."""
        real, found = map(Terrain, self._pixels)
        real.prepare()
        found.prepare()
        squares = count = 0.0
        for key in self._pixels[0].blocks:
            errors = real.surfaces(key).dtm - found.block(key)[1:-1, 1:-1]
            squares, count = squares + np.nansum(errors**2.0), count + np.isfinite(errors).sum()
        return float(np.sqrt(squares / count)) if count else None
