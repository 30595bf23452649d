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

from kpconv.products.pixels import BLOCK, Key, Pixels, by_block, overlaps
from kpconv.runtime import in_parallel

REACH = 120  # metres, from which ground can shape the terrain under a roof
_WIDEST_GAP = 30  # metres without any point, such as a canal, that the rasters still cover
_MOST_GAP_PIXELS = 600  # It bounds the work where pixels are finer than 5 cm.
_SPACING_WINDOWS, _FARTHEST_FILL = (3, 12), 8  # metres
_COARSE, RIM = 8, 24  # in pixels: a square of the coarse terrain, and the rim around a piece
_PIECE = 2  # blocks along the side of what is triangulated at once


class Surfaces(NamedTuple):
    """Of one block, as (BLOCK, BLOCK) float32 with NaN for no data."""

    dtm: np.ndarray
    dsm: np.ndarray
    chm: np.ndarray
    codes: np.ndarray  # uint8: of each pixel's highest point, or 0


class Terrain:
    def __init__(self, pixels: Pixels) -> None:
        self.pixels = pixels
        self.piece = functools.cache(self._interpolate)  # its heights, with a rim of RIM pixels
        self.surfaces = functools.lru_cache(32)(self._surfaces)
        self._gap = 2 * math.ceil(np.clip(_WIDEST_GAP / pixels.metres, 6, _MOST_GAP_PIXELS) / 2)
        self._far = math.ceil(min(REACH / pixels.metres, 1000) / _COARSE)  # in coarse squares

    def prepare(self, keys: Iterable[Key] | None = None) -> None:
        """Compute on several threads what would otherwise be computed on a block's first use."""
        for_each_piece(self.piece, self.pixels.blocks if keys is None else keys)

    def block(self, key: Key) -> np.ndarray:
        """The heights of the pixels' centres, with one more pixel on each side."""
        i, j = (place % _PIECE * BLOCK + RIM - 1 for place in key)
        return self.piece(piece_of(key))[i : i + BLOCK + 2, j : j + BLOCK + 2]

    def blocks_in_reach(self, piece: Key) -> list[Key]:
        """Those whose points can change a piece's surfaces."""
        return [key for key, _, _ in overlaps(*bounds_of(piece, RIM + self._far * _COARSE))]

    def inputs(self, piece: Key) -> Iterator[np.ndarray]:
        """All that a piece's surfaces are made from. That is far quicker to find than they are."""
        yield self._known_ground(piece)
        for name in ("top", "canopy"):
            yield self.pixels.window(name, *bounds_of(piece, max(self._gap, RIM)))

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
        metres, gap = self.pixels.metres, self._gap
        low, high = np.multiply(key, BLOCK) - gap, np.add(key, 1) * BLOCK + gap
        (top, codes), own = self.pixels.highest("top", low, high), (slice(gap, -gap),) * 2
        is_hit = ~np.isnan(top)
        covered = ndimage.minimum_filter(ndimage.maximum_filter(is_hit, gap + 1), gap + 1)[own]
        dtm = np.where(covered, self.block(key)[1:-1, 1:-1], np.nan)
        nearest, is_close = _nearest_hits(is_hit, gap, metres)
        canopy = self.pixels.highest("canopy", low, high)[0]
        top = np.where(is_close, top[nearest], np.nan)
        canopy = np.where(is_close, canopy[nearest], np.nan)
        codes = np.where(is_close & covered, codes[nearest], np.uint8(0))
        dsm = np.where(covered, np.fmax(top, dtm), np.nan)
        chm = np.fmax(canopy - dtm, 0 * dtm)
        dtm, dsm, chm = (heights.astype(np.float32) for heights in (dtm, dsm, chm))
        return Surfaces(dtm, dsm, chm, codes)

    def _interpolate(self, piece: Key) -> np.ndarray:
        return _fill(self._known_ground(piece)).astype(np.float32)

    def _known_ground(self, piece: Key) -> np.ndarray:
        """Wide gaps are first spanned on a coarse grid, so that the fine one needs a narrow rim."""
        (low, high), far = bounds_of(piece, RIM), self._far
        ground = self.pixels.ground(low, high)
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


def _nearest_hits(is_hit: np.ndarray, rim: int, metres: float) -> tuple[tuple, np.ndarray]:
    """For each pixel within the `rim`: the nearest that a pulse hit, and whether it is close.

    Close means within the spacing of the points there, so that a sparse scan keeps its roofs in
    fine pixels, and a dense one does not spread its trees over a canal.
    """
    margin = min(max(math.ceil((_FARTHEST_FILL + max(_SPACING_WINDOWS) / 2) / metres), 3), rim)
    cut, own = rim - margin, (slice(margin, -margin),) * 2
    hits = is_hit[cut : len(is_hit) - cut, cut : len(is_hit) - cut]
    distances, places = ndimage.distance_transform_edt(~hits, return_indices=True)
    rows, columns = places[0][own], places[1][own]
    # A small window tells a sparse scan from a dense one beside it, and a large one is steadier.
    shares = [
        ndimage.uniform_filter(hits.astype(np.float32), math.ceil(window / metres) | 1)
        for window in _SPACING_WINDOWS
    ]
    spacing = np.maximum(np.minimum(*shares)[rows, columns], 1e-9) ** -0.5
    reach = np.clip(1.5 * spacing, 2, max(_FARTHEST_FILL / metres, 2))
    return (rows + cut, columns + cut), (distances[own] <= reach) & hits.any()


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
