"""Where a model goes wrong on its validation data."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.data._cells import Crop
from kpconv.data._disk import row_slices
from kpconv.geometry import grid_subsample
from kpconv.inference._labelling import Labelling
from kpconv.inference._predictor import load_labeller
from kpconv.inference._scoring import scored_sources
from kpconv.metrics import Scores

_AREAS = 3
_SECONDS = 60  # after which no further cloud is begun


@dataclass(frozen=True)
class Area:
    place: str
    crop: Crop
    predicted: np.ndarray

    @property
    def wrong(self) -> int:
        return int(((self.crop.labels >= 0) & (self.crop.labels != self.predicted)).sum())


def find_mistakes(model: Path, data: list[Path], device: str | None) -> tuple[Scores, list[Area]]:
    """Scores as `kpconv test` gives them, and the crops with the most wrong cells."""
    labeller = load_labeller(model, device, {})
    sources, where = scored_sources(model, labeller.config, data)
    tally, start = labeller.task.tally_type(labeller.config), time.monotonic()
    areas: list[Area] = []
    done = 0
    for number in np.random.default_rng(0).permutation(len(sources)):
        labelling = labeller.label(sources[number], votes=1, labelled=sources[number].labelled)
        labelling.add_to(tally)
        areas += _worst_areas(labelling, sources[number].name)
        areas = sorted(areas, key=lambda area: -area.wrong)[:_AREAS]
        done += 1
        if time.monotonic() - start > _SECONDS:
            break
    scores = tally.scores()
    protocol = f"{done:,} of {len(sources):,} clouds: {where}"
    return Scores(scores.names, scores.confusion, protocol, scores.details), areas


def _worst_areas(labelling: Labelling, name: str) -> list[Area]:
    cells, config = labelling.cells, labelling.task.config
    if len(cells) == 0:
        return []
    slices = [slice(None)] if config.crop_shape == "whole" else list(row_slices(len(cells)))
    predicted = np.concatenate(
        [labelling.task.decide(labelling.votes[s], cells.labels[s]) for s in slices]
    )
    wrong = cells.xyz[(cells.labels >= 0) & (cells.labels != predicted)]
    squares = grid_subsample(wrong, config.crop_radius)
    centres, weights = squares.points, np.bincount(squares.inverse)
    areas: list[Area] = []
    while weights.any() and len(areas) < (1 if config.crop_shape == "whole" else _AREAS):
        centre = centres[weights.argmax()]
        crop = cells.crop(0, centre, config)
        place = (
            name
            if config.crop_shape == "whole"
            else f"{name}, at x {centre[0]:.1f} m, y {centre[1]:.1f} m"
        )
        areas.append(Area(place, crop, predicted[crop.rows]))
        weights[np.linalg.norm((centres - centre)[:, :2], axis=1) < 2 * config.crop_radius] = 0
    return areas
