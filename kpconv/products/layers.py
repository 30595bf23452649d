"""`objects.gpkg`: the buildings, the trees and the water of a whole delivery."""

import contextlib
import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyproj
import shapely

from kpconv.crs import horizontal_part, horizontal_system
from kpconv.io.geopackage import Columns, PolygonLayers
from kpconv.io.ownership import State, standing_of, write_output
from kpconv.products.buildings import Buildings, Roofs, join_roofs
from kpconv.products.pixels import Key
from kpconv.products.survey import Survey

_log = logging.getLogger(__name__)

OBJECTS = "objects.gpkg"
_FORMAT_VERSION = 1
_FIELDS: dict[str, dict[str, type]] = {
    "buildings": {"area": float, "ground_level": float, "height": float},
    "trees": {"x": float, "y": float, "height": float, "area": float},
    "water": {"area": float, "level": float, "is_level": bool},
}
_HEIGHTS = ("ground_level", "height", "level")

# A layer's name, polygons that count pixels, and their fields: heights are in metres.
_Rows = tuple[str, np.ndarray, Columns]


def write_objects(folder: Path, surveys: Sequence[Survey]) -> None:
    """Unless they would be the same. A file that may hold a user's work is renamed first."""
    path, marks = folder / OBJECTS, [survey.object_marks() for survey in surveys]
    systems = Counter(horizontal_part(t.facts.crs) for s in surveys for t in s.tiles if t.facts.crs)
    crs = systems.most_common(1)[0][0] if systems else None
    first = next((s for s in surveys if horizontal_part(s.tiles[0].facts.crs) == crs), None)
    scales = first.tiles[0].facts.scales if first else (1, 1)
    job = {"objects": _digest(surveys, marks)}
    record = standing_of(path, trust_time=True).record
    if record and record.job == job:
        return
    with PolygonLayers(_FIELDS, crs) as layers:
        for survey, own in zip(surveys, marks, strict=True):
            for rows in itertools.chain(_buildings_and_trees(survey, own), [_water(survey)]):
                layers.add(*_on_the_map(rows, survey, crs, scales))
            survey.make_room(most_blocks=0)
        _set_edits_aside(path)
        with write_output(path, folder, job) as stream:
            layers.save(stream)


def _digest(surveys: Sequence[Survey], marks: Sequence[dict[Key, str]]) -> str:
    digest = hashlib.sha256(f"{_FORMAT_VERSION} {marks}".encode())
    for survey in surveys:
        digest.update(f"{survey.tiles[0].facts.crs}".encode())
        for body in survey.scene.terrain.waters.bodies:
            digest.update(body.outline.wkb + f"{body.level} {body.flat is None}".encode())
    return digest.hexdigest()[:20]


def _buildings_and_trees(survey: Survey, marks: dict[Key, str]) -> Iterator[_Rows]:
    """A piece at a time. Only the roofs that reach a piece's edge wait for the rest."""

    def rows_of(found: Buildings) -> _Rows:
        fields = {"ground_level": found.ground_level, "height": found.height}
        return "buildings", found.outline, fields

    pixels, waiting = survey.scene.pixels, []
    for piece, mark in marks.items():
        buildings, cut, trees = survey.objects(piece, mark)
        waiting.append(cut)
        yield rows_of(buildings)
        x, y = trees.top.T * pixels.side
        yield "trees", trees.crown, {"x": x, "y": y, "height": trees.height}
    if waiting:
        roofs = Roofs(*map(np.concatenate, zip(*waiting, strict=True)))
        yield rows_of(join_roofs(roofs, pixels.metres))


def _water(survey: Survey) -> _Rows:
    bodies = survey.scene.terrain.waters.bodies
    fields = {
        "level": np.array([body.level for body in bodies], float),
        "is_level": np.array([body.flat is not None for body in bodies], bool),
    }
    return "water", np.array([body.outline for body in bodies], object), fields


def _on_the_map(rows: _Rows, survey: Survey, crs: str | None, scales: tuple[float, float]) -> _Rows:
    """In the layers' system, where a unit of the map and one of height are `scales` metres."""
    (layer, shapes, fields), facts = rows, survey.tiles[0].facts
    shapes = shapely.transform(shapes, lambda xy: xy * facts.side)
    heights = {name: (z / scales[1]).round(3) for name, z in fields.items() if name in _HEIGHTS}
    area = shapely.area(shapes) * (facts.scales[0] / scales[0]) ** 2
    fields = fields | heights | {"area": area.round(2)}
    if facts.crs and horizontal_system(facts.crs) != horizontal_system(crs):
        with contextlib.suppress(pyproj.exceptions.ProjError):  # A site's own grid has no way.
            move = pyproj.Transformer.from_crs(horizontal_part(facts.crs), crs, always_xy=True)
            shapes = shapely.transform(shapes, move.transform, interleaved=False)
            if "x" in fields:
                fields["x"], fields["y"] = move.transform(fields["x"], fields["y"])
    return layer, shapes, fields


def _set_edits_aside(path: Path) -> None:
    """While a GIS has the file open, its edits are in a log beside it, which must go with it."""
    log = path.with_suffix(".gpkg-wal")
    is_ours = standing_of(path).state is State.UNCHANGED
    if not path.exists() or (is_ours and not (log.exists() and log.stat().st_size)):
        return
    names = (path.with_suffix(f".earlier-{n}.gpkg") for n in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    for suffix in (".gpkg-wal", ".gpkg-shm", ".gpkg"):
        with contextlib.suppress(FileNotFoundError):
            path.with_suffix(suffix).rename(aside.with_suffix(suffix))
    _log.warning("%s may hold edits, and is now %s.", path, aside.name)
