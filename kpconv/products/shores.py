"""What a piece of a survey shows of water: its returns, the gaps with none, and their banks.

`water.py` joins those of a whole survey, and decides which of them are water.
"""

from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from kpconv.products.masks import closed, grown, odd_side, opened, outlines
from kpconv.products.pixels import Key, Pixels
from kpconv.products.surfaces import bounds_of

WIDEST_COVER = 8  # metres of trees, boats or a bridge, under which water is taken to go on
_NARROWEST_GAP, _NARROWEST_COVER = 2, 1.5  # metres
_SPACINGS_IN_A_GAP = 3  # A sparse scan has narrower ones everywhere.
_BETWEEN_RETURNS = 5  # metres, across which water is one surface
_BETWEEN_LONE_RETURNS = 20  # the same, where there is clearly no land
_INLAND = 13  # metres: the square around a shore in which its bank rises
_BANK_SQUARE, _WATER_SQUARE = 2, 4  # metres. Each such square gives one sample.
_DENSITY_SQUARE = 8  # pixels


class Shores(NamedTuple):
    """x and y count pixels from the world's origin, and heights are in metres."""

    searched: np.ndarray  # one box. The rest of the piece has no returns.
    hull: np.ndarray  # one shape around all the returns, if there are any
    wet: np.ndarray  # polygons of the returns from water
    gaps: np.ndarray  # polygons with no return at all
    covers: np.ndarray  # polygons beside those, with returns from neither land nor a roof
    surface: np.ndarray  # (N, 3) samples of the water
    beds: np.ndarray  # (N, 2) samples of a measured bed
    banks: np.ndarray  # (N, 4) samples of the land's edge: x, y, z and the rise behind it


def shore_rim(pixels: Pixels) -> int:
    """The pixels around a piece that have a say in its `Shores`."""
    metres = 2 * WIDEST_COVER + _INLAND / 2
    return _DENSITY_SQUARE * int(np.clip(np.ceil(metres / pixels.metres / _DENSITY_SQUARE), 4, 32))


def bank_spacing(pixels: Pixels) -> int:
    """The pixels from one sample of a bank to the next."""
    return pixels.square(_BANK_SQUARE)


def find_shores(pixels: Pixels, piece: Key, metres_in_z: float) -> Shores:
    rim, metres, square = shore_rim(pixels), pixels.metres, pixels.square(_WATER_SQUARE)
    step = max(square, _DENSITY_SQUARE)
    used = pixels.bounds("top", *bounds_of(piece, step), step) + np.array([[-step], [step]])
    low, high = used.clip(*bounds_of(piece, 0))
    searched = np.array([shapely.box(*low, *high)])
    window, own = (low - rim, high + rim), (slice(rim, -rim),) * 2
    is_hit, bed = pixels.window("top", *window) > 0, pixels.window("bed", *window)
    on_land, on_water = pixels.window("count", *window) - bed, pixels.window("water_count", *window)
    is_water = on_water + bed > on_land
    is_land = (on_land > 0) & ~is_water
    is_dry = is_land | (pixels.window("roof_count", *window) > 0)
    is_gap, hull = _gaps(is_hit, odd_side(_NARROWEST_GAP, metres)), _hull(is_hit[own], low)
    if not (is_gap.any() or is_water.any()):
        no_shapes = np.empty(0, object)
        return Shores(searched, hull, *[no_shapes] * 3, *(np.empty((0, n)) for n in (3, 2, 4)))

    # Where a forest hides most of the ground anyway, a place without any says little.
    is_landless = _gaps(is_dry, odd_side(_NARROWEST_COVER, metres))
    is_wet = closed(is_water, odd_side(_BETWEEN_RETURNS, metres)) & ~is_dry
    is_wet |= closed(is_water, odd_side(_BETWEEN_LONE_RETURNS, metres)) & is_landless
    is_open = is_gap | is_wet
    is_cover = is_landless & ~is_open & grown(is_open, odd_side(2 * WIDEST_COVER, metres))
    is_shore = is_land & grown(is_open | is_cover, 3)

    land_z = np.where(is_land, pixels.mean_heights("", *window) * metres_in_z, 0)
    water_z = pixels.mean_heights("water_", low, high) * metres_in_z
    inland = odd_side(_INLAND, metres, least=5)
    total, share = (ndimage.uniform_filter(z, inland, float)[own] for z in (land_z, is_land))
    rise = total / np.maximum(share, 1e-9) - land_z[own]
    return Shores(
        searched,
        hull,
        wet=outlines(is_wet[own], low)[0],
        gaps=outlines(is_gap[own], low)[0],
        covers=outlines(is_cover[own], low)[0],
        surface=_samples((is_water & (on_water > 0))[own], low, square, water_z),
        beds=_samples(bed[own] > 0, low, square),
        banks=_samples(is_shore[own], low, bank_spacing(pixels), land_z[own], rise),
    )


def _gaps(is_hit: np.ndarray, narrowest: int) -> np.ndarray:
    """The places with no hit that are too wide to be chance, at the density around them."""
    is_gap, side = opened(~is_hit, narrowest), narrowest
    if not is_gap.any():
        return is_gap
    count = len(is_hit) // _DENSITY_SQUARE
    shares = is_hit.reshape(count, _DENSITY_SQUARE, -1, _DENSITY_SQUARE).mean(axis=(1, 3))
    shares = ndimage.maximum_filter(ndimage.uniform_filter(shares, 2), 5)
    widths = _SPACINGS_IN_A_GAP * shares.clip(min=1e-6) ** -0.5
    while (is_sparser := widths > side + 1).any() and side < 3 * _DENSITY_SQUARE:
        side = 2 * side + 1
        is_sparser = is_sparser.repeat(_DENSITY_SQUARE, 0).repeat(_DENSITY_SQUARE, 1)
        is_gap &= ~is_sparser | opened(~is_hit, side)
    return is_gap


def _hull(is_hit: np.ndarray, corner: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(is_hit.any(axis=1))
    ends = is_hit[rows].argmax(axis=1), is_hit.shape[1] - is_hit[rows, ::-1].argmax(axis=1)
    xy = np.vstack([np.c_[rows + side, end] for side in (0, 1) for end in ends]) + corner
    return shapely.convex_hull([shapely.linestrings(xy)] if len(xy) else np.empty(0, object))


def _samples(mask: np.ndarray, corner: np.ndarray, side: int, *layers: np.ndarray) -> np.ndarray:
    """For each square of `side` pixels that has some of the mask: their mean x, y and values."""
    i, j = np.nonzero(mask)
    squares = np.unique(i // side * mask.shape[1] + j // side, return_inverse=True)[1]
    columns = i + corner[0] + 0.5, j + corner[1] + 0.5, *(layer[i, j] for layer in layers)
    return np.transpose([np.bincount(squares, c) / np.bincount(squares) for c in columns])
