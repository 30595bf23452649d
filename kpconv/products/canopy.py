"""Fills the pits of a canopy: the pixels in which every pulse slipped deep into a crown."""

import numpy as np

from kpconv.products.masks import opened

_LEAST_DEPTH = 1  # metres below the median of the 3 by 3 pixels around
_HIGHEST_IN_A_GAP, _NARROWEST_GAP = 2, 1.5  # metres
_ROUNDS = 3  # A cluster of pits closes from its rim.
_AROUND = [(i, j) for i in range(3) for j in range(3)]

PIT_REACH = 10  # pixels, beyond which none has a say in whether another is a pit


def without_pits(heights: np.ndarray, metres: float, metres_in_z: float) -> np.ndarray:
    """A pit takes the median around it. No other pixel changes, so tops keep their heights.

    An opening down to the ground is a real gap, and stays as it is, if it is over a pixel wide
    and at least 1.5 m. `metres` is a pixel's side.
    """
    side = int(np.clip(round(_NARROWEST_GAP / metres), 2, PIT_REACH - _ROUNDS))
    may_be_pit = ~opened(~(heights >= _HIGHEST_IN_A_GAP / metres_in_z), side)[1:-1, 1:-1]
    heights = heights.astype(np.float32)
    rows, columns = may_be_pit.shape
    around = [heights[i : i + rows, j : j + columns] for i, j in _AROUND]
    own = heights[1:-1, 1:-1]
    for _ in range(_ROUNDS):
        limit, higher = own + np.float32(_LEAST_DEPTH / metres_in_z), np.zeros(own.shape, np.uint8)
        for other in around:
            higher += other > limit
        pits = np.nonzero(may_be_pit & (higher > len(around) // 2))
        own[pits] = np.median(np.nan_to_num([other[pits] for other in around]), axis=0)
    return heights
