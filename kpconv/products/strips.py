"""Steps between flight strips: where two of them put the same ground at different heights.

The strips of one file are told apart by their point source ID. Files that overlap are compared too.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kpconv.data.labels import LAS_GROUND
from kpconv.products.places import Place

STRIP = "point_source_id"
_SQUARE, _SPACING = 5, 10  # metres. A quarter of the land is sample enough.
_FEWEST_POINTS, _FEWEST_SQUARES = 3, 10
_STEEPEST = np.tan(np.radians(10))  # On steeper ground, a shift sideways looks like a step.
_FURTHEST = 1.5  # metres between two strips' centres. Tiles that only adjoin have 2.5.
_LEAST_STEP = 0.1  # metres


class GroundSamples:
    """The ground in squares of the map, with a row for each strip in each square."""

    def __init__(self) -> None:
        self.keys = np.zeros((0, 3), np.int64)  # sorted: the square's column and row, and the strip
        self.sums = np.zeros(
            (0, 3, 4)
        )  # of (1, x, y) times (1, x, y, z), in metres from its corner

    def add(
        self, points: np.ndarray, scales: tuple[float, float], strips: np.ndarray | None = None
    ) -> None:
        """`scales` are the metres in a unit of the map, and of height."""
        rows = np.flatnonzero((points["code"] == LAS_GROUND) & points["is_real"])
        for axis in (0, 1):
            along = points["xyz"][rows, axis] * scales[0]
            rows = rows[along - np.floor(along / _SPACING) * _SPACING < _SQUARE]
        xyz = points["xyz"][rows] * [scales[0], *scales]
        squares = np.floor(xyz[:, :2] / _SPACING)
        terms = np.column_stack([np.ones(len(rows)), xyz[:, :2] - squares * _SPACING, xyz[:, 2]])
        keys = np.column_stack([squares, np.zeros(len(rows)) if strips is None else strips[rows]])
        self.merge(keys.astype(np.int64), terms[:, :3, None] * terms[:, None])

    def merge(self, keys: np.ndarray, sums: np.ndarray) -> None:
        """Take in more rows, and add up those that have one key."""
        keys, sums = np.concatenate([self.keys, keys]), np.concatenate([self.sums, sums])
        keys = keys[order := np.lexsort(keys.T[::-1])]
        starts = np.flatnonzero(np.diff(keys, axis=0, prepend=keys[:1] - 1).any(axis=1))
        self.keys, self.sums = keys[starts], np.add.reduceat(sums[order], starts)


def steps_within(samples: GroundSamples, metres_in_unit: float) -> list[Place]:
    """Between the strips of one file."""
    return [
        step.place(f"strip {step.upper}", f"strip {step.lower}", metres_in_unit)
        for step in _find_steps(samples)
    ]


def steps_between(
    files: Mapping[str, GroundSamples], metres_in_unit: float
) -> dict[str, list[Place]]:
    """For each of the named files, its steps to the others."""
    names, places = sorted(files), {name: list[Place]() for name in files}
    whole = GroundSamples()  # in which each file is one strip
    keys = [files[name].keys * [1, 1, 0] + [0, 0, number] for number, name in enumerate(names)]
    whole.merge(
        np.vstack([whole.keys, *keys]), np.vstack([whole.sums, *(files[n].sums for n in names)])
    )
    for step in _find_steps(whole):
        pair = names[step.upper], names[step.lower]
        for name in pair:
            places[name].append(step.place(*pair, metres_in_unit))
    return places


class _Step(NamedTuple):
    upper: int  # a strip
    lower: int
    height: float  # in metres
    squares: np.ndarray  # (N, 2): where the two were compared

    def place(self, upper: str, lower: str, metres_in_unit: float) -> Place:
        """It lies at the middle of the overlap, and costs as much as a bump of that size."""
        area = len(self.squares) * _SPACING**2
        middle = np.hypot(*(self.squares - np.median(self.squares, axis=0)).T).argmin()
        left, bottom = (self.squares[middle] * _SPACING / metres_in_unit).tolist()
        side = _SQUARE / metres_in_unit
        words = (
            f"The ground of {upper} lies {self.height:.2f} m above that of {lower}, "
            f"over about {area:,} m²."
        )
        box = left, bottom, left + side, bottom + side
        cost = float(f"{area * self.height**2:.3g}")
        return Place("step", cost, words, left + side / 2, bottom + side / 2, box)


def _find_steps(samples: GroundSamples) -> Iterator[_Step]:
    """In each square, a strip is compared with the next one there. The median decides."""
    has_enough = samples.sums[:, 0, 0] >= _FEWEST_POINTS
    keys, sums = samples.keys[has_enough], samples.sums[has_enough]
    rows = np.flatnonzero((keys[:-1, :2] == keys[1:, :2]).all(axis=1))
    rises = _rises(sums[rows], sums[rows + 1])
    rows, rises = rows[np.isfinite(rises)], rises[np.isfinite(rises)]
    pairs = np.column_stack([keys[rows, 2], keys[rows + 1, 2]])
    distinct, counts = np.unique(pairs, axis=0, return_counts=True)
    for first, second in distinct[counts >= _FEWEST_SQUARES].tolist():
        is_theirs = (pairs == (first, second)).all(axis=1)
        if abs(rise := float(np.median(rises[is_theirs]))) >= _LEAST_STEP:
            upper, lower = (second, first) if rise > 0 else (first, second)
            yield _Step(upper, lower, abs(rise), keys[rows[is_theirs], :2])


def _rises(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The height between two parallel planes, fitted to each pair of sums; NaN if it is unsound."""
    centres, spread = [], np.zeros((len(first), 2, 3))
    for sums in (first, second):
        centres.append(centre := sums[:, 0, 1:] / sums[:, 0, :1])
        spread += sums[:, 1:, 1:] - sums[:, 1:, :1] * centre[:, None]
    slope = (np.linalg.pinv(spread[:, :, :2]) @ spread[:, :, 2:])[:, :, 0]
    apart = centres[1] - centres[0]
    is_sound = (np.hypot(*slope.T) < _STEEPEST) & (np.hypot(*apart[:, :2].T) < _FURTHEST)
    return np.where(is_sound, apart[:, 2] - (slope * apart[:, :2]).sum(axis=1), np.nan)
