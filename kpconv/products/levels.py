"""The height of a body of water, and whether it is a level lake or slopes like a river."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from rasterio import features
from scipy import ndimage

from kpconv.products.masks import RASTERIO_LOCK, transposed_grid

_SQUARE = 16  # metres. Within one, waves and noise cancel out.
_LEAST_LEVEL_SHARE = 0.7  # of a lake's squares. The rest may be a stream that feeds it.
_TOLERANCE, _SHORE_TOLERANCE = 0.1, 0.25  # metres: of returns from water, and of a shore
_OFF_LEVEL = 0.3  # metres, by which a square is no part of the lake
_LOWEST_BANKS = 5  # per cent: the outlet, and noise
_MOST_LOWERING = 0.5  # metres. Water that stands higher above its banks is no lake.
_UNSEEN_FALL = 1.5  # metres along a shore, which show a slope that too few returns cannot


class Body(NamedTuple):
    """Its shapes count pixels from the world's origin."""

    outline: shapely.Polygon
    level: float  # in metres. Of water that slopes, the median.
    flat: shapely.Geometry | None  # the part that lies at that level, unless the water slopes
    has_bed: bool  # A measured bed stays the terrain.


class Waters:
    """A survey's bodies of water, as windows of pixels from `low` up to `high`."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self.bodies, self._index = bodies, shapely.STRtree([body.outline for body in bodies])
        self._lock = threading.Lock()  # GEOS does not share a shape between threads safely.

    def mask(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The pixels whose centres lie in water."""
        shapes = [(outline, 0.0) for outline, _, _ in self._clipped(low, high)]
        return ~np.isnan(_painted(shapes, low, high))

    def levels(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """In metres, where a lake is the terrain. NaN elsewhere."""
        return _painted([(flat, level) for _, flat, level in self._clipped(low, high)], low, high)

    def describe(self, low: np.ndarray, high: np.ndarray) -> list[str]:
        """Words that change if the mask or the levels do."""
        return [f"{a.wkb_hex} {b.wkb_hex} {level}" for a, b, level in self._clipped(low, high)]

    def _clipped(
        self, low: np.ndarray, high: np.ndarray
    ) -> list[tuple[shapely.Geometry, shapely.Geometry, float]]:
        """Of each body in the window: its outline, the part that is terrain, and its level."""
        found, box = [], (*low.tolist(), *high.tolist())
        with self._lock:
            for number in sorted(self._index.query(shapely.box(*box))):
                body = self.bodies[number]
                flat = shapely.Polygon() if body.flat is None or body.has_bed else body.flat
                outline, flat = shapely.clip_by_rect([body.outline, flat], *box)
                if not outline.is_empty:
                    found.append((outline, flat, body.level))
        return found


def _painted(
    shapes: list[tuple[shapely.Geometry, float]], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    values = np.full(high - low, np.nan, np.float32)
    if drawn := [(shape, value) for shape, value in shapes if not shape.is_empty]:
        with RASTERIO_LOCK:
            features.rasterize(drawn, out=values, transform=transposed_grid(low))
    return values


def find_level(
    outline: shapely.Polygon, surface: np.ndarray, banks: np.ndarray, metres: float
) -> tuple[float, shapely.Geometry | None]:
    """The height, and the part that lies at it: None if the water slopes.

    `surface` and `banks` are (N, 3) samples, of which one may be empty. Their x and y count pixels
    of that many `metres`, and their heights are in metres.
    """
    side = max(_SQUARE / metres, 4)
    lowest_bank = np.percentile(banks[:, 2], _LOWEST_BANKS) if len(banks) else np.inf
    shore = _by_square(banks, side, ndimage.minimum)[1]
    if not len(surface):
        is_level = _is_level(shore, _SHORE_TOLERANCE)
        return (float(lowest_bank), outline) if is_level else (float(np.median(shore)), None)

    squares, heights = _by_square(surface, side, ndimage.median)
    level = float(np.median(surface[:, 2]))
    is_mostly_unseen = len(heights) < len(shore) / 2
    has_a_fall = is_mostly_unseen and np.ptp(np.percentile(shore, [10, 90])) > _UNSEEN_FALL
    if has_a_fall or not _is_level(heights, _TOLERANCE) or lowest_bank < level - _MOST_LOWERING:
        return level, None
    off = squares[np.abs(heights - level) > _OFF_LEVEL] * side
    flat = outline.difference(shapely.union_all(shapely.box(*off.T, *(off + side).T)))
    return float(min(level, lowest_bank)), flat


def _is_level(heights: np.ndarray, tolerance: float) -> bool:
    return np.mean(np.abs(heights - np.median(heights)) <= tolerance) >= _LEAST_LEVEL_SHARE


def _by_square(samples: np.ndarray, side: float, reduce: np.ufunc) -> tuple[np.ndarray, np.ndarray]:
    """The squares that hold samples, and one height for each."""
    squares, inverse = np.unique(samples[:, :2] // side, axis=0, return_inverse=True)
    if not len(squares):
        return squares, np.empty(0)
    return squares, np.array(reduce(samples[:, 2], inverse.ravel(), np.arange(len(squares))))
