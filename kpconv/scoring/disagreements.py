"""`kpconv test --places`: the objects where a file's labels and a model disagree."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.data.blocks import group
from kpconv.data.frame import crs_for, frame_of
from kpconv.data.labels import (
    allowed_classes,
    class_of_the_rest,
    classes_of,
    ground_class,
    has_las_labels,
    label_names,
    read_meant_codes,
)
from kpconv.data.source import Source
from kpconv.inference.labelling import Labelling
from kpconv.products.codes import is_standard
from kpconv.products.places import Found, Place
from kpconv.settings import CellSettings

_SPACINGS_IN_A_SQUARE, _CELLS_IN_A_SQUARE = 2, 2  # whichever is more
_FEWEST_POINTS = 5  # of an object
# Where the model gives a label this probability, either is as likely to be wrong as the other.
# A network is sure of itself even where it errs, so that is far below a half.
_EVEN_ODDS = 1e-3
_LEAST_PROBABILITY = 1e-9

# What is kept of the points that share a square, a label and a prediction.
_PATCH = np.dtype(
    [
        ("square", "i8", 2),
        ("label", "i4"),
        ("found", "i4"),
        ("file", "i4"),
        ("points", "i8"),
        ("area", "f8"),  # in square metres
        ("evidence", "f8"),  # the sum of the logarithms of the label's probability
        ("xy", "f8", 2),  # their mean, in the file's units
    ]
)


@dataclass
class _Scene:
    """Files whose objects may run on from one into the next."""

    side: float  # of a square, in metres
    crs: str | None
    metres_in_unit: float
    patches: list[np.ndarray] = field(default_factory=list)


class Disagreements:
    """`places` says which of the scored classes each class of the model counts as."""

    def __init__(self, scored: CellSettings, model: CellSettings, places: np.ndarray) -> None:
        self._scored, self._model, self._places = scored, model, places
        self._files, self._scenes = list[Path](), dict[object, _Scene]()
        # Beside the labels there is one for a code that only says that a point is not ground.
        self._names = [*label_names(scored), "as off the ground"]

    def add(
        self, source: Source, labelling: Labelling, cloud: Cloud, probabilities: np.ndarray
    ) -> None:
        """Some usable points of a source, with the probability of each of the model's classes."""
        path = source.files[0] if source.files else Path(source.name)
        self._files += [path] if self._files[-1:] != [path] else []
        labels, allowed = self._labels_of(cloud, labelling)
        found = probabilities.argmax(axis=1)
        # A label that the model cannot give is no mistake of the file's.
        is_judged = (labels != IGNORED) & (allowed.sum(axis=1) > 0)[labels]
        rows = np.flatnonzero(is_judged & ~allowed[labels, found])
        if len(rows) == 0:
            return
        cloud, labels, found = cloud[rows], labels[rows], found[rows]
        own = (probabilities[rows] * allowed[labels]).sum(axis=1).clip(min=_LEAST_PROBABILITY)

        frame, density = frame_of(cloud, self._model), labelling.counts.density
        is_joined = source.footprint is not None and not source.footprint.overlaps
        side = max(_SPACINGS_IN_A_SQUARE / density**0.5, _CELLS_IN_A_SQUARE * self._model.cell_size)
        scene = self._scenes.setdefault(
            source.footprint.system if source.footprint and is_joined else path,
            _Scene(side, crs_for(cloud, self._model), frame.scales[0]),
        )
        squares = frame.in_metres(cloud.xyz)[:, :2] // scene.side
        keys, owners = np.unique(np.c_[squares, labels, found], axis=0, return_inverse=True)
        patches, owners = np.zeros(len(keys), _PATCH), owners.ravel()
        patches["square"], (patches["label"], patches["found"]) = keys[:, :2], keys[:, 2:].T
        patches["file"], patches["points"] = len(self._files) - 1, np.bincount(owners)
        patches["area"] = patches["points"] / density
        patches["evidence"] = np.bincount(owners, np.log(own))
        for axis in (0, 1):
            patches["xy"][:, axis] = np.bincount(owners, cloud.xyz[:, axis]) / patches["points"]
        scene.patches.append(patches)

    def _labels_of(self, cloud: Cloud, labelling: Labelling) -> tuple[np.ndarray, np.ndarray]:
        """Each point's label, and for each label the classes of the model that agree with it."""
        scored, codes = self._scored, read_meant_codes(cloud, self._scored)
        labels, allowed = classes_of(codes, scored), allowed_classes(scored)
        is_off_ground = np.zeros(len(scored.classes), bool)
        if has_las_labels(cloud, scored) and (ground := ground_class(scored)) is not None:
            is_off_ground[:] = [name != "water" for name in scored.classes]
            is_off_ground[ground] = False
            present = labelling.counts.las_codes
            own_codes = [code for code in present if not is_standard(code)]
            is_unnamed = (labels == IGNORED) & np.isin(codes, own_codes)
            is_rest = labels == class_of_the_rest(present, scored)
            labels = np.where(is_unnamed | is_rest, len(allowed), labels)
        return labels, np.vstack([allowed, is_off_ground])[:, self._places]

    def places(self) -> list[Found]:
        found = []
        for scene in self._scenes.values():
            patches = np.concatenate(scene.patches)
            objects = _objects_in(patches)
            is_large = (np.bincount(objects, patches["points"]) >= _FEWEST_POINTS)[objects]
            patches, (order, _, bounds) = patches[is_large], group(objects[is_large, None])
            found += [self._place(patches[order[start:end]], scene) for start, end in bounds]
        return found

    def _place(self, patches: np.ndarray, scene: _Scene) -> Found:
        """It costs its area, times the chance that the label is what is wrong."""
        points, area = int(patches["points"].sum()), patches["area"].sum()
        probability = np.exp(patches["evidence"].sum() / points)
        cost = area * _EVEN_ODDS / (_EVEN_ODDS + probability)

        xy, half = patches["xy"], scene.side / scene.metres_in_unit / 2
        # One of its own points, since the middle of a ring or a bend lies outside it.
        offsets = xy - np.average(xy, axis=0, weights=patches["points"])
        middle = patches[np.hypot(*offsets.T).argmin()]
        said = self._names[middle["label"]]
        seen = list(self._model.classes)[np.bincount(patches["found"], patches["points"]).argmax()]
        words = f"{points:,} points are labelled {said}, and the model takes them for {seen}."
        box = tuple(np.append(xy.min(axis=0) - half, xy.max(axis=0) + half).tolist())
        x, y = middle["xy"].tolist()
        place = Place("disagreement", float(f"{cost:.3g}"), words, x, y, box)
        files = tuple(str(self._files[number]) for number in np.unique(patches["file"]))
        return Found(
            place, str(self._files[middle["file"]]), scene.crs, scene.metres_in_unit, files
        )


def _objects_in(patches: np.ndarray) -> np.ndarray:
    """A number for each patch. Those of one label whose squares touch have the same."""
    apart = np.column_stack([patches["square"], 2 * patches["label"]])
    first, second = KDTree(apart).query_pairs(1.5, output_type="ndarray").T
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(len(apart),) * 2)
    return connected_components(links, directed=False)[1]
