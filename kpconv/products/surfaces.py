"""The terrain, the surface and the canopy, from pixels of classified points.

They are computed in blocks that are fixed in the world, so they do not depend on how a survey is
cut into files.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import QhullError
from threadpoolctl import threadpool_limits

from kpconv.products.canopy import PIT_REACH, without_pits
from kpconv.products.levels import Waters
from kpconv.products.masks import closed, nearest_hits
from kpconv.products.pixels import BLOCK, Key, Pixels, by_block, overlaps
from kpconv.runtime import in_parallel

REACH = 120  # metres, from which ground can shape the terrain under a roof
_WIDEST_GAP = 30  # metres without any point, such as a canal, that the rasters still cover
_MOST_GAP_PIXELS = 600  # It bounds the work where pixels are finer than 5 cm.
_COARSE, RIM = 8, 24  # in pixels: a square of the coarse terrain, and the rim around a piece
_PIECE = 2  # blocks along the side of what is triangulated at once


class Surfaces(NamedTuple):
    """Of one block, as (BLOCK, BLOCK) float32 with NaN for no data."""

    dtm: np.ndarray
    dsm: np.ndarray
    chm: np.ndarray
    codes: np.ndarray  # uint8: of each pixel's highest point, or 0


class Terrain:
    def __init__(self, pixels: Pixels, metres_in_z: float = 1) -> None:
        self.pixels, self.metres_in_z = pixels, metres_in_z
        self.waters = Waters([])  # The caller sets a survey's before any height is asked for.
        self.piece = functools.cache(self._interpolate)  # its heights, with a rim of RIM pixels
        self.surfaces = functools.lru_cache(32)(self._surfaces)
        self._gap = 2 * math.ceil(np.clip(_WIDEST_GAP / pixels.metres, 6, _MOST_GAP_PIXELS) / 2)
        self.rim = max(self._gap, RIM)  # the pixels around a piece whose points fill its own
        self._far = math.ceil(min(REACH / pixels.metres, 1000) / _COARSE)  # in coarse squares

    def prepare(self, keys: Iterable[Key] | None = None) -> None:
        """Compute on several threads what would otherwise be computed on a block's first use."""
        for_each_piece(self.piece, self.pixels.blocks if keys is None else keys)

    def block(self, key: Key, rim: int = 1) -> np.ndarray:
        """The heights of the pixels' centres, with `rim` more pixels on each side."""
        i, j = (place % _PIECE * BLOCK + RIM - rim for place in key)
        return self.piece(piece_of(key))[i : i + BLOCK + 2 * rim, j : j + BLOCK + 2 * rim]

    def blocks_in_reach(self, piece: Key) -> list[Key]:
        """Those whose points can change a piece's surfaces."""
        return blocks_around(piece, max(RIM + self._far * _COARSE, self.rim + PIT_REACH))

    def has_water(self, key: Key) -> bool:
        return bool(self.waters.describe(np.multiply(key, BLOCK), np.add(key, 1) * BLOCK))

    def inputs(self, piece: Key) -> Iterator[np.ndarray]:
        """All that a piece's surfaces and objects are made from, which is far quicker to find."""
        yield np.array([*piece, self.pixels.metres, self.metres_in_z])
        yield np.frombuffer(" ".join(self.waters.describe(*bounds_of(piece, RIM))).encode(), "u1")
        yield self._known_ground(piece, self._lake_levels(piece))
        yield (used := self.pixels.bounds("top", *bounds_of(piece, self.rim + PIT_REACH)))
        for name in ("top", "canopy", "roof", "roof_count", "count", "water_count"):
            yield self.pixels.window(name, *used)

    def under(self, xy: np.ndarray) -> np.ndarray:
        """Bilinear. NaN where there is no ground within reach."""
        places, heights = self.pixels.places(xy), np.full(len(xy), np.nan)
        for key, rows in by_block(*np.floor(places).astype(np.int64).T):
            inside = places[rows] - np.multiply(key, BLOCK) + 0.5
            heights[rows] = ndimage.map_coordinates(self.block(key), inside.T, np.float64, 1)
        return heights

    def heights_above(self, xyz: np.ndarray) -> np.ndarray:
        """(N,) float32. NaN for a point that is nowhere, too."""
        return (xyz[:, 2] - self.under(np.nan_to_num(xyz)[:, :2])).astype(np.float32)

    def _surfaces(self, key: Key) -> Surfaces:
        gap, rim = self._gap, self.rim + PIT_REACH
        low, high = np.multiply(key, BLOCK), np.add(key, 1) * BLOCK
        top, codes = self.pixels.highest("top", low - rim, high + rim)
        is_hit, own = ~np.isnan(top), (slice(PIT_REACH, -PIT_REACH),) * 2
        covered = closed(is_hit, gap + 1)[rim:-rim, rim:-rim] | self.waters.mask(low, high)
        (rows, columns), is_close = nearest_hits(is_hit, self.rim, self.pixels.metres)
        terrain = self.block(key, PIT_REACH)
        dtm = np.where(covered, terrain[own], np.nan)
        canopy = self.pixels.highest("canopy", low - rim, high + rim)[0][rows, columns]
        chm = self.canopy_heights(np.where(is_close, canopy, np.nan), terrain)[own] + 0 * dtm
        nearest, is_close = (rows[own], columns[own]), is_close[own]
        dsm = np.where(covered, np.fmax(np.where(is_close, top[nearest], np.nan), dtm), np.nan)
        codes = np.where(is_close & covered, codes[nearest], np.uint8(0))
        dtm, dsm, chm = (heights.astype(np.float32) for heights in (dtm, dsm, chm))
        return Surfaces(dtm, dsm, chm, codes)

    def canopy_heights(self, canopy: np.ndarray, terrain: np.ndarray) -> np.ndarray:
        """From the z of each pixel's highest plant, or NaN: heights with no pits, or 0."""
        return without_pits(np.fmax(canopy - terrain, 0), self.pixels.metres, self.metres_in_z)

    def _interpolate(self, piece: Key) -> np.ndarray:
        levels = self._lake_levels(piece)
        heights = _fill(self._known_ground(piece, levels))
        return np.where(np.isnan(levels), heights, levels).astype(np.float32)

    def _lake_levels(self, piece: Key) -> np.ndarray:
        return self.waters.levels(*bounds_of(piece, RIM)) / self.metres_in_z

    def _known_ground(self, piece: Key, levels: np.ndarray) -> np.ndarray:
        """Wide gaps are first spanned on a coarse grid, so that the fine one needs a narrow rim."""
        (low, high), far = bounds_of(piece, RIM), self._far
        ground, lake = self.pixels.ground(low, high), ~np.isnan(levels)
        ground[:2, lake], ground[2, lake] = np.argwhere(lake).T + 0.5, levels[lake]
        squares = np.isfinite(ground[2]).reshape(-1, _COARSE, len(ground[2]) // _COARSE, _COARSE)
        i, j = np.nonzero(~squares.any(axis=(1, 3)))
        if len(i):
            coarse = self.pixels.ground(low - far * _COARSE, high + far * _COARSE, _COARSE)
            centres = i * _COARSE + _COARSE // 2, j * _COARSE + _COARSE // 2
            # A little askew: a regular lattice has no one triangulation.
            askew = np.sin(np.add(centres, low[:, None]).T @ [[12.9, 4.1], [78.2, 7.7]]).T / 50
            # Rounded, or an edit far away would change the last digits, and with them `inputs`.
            z = _fill(coarse)[i + far, j + far].astype(np.float32)
            ground[:, *centres] = np.where(np.isnan(z), np.nan, [*(centres + askew), z])
        return ground


def for_each_piece(triangulate: Callable[[Key], object], keys: Iterable[Key]) -> None:
    """On several threads, for the pieces that hold those blocks."""
    if pieces := sorted(set(map(piece_of, keys))):
        # SciPy solves a tiny system for each triangle, which BLAS's threads make far slower.
        with threadpool_limits(1, "blas"):
            list(in_parallel(triangulate, pieces))


def piece_of(key: Key) -> Key:
    return key[0] // _PIECE, key[1] // _PIECE


def bounds_of(piece: Key, rim: int) -> tuple[np.ndarray, np.ndarray]:
    """A piece's first pixel and the one after its last, with `rim` more on each side."""
    side = _PIECE * BLOCK
    return np.multiply(piece, side) - rim, np.add(piece, 1) * side + rim


def blocks_around(piece: Key, rim: int) -> list[Key]:
    """A piece's own, and those within `rim` pixels of it."""
    return [key for key, _, _ in overlaps(*bounds_of(piece, rim))]


def _fill(ground: np.ndarray) -> np.ndarray:
    """The height at every pixel's centre, from the mean points (3, X, Y) of those that have any.

    Only the pixels around the gaps need triangulating, which on open land are few.
    """
    if np.isnan(ground[2]).all():
        return ground[2]
    for axis in (1, 2):  # A gap of one pixel is halfway between its two sides.
        lines = np.moveaxis(ground, axis, 1)
        i, j = np.nonzero(np.isnan(lines[2, 1:-1]))
        lines[:, i + 1, j] = (lines[:, i, j] + lines[:, i + 2, j]) / 2
    gaps, z = np.isnan(ground[2]), ground[2].copy()
    if gaps.any():
        shore = ground[:, ndimage.binary_dilation(gaps) & ~gaps]
        try:
            z[gaps] = LinearNDInterpolator(shore[:2].T, shore[2])(np.argwhere(gaps) + 0.5)
        except QhullError:  # Fewer than three points, or all in a line.
            z[gaps] = np.nan
    if (outside := np.isnan(z)).any():
        z = z[tuple(ndimage.distance_transform_edt(outside, None, False, True))]
    # On a slope, the mean of a pixel's points is higher or lower than its centre.
    offsets = np.nan_to_num(np.indices(z.shape) + 0.5 - ground[:2])
    return z + (np.array(np.gradient(z)) * offsets).sum(axis=0)
