"""The buildings and the trees of one piece of a survey."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from kpconv.products.buildings import (
    NO_BUILDINGS,
    NO_ROOFS,
    Buildings,
    Roofs,
    find_roofs,
    join_roofs,
    roof_mask,
)
from kpconv.products.canopy import PIT_REACH
from kpconv.products.masks import closed, nearest_hits, odd_side
from kpconv.products.pixels import Key
from kpconv.products.surfaces import RIM, Terrain, bounds_of
from kpconv.products.trees import NO_TREES, Trees, find_trees

_WIDEST_SPACING = 8  # metres between returns. No object is spread over a wider gap.
_SPARSE, _SPARSE_WINDOW = 0.6, 12  # the share of pixels that were hit, in a square of those metres


class Objects(NamedTuple):
    """Heights are in metres."""

    buildings: Buildings
    cut: Roofs  # that reach the piece's edge, and so may go on in the next
    trees: Trees

    def arrays(self) -> list[np.ndarray]:
        return [*self.buildings, *self.cut, *self.trees]

    @classmethod
    def of_arrays(cls, arrays: list[np.ndarray]) -> "Objects":
        return cls(Buildings(*arrays[:3]), Roofs(*arrays[3:6]), Trees(*arrays[6:]))


def find_objects(terrain: Terrain, piece: Key) -> Objects:
    """From nothing but `terrain.inputs(piece)`."""
    pixels, metres, up = terrain.pixels, terrain.pixels.metres, terrain.metres_in_z
    # Objects are followed through half of the rim. The other half fills the pixels of that one.
    rim = (terrain.rim + PIT_REACH) // 2
    low, high = pixels.bounds("top", *bounds_of(piece, 2 * rim)).clip(*bounds_of(piece, 0))
    window, own = (low - 2 * rim, high + 2 * rim), (slice(rim, -rim),) * 2
    if (low == high).any() or not any(pixels.window(n, *window).any() for n in ("canopy", "roof")):
        return Objects(NO_BUILDINGS, NO_ROOFS, NO_TREES)
    is_hit = pixels.window("top", *window) > 0
    nearest, is_close = nearest_hits(is_hit, rim, metres)
    is_surveyed = closed(is_hit, odd_side(_WIDEST_SPACING, metres))
    is_close &= is_surveyed[own]
    first, end = np.array([low, high + 2 * rim]) - bounds_of(piece, 0)[0]
    ground = _with_rim(terrain.piece(piece), rim)[first[0] : end[0], first[1] : end[1]]

    canopy = np.where(is_close, pixels.highest("canopy", *window)[0][nearest], np.nan)
    heights = terrain.canopy_heights(canopy, ground) * up
    trees = find_trees(heights, metres, low - rim, rim, is_hit=is_hit[own])

    on_roof = pixels.window("roof_count", *window)
    on_ground = pixels.window("count", *window) + pixels.window("water_count", *window)
    is_roof, is_ground = (on_roof > 0) & (on_roof >= on_ground), on_ground > on_roof
    # In a dense scan, an empty pixel beside a roof is in the shadow of its wall.
    side = odd_side(_SPARSE_WINDOW, metres)
    hit, surveyed = (ndimage.uniform_filter(m, side, np.float32) for m in (is_hit, is_surveyed))
    is_sparse = is_close & (hit < _SPARSE * surveyed)[own]
    is_roof, is_ground = (np.where(is_sparse, m[nearest], m[own]) for m in (is_roof, is_ground))
    mask = roof_mask(is_roof, is_ground, metres)[own]
    roofs = find_roofs(mask, pixels.highest("roof", low, high)[0] * up, ground[own] * up, low)
    is_cut = (shapely.bounds(roofs.outline) == np.ravel(bounds_of(piece, 0))).any(axis=1)
    whole = join_roofs(Roofs(*(column[~is_cut] for column in roofs)), metres)
    return Objects(whole, Roofs(*(column[is_cut] for column in roofs)), trees)


def _with_rim(piece: np.ndarray, rim: int) -> np.ndarray:
    """A piece's terrain. Beyond its own rim it is carried on level, which only crowns reach."""
    if rim < RIM:
        return piece[RIM - rim : rim - RIM, RIM - rim : rim - RIM]
    return np.pad(piece, rim - RIM, "edge")
