"""Filters over square windows of a raster, in which infinity marks an empty pixel.

Each gives the very same digits wherever the raster is cut, beyond its window's reach of the cut.
"""

import functools
from collections.abc import Sequence

import numpy as np


def inner(raster: np.ndarray, border: int) -> np.ndarray:
    return raster[border : len(raster) - border, border : raster.shape[1] - border]


def enlarge(raster: np.ndarray, times: int) -> np.ndarray:
    return raster.repeat(times, axis=1).repeat(times, axis=0)


def lowest_in_boxes(raster: np.ndarray, sides: Sequence[int]) -> np.ndarray:
    """The minimum of each box that fits. Doubling a run at each pass is faster than SciPy is."""
    for side in sides:
        run = 1
        while run < side:
            step = min(run, side - run)
            raster, run = np.minimum(raster[step:], raster[:-step]), run + step
        raster = raster.T
    return raster


def lowest(raster: np.ndarray, window: int) -> np.ndarray:
    return lowest_in_boxes(np.pad(raster, window // 2, constant_values=np.inf), (window, window))


def highest(raster: np.ndarray, window: int) -> np.ndarray:
    return -lowest(np.where(raster < np.inf, -raster, np.inf), window)


def opening(raster: np.ndarray, erosion: int, dilation: int) -> np.ndarray:
    return highest(lowest(raster, erosion), dilation)


def sums(raster: np.ndarray, window: int) -> np.ndarray:
    """Added in one order everywhere, so that the raster's extent cannot change a digit."""
    raster = np.pad(raster, window // 2)
    for _ in range(2):
        rows = len(raster) - window + 1
        raster = functools.reduce(np.add, (raster[n : n + rows] for n in range(window))).T
    return raster


def mean(raster: np.ndarray, window: int) -> np.ndarray:
    known = raster < np.inf
    totals, counts = sums(np.where(known, raster, 0), window), sums(known.view(np.uint8), window)
    return np.divide(totals, counts, out=np.full_like(totals, np.inf), where=counts > 0)
