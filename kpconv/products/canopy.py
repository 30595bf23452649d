"""Fills the pits of a canopy: the pixels in which every pulse slipped deep into a crown."""

import math

import numpy as np
from scipy import ndimage

from kpconv.products.masks import grown, opened

_LEAST_DEPTH = 1.5  # metres below the median of the 3 by 3 pixels around
_HIGHEST_IN_A_GAP = 2  # metres
_WIDEST_PIT = 5  # metres, which matters only where pixels are coarse
_ROUNDS = 14  # A cluster of pits closes from its rim.

PIT_REACH = _ROUNDS + 2  # pixels, beyond which none has a say in whether another is a pit


def without_pits(heights: np.ndarray, metres: float, metres_in_z: float) -> np.ndarray:
    """A pit takes the median around it. No other pixel changes, so tops keep their heights.

    `metres` is a pixel's side.
    """
    heights = np.array(heights, np.float32, order="C")
    if not (heights > 0).any():
        return heights
    may_be_pit = ~_real_gaps(~(heights >= _HIGHEST_IN_A_GAP / metres_in_z), metres)
    may_be_pit[[0, -1]] = may_be_pit[:, [0, -1]] = False
    depth, flat = np.float32(_LEAST_DEPTH / metres_in_z), heights.ravel()
    around = np.add.outer(np.array([-1, 0, 1]) * heights.shape[1], [-1, 0, 1]).reshape(-1, 1)
    doubted = np.flatnonzero(may_be_pit & grown(heights > depth, 3))
    for _ in range(_ROUNDS):
        limit, higher = flat[doubted] + depth, np.zeros(len(doubted), np.uint8)
        for step in around:
            higher += flat[doubted + step] > limit
        pits = doubted[higher > len(around) // 2]
        flat[pits] = np.sort(np.nan_to_num(flat[pits + around]), axis=0)[len(around) // 2]
        doubted = np.unique(pits + around)
        doubted = doubted[may_be_pit.ravel()[doubted]]
    return heights


def _real_gaps(is_open: np.ndarray, metres: float) -> np.ndarray:
    """The openings that are three pixels wide, less their corners, or are too wide for a pit."""
    if (side := math.ceil(_WIDEST_PIT / metres)) < 3:
        return opened(is_open, side)
    return ndimage.binary_dilation(ndimage.minimum_filter(is_open, 3))
