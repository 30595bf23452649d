"""Places that a person should look at, ranked by what they cost."""

import contextlib
import math
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyproj

from kpconv.crs import horizontal_part, horizontal_system
from kpconv.io.geopackage import write_points
from kpconv.io.ownership import Opener

LAYER = "places"
_SURROUNDINGS = 15  # metres around a place that the viewer shows too


class Place(NamedTuple):
    """In its file's own units."""

    kind: str
    cost: float
    description: str
    x: float
    y: float
    box: tuple[float, float, float, float]  # the lowest x and y, and the highest


class Found(NamedTuple):
    place: Place
    file: str
    crs: str | None
    metres_in_unit: float
    viewed: tuple[str, ...]  # the files or the folder that show it


class Entry(NamedTuple):
    """A place in a list that has those of several files."""

    place: Place
    file: str
    crs: str | None
    command: str  # that opens it in the viewer


def rank_places(found: Sequence[Found]) -> list[Entry]:
    """The costliest first."""
    ranked = sorted(found, key=lambda each: (-each.place.cost, each.place.x, each.place.y))
    return [
        Entry(place, file, crs, _view_command(viewed, place, metres_in_unit, rank))
        for rank, (place, file, crs, metres_in_unit, viewed) in enumerate(ranked, 1)
    ]


def _view_command(paths: Sequence[str], place: Place, metres_in_unit: float, rank: int) -> str:
    (left, bottom, right, top), more = place.box, _SURROUNDINGS / metres_in_unit
    box = left - more, bottom - more, right + more, top + more
    digits = max(round(math.log10(metres_in_unit)), 0)  # to about a metre
    paths = [f"./{path}" if path.startswith("-") else path for path in paths]
    options = ["--box", *(f"{end:.{digits}f}" for end in box), "--out", f"place_{rank}.html"]
    return " ".join(["kpconv view", shlex.join(paths), *options])


def save_places(
    path: Path, entries: Sequence[Entry], opener: Opener, crs: str | None = None
) -> None:
    """A layer has one system: that of most places, or `crs` if there are none.

    The fields x and y are in each file's own.
    """
    systems = Counter(horizontal_part(entry.crs) for entry in entries if entry.crs)
    crs = systems.most_common(1)[0][0] if systems else horizontal_part(crs)
    own_xy = np.reshape([(entry.place.x, entry.place.y) for entry in entries], (-1, 2))
    xy = own_xy.copy()
    for other in systems:
        if horizontal_system(other) != horizontal_system(crs):
            rows = [n for n, entry in enumerate(entries) if horizontal_part(entry.crs) == other]
            with contextlib.suppress(pyproj.exceptions.ProjError):  # A site's own grid has no way.
                move = pyproj.Transformer.from_crs(other, crs, always_xy=True)
                xy[rows] = np.transpose(move.transform(*xy[rows].T))

    def texts(values: Iterable[str]) -> np.ndarray:
        return np.array([text.encode(errors="replace").decode() for text in values], object)

    columns = {
        "rank": np.arange(1, len(entries) + 1, dtype=np.int32),
        "kind": texts(entry.place.kind for entry in entries),
        "cost": np.array([entry.place.cost for entry in entries], float),
        "description": texts(entry.place.description for entry in entries),
        "file": texts(entry.file for entry in entries),
        "x": own_xy[:, 0],
        "y": own_xy[:, 1],
        "command": texts(entry.command for entry in entries),
    }
    with opener(path) as stream:
        write_points(stream, LAYER, xy, columns, crs)
