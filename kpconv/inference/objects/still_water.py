"""Finds calm water that returns every pulse, which the network takes for ground.

Land is seldom level to a centimetre, and water always is. So the more level a patch is, the less
the network needs to suspect it. From such a patch, water runs on over whatever lies at its level.
"""

import numpy as np

from kpconv.geometry import radius_neighbors
from kpconv.geometry.components import components
from kpconv.inference.objects.pieces import WATER, Pieces

# In pixels. A square's side and the run together must stay within the reach of a surface.
_SQUARE, _RUN, _FEWEST = 20, 20, 40
# In metres.
_SMOOTH = 0.03  # the deviation of the heights of a pixel and its eight neighbours
_LEVEL = 0.025  # A patch needs a wetness of (its deviation / this) squared.
_DEPTH = 0.05  # how far from a patch's level its water may lie
_LEAST_WETNESS, _SURE_WETNESS = 0.1, 0.9  # what the most level patch needs, and the least level
# Metres in a metre. A narrow patch of a field is level enough, but it is drained.
_MOST_TILT = 0.001


def is_still_water(pieces: Pieces, side: float) -> np.ndarray:
    """Which pieces of ground or water are part of a level sheet. A pixel's `side` is in metres."""
    is_still, flat = np.zeros(len(pieces.kinds), bool), np.flatnonzero(pieces.kinds <= WATER)
    if not (pieces.wetness[flat] > _LEAST_WETNESS).any():
        return is_still
    first, pixel_of = _distinct(pieces.pixels[flat])
    pixels, cells = pieces.pixels[flat[first]], pieces.cells[flat]
    heights, wetness = (
        np.bincount(pixel_of, values * cells) / np.bincount(pixel_of, cells)
        for values in (pieces.heights[flat].astype(float), pieces.wetness[flat])
    )
    points = np.pad(pixels.astype(float), [(0, 0), (0, 1)])
    neighbours = radius_neighbors(points, points, 1.5, threads=1)
    levels = _levels_of_patches(pixels, neighbours, heights, wetness, side)
    is_still[flat] = _flood(neighbours, heights, levels)[pixel_of]
    return is_still


def _levels_of_patches(
    pixels: np.ndarray,
    neighbours: np.ndarray,
    heights: np.ndarray,
    wetness: np.ndarray,
    side: float,
) -> np.ndarray:
    """The level of each pixel's patch if that is water, and otherwise infinity.

    A patch is a smooth surface within one square of the world's grid, so no cut can change it.
    """
    own, column = np.nonzero(neighbours < len(pixels))
    other = neighbours[own, column]
    is_smooth = _mean_and_deviation(own, heights[other])[1] < _SMOOTH
    squares = _distinct(pixels // _SQUARE)[1]
    is_joined = is_smooth[own] & is_smooth[other] & (squares[own] == squares[other])
    patches = components(len(pixels), own[is_joined], other[is_joined])

    sizes = np.bincount(patches)
    levels, deviations = _mean_and_deviation(patches, heights)
    needed = np.clip((deviations / _LEVEL) ** 2, _LEAST_WETNESS, _SURE_WETNESS)
    is_water = (sizes >= _FEWEST) & (np.bincount(patches, wetness) / sizes > needed)
    for along in side * pixels.T:
        middles, widths = _mean_and_deviation(patches, along)
        rises = np.bincount(patches, (along - middles[patches]) * (heights - levels[patches]))
        is_water &= np.abs(rises) < _MOST_TILT * sizes * widths**2
    is_water &= np.abs(levels) > _DEPTH  # Normalised heights put all the ground at zero.
    return np.where(is_water, levels, np.inf)[patches]


def _flood(neighbours: np.ndarray, heights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Which pixels are wet, once the water has run from those that have a level."""
    heights, levels = np.append(heights, np.nan), np.append(levels, np.inf)  # for the padding
    front = np.flatnonzero(np.isfinite(levels))
    for _ in range(_RUN):
        around, level = neighbours[front], levels[front]
        is_reached = np.isinf(levels[around]) & (np.abs(heights[around] - level[:, None]) < _DEPTH)
        np.minimum.at(levels, around[is_reached], level.repeat(is_reached.sum(axis=1)))
        front = np.unique(around[is_reached])
    return np.isfinite(levels[:-1])


def _distinct(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of each distinct place, and the number of each row's place."""
    keys = (places[:, 0].astype(np.int64) << 32) + places[:, 1]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _mean_and_deviation(groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.bincount(groups)
    means = np.bincount(groups, values) / sizes
    return means, np.sqrt(np.bincount(groups, (values - means[groups]) ** 2) / sizes)
