"""The features `height` and `relief`, measured within one crop. Stored models depend on them."""

import numpy as np
import scipy  # Its parts load on first use, and the default network uses none.

_COARSE_PATCH, _FINE_PATCH = 7, 2  # in cells
_MOST_PATCHES_ACROSS = 512
_LOW_QUANTILE = 0.1
_WINDOWS = (3, 7, 15)  # in fine patches
_PIT_DEPTH = 3  # in cells
_AROUND = np.arange(81).reshape(9, 9) != 40  # a window without its middle


class _Patches:
    """Square patches over the points, seen from above."""

    def __init__(self, points: np.ndarray, side: float) -> None:
        self.x, self.y = (points[:, axis] - points[:, axis].min() for axis in range(2))
        self.side = max(side, float(max(self.x.max(), self.y.max())) / _MOST_PATCHES_ACROSS)
        columns, rows = ((values / self.side).astype(np.intp) for values in (self.x, self.y))
        self.shape = columns.max() + 1, rows.max() + 1
        self.of_point = columns * self.shape[1] + rows

    def lowest(self, z: np.ndarray) -> np.ndarray:
        """Infinite where a patch is empty."""
        lows = np.full(self.shape, np.inf, z.dtype)
        np.minimum.at(lows.ravel(), self.of_point, z)
        return lows


def height_above_slope(points: np.ndarray, cell_size: float) -> np.ndarray:
    """(N,): above a tilted plane through the low patches."""
    patches = _Patches(points, _COARSE_PATCH * cell_size)
    lows = patches.lowest(points[:, 2])
    rise = patches.x * _typical_step(lows) + patches.y * _typical_step(lows.T)
    z = points[:, 2] - rise / patches.side
    floors = patches.lowest(z)
    floors = np.sort(floors[floors < np.inf])
    return z - floors[int(_LOW_QUANTILE * len(floors))]


def _typical_step(lows: np.ndarray) -> float:
    """The median, because a wall is one large step and a hillside many small ones."""
    filled = (lows[1:] < np.inf) & (lows[:-1] < np.inf)
    return float(np.median(lows[1:][filled] - lows[:-1][filled])) if filled.any() else 0.0


def relief(points: np.ndarray, heights: np.ndarray, cell_size: float) -> np.ndarray:
    """(N, 3): above the lowest surface, once what is narrower than each window is shaved off it."""
    patches = _Patches(points, _FINE_PATCH * cell_size)
    lows = _fill_pits(patches.lowest(heights), _PIT_DEPTH * cell_size)
    surfaces = [scipy.ndimage.grey_opening(lows, window, mode="nearest") for window in _WINDOWS]
    above = [heights - surface.ravel()[patches.of_point] for surface in surfaces]
    return np.column_stack(above).clip(min=0)


def _fill_pits(lows: np.ndarray, depth: float) -> np.ndarray:
    """A patch far below all those around it holds a stray echo, not the ground."""
    around = scipy.ndimage.minimum_filter(lows, footprint=_AROUND, mode="constant", cval=np.inf)
    return np.where((lows + depth < around) & (around < np.inf), around, lows)
