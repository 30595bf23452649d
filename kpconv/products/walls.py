"""From a roof's outline in pixels to one of straight walls, square where the pixels allow it.

A ring is cut into the walls that explain it at the least cost: each wall has a price, and so has
each pixel's squared distance from its wall. A wall that follows the building's main axes is cheaper
than one in any other direction, so corners come out square unless the roof is round or oblique.
"""

from typing import NamedTuple

import numpy as np
import shapely

from kpconv.products.masks import polygons_in

_WALL_COST, _SKEW_COST = 3.5, 5  # in squared pixels: of any wall, and more for one off the axes
_COARSEST_PIXEL = 0.4  # metres. In finer ones, gutters and the scan's pattern would become walls.
_MOST_ENDS_IN_A_WALL = 150  # It bounds the work on a long ring.
_FARTHEST_CORNER = 2.5  # pixels from where two walls part. Walls that meet farther off get a step.
_LEAST_OVERLAP = 0.7  # with the pixels, as an IoU


class _Wall(NamedTuple):
    start: np.ndarray  # where it parts from the wall before
    sums: np.ndarray  # (6,) over its points: 1, x, y, xx, xy and yy
    axis: int | None  # 0 or 1, if it follows one


class _Cut(NamedTuple):
    walls: list[_Wall]
    cost: float


def straighten(roof: shapely.Polygon, metres: float) -> shapely.Polygon:
    """`roof` follows the edges of pixels, whose side is 1 here and that many `metres`."""
    origin, scale = np.array(roof.bounds[:2]), max(_COARSEST_PIXEL / metres, 1)
    rings = [_Ring(ring, origin, scale) for ring in shapely.get_rings(roof)]
    # A shed has too few pixels for free walls to show its axes, but its box does.
    guesses = _commonest_direction(rings[0].cut(None).walls), _direction_of_box(roof)
    best, angle = min(((rings[0].cut(a), a) for a in guesses), key=lambda pair: pair[0].cost)
    angle = _fitted_direction(best.walls, angle)
    cuts = [ring.cut(angle).walls for ring in rings]
    angle = _fitted_direction([wall for walls in cuts for wall in walls], angle)
    shell, *holes = (_corners(walls, angle, scale) + origin for walls in cuts)
    if len(shell) >= 3:
        drawn = shapely.Polygon(shell, [hole for hole in holes if len(hole) >= 3])
        parts = polygons_in(shapely.make_valid(drawn, method="structure"))
        largest = max(parts, key=shapely.area, default=shapely.Polygon())
        common = largest.intersection(roof).area
        if common >= _LEAST_OVERLAP * (largest.area + roof.area - common):
            return largest
    return roof.simplify(scale)


class _Ring:
    """The middles of a ring's pixel edges, and every run of them that may be a wall."""

    def __init__(self, ring: shapely.LinearRing, origin: np.ndarray, scale: float) -> None:
        steps = shapely.get_coordinates(shapely.segmentize(ring.normalize(), 1)) - origin
        points = (steps[1:] + steps[:-1]) / 2
        # The point farthest from the middle is at a corner, so no wall is cut there.
        first = np.square(points - points.mean(axis=0)).sum(axis=1).argmax()
        self._points = points = np.roll(points, -first, axis=0)
        numbered = shapely.linestrings(np.c_[points, np.arange(len(points))])
        kept = shapely.simplify(numbered, 0.4 * scale, preserve_topology=False)
        self._ends = shapely.get_coordinates(kept, include_z=True)[:, 2].astype(int)
        self._ends[-1] = len(points)
        x, y = points.T
        terms = np.c_[np.ones(len(x)), x, y, x * x, x * y, y * y]
        self._totals = np.vstack([np.zeros(6), terms.cumsum(axis=0)])[self._ends]
        self._unit = scale**3  # More points, each farther off.
        # Row n holds the runs that stop at end n + 1, the shortest first.
        count = len(self._ends) - 1
        self._starts = np.arange(count)[:, None] - np.arange(min(count, _MOST_ENDS_IN_A_WALL))
        self._scatter = _scatter(self._totals[1:, None] - self._totals[self._starts.clip(min=0)])

    def cut(self, angle: float | None) -> _Cut:
        """The cheapest, for main axes at that `angle`, or for none."""
        half, cosine, sine = self._scatter
        options = [half - np.hypot(cosine, sine)]
        if angle is not None:
            along = cosine * np.cos(2 * angle) + sine * np.sin(2 * angle)
            options = [half - along, half + along, options[0] + _SKEW_COST * self._unit]
        costs = np.min(options, axis=0) + _WALL_COST * self._unit

        best, lengths = np.zeros(len(costs) + 1), []
        for row, own in enumerate(costs):
            totals = own[: row + 1] + best[row::-1][: len(own)]
            lengths.append(length := totals.argmin())
            best[row + 1] = totals[length]

        walls, end = [], len(costs)
        while end:
            length = lengths[end - 1]
            start, option = end - 1 - length, np.argmin([o[end - 1, length] for o in options])
            axis = None if angle is None or option == 2 else int(option)
            sums = self._totals[end] - self._totals[start]
            walls.append(_Wall(self._points[self._ends[start]], sums, axis))
            end = start
        return _Cut(walls[::-1], best[-1])


def _scatter(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(h, c, s): the squared distances from a line at the angle a are h - c cos 2a - s sin 2a."""
    count, x, y, xx, xy, yy = np.moveaxis(sums, -1, 0)
    xx, xy, yy = xx - x * x / count, xy - x * y / count, yy - y * y / count
    return (xx + yy) / 2, (xx - yy) / 2, xy


def _directions(sums: np.ndarray) -> np.ndarray:
    _, cosine, sine = _scatter(sums)
    return np.arctan2(sine, cosine) / 2


def _commonest_direction(walls: list[_Wall]) -> float:
    """The one that most of the walls' length follows, or is square to."""
    sums = np.array([wall.sums for wall in walls])
    angles, lengths = _directions(sums), sums[:, 0]
    agreement = np.exp(8 * (np.cos(4 * (angles[:, None] - angles)) - 1))  # within about 5 degrees
    return float(angles[(agreement @ lengths**1.5).argmax()])


def _direction_of_box(roof: shapely.Polygon) -> float:
    first, second = shapely.get_coordinates(shapely.oriented_envelope(roof))[:2]
    return float(np.arctan2(*(second - first)[::-1]))


def _fitted_direction(walls: list[_Wall], angle: float) -> float:
    """The axes that fit best the walls which follow them."""
    square = [wall for wall in walls if wall.axis is not None]
    if not square:
        return angle
    _, cosine, sine = _scatter(np.array([wall.sums for wall in square]))
    signs = np.array([-1 if wall.axis else 1 for wall in square])
    return float(np.arctan2(sine @ signs, cosine @ signs) / 2)


def _corners(walls: list[_Wall], angle: float, scale: float) -> np.ndarray:
    """(N, 2): where each wall meets the one before."""
    sums = np.array([wall.sums for wall in walls])
    middles, angles = sums[:, 1:3] / sums[:, :1], _directions(sums)
    for number, wall in enumerate(walls):
        if wall.axis is not None:
            angles[number] = angle + wall.axis * np.pi / 2
    ways = np.c_[np.cos(angles), np.sin(angles)]
    corners = []
    for number, wall in enumerate(walls):
        (p, u), (q, v) = ((middles[n], ways[n]) for n in (number - 1, number))
        if abs(turn := _cross(u, v)) > 1e-6:
            corner = p + u * _cross(q - p, v) / turn
            if np.hypot(*(corner - wall.start)) <= _FARTHEST_CORNER * scale:
                corners.append(corner)
                continue
        step = [p + u * (u @ (wall.start - p)), q + v * (v @ (wall.start - q))]
        if np.hypot(*(step[1] - step[0])) > scale / 2:
            corners += step
        elif abs(turn) > 1e-6:
            corners.append(np.mean(step, axis=0))
        else:  # It is one wall, so it goes on along the same line.
            middles[number] = step[0] if number else middles[number]
            corners += step if not number else []
    return np.reshape(corners, (-1, 2))


def _cross(u: np.ndarray, v: np.ndarray) -> float:
    return u[0] * v[1] - u[1] * v[0]
