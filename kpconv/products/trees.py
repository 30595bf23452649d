"""Single trees in a canopy's heights: their tops and their crowns.

Each pixel climbs to a peak of the smoothed canopy. A peak is a tree's top unless it is close to a
higher one that it touches; then it is a branch of that tree.
"""

from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from kpconv.products.masks import outlines

_LOWEST_TOP, _LOWEST_CROWN = 3, 2  # metres
_CROWN_BASE = 0.4  # of a tree's height. What is lower grows beside it.
_SMALLEST_CROWN, _CROWN_BY_HEIGHT = 2, 0.25  # square metres, and those for each metre of height
_WIDEST_CROWN = 12  # metres from the top
_AROUND = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]


class TreeSettings(NamedTuple):
    """In metres. `benchmarks/tree_settings.py` compares them with others."""

    smoothing: float = 0.4  # the deviation of a Gaussian
    nearest: float = 1.5  # between two tops,
    nearest_by_height: float = 0.03  # and more for each metre of the lower one


class Trees(NamedTuple):
    """x and y count pixels from the world's origin."""

    crown: np.ndarray  # polygons
    top: np.ndarray  # (N, 2)
    height: np.ndarray  # in metres


NO_TREES = Trees(np.empty(0, object), np.empty((0, 2)), np.empty(0))


def find_trees(
    canopy: np.ndarray,
    metres: float,
    corner: np.ndarray,
    rim: int = 0,
    settings: TreeSettings = TreeSettings(),  # noqa: B008
    is_hit: np.ndarray | bool = True,
) -> Trees:
    """Those whose tops lie within the `rim` of a window whose first pixel is `corner`.

    `canopy` is in metres, and its pixels have a side of that many `metres`. A top is a pixel
    that a pulse hit, and not one that has its height from the next.
    """
    canopy = np.nan_to_num(canopy)
    if not (canopy >= _LOWEST_TOP).any():
        return NO_TREES
    smooth = ndimage.gaussian_filter(canopy, settings.smoothing / metres)
    smooth[canopy < _LOWEST_CROWN] = 0
    basins, peaks = _basins(smooth)
    owners = _join_branches(basins, peaks, smooth, metres, settings)[basins]

    i, j = np.nonzero(owners)
    owner, z = owners[i, j], canopy[i, j]
    heights, tops = np.zeros(len(peaks), canopy.dtype), peaks.copy()
    measured = (canopy * is_hit)[i, j]
    np.maximum.at(heights, owner, measured)
    is_top = measured == heights[owner]
    tops[owner[is_top]] = np.c_[i[is_top], j[is_top]]
    is_own = ((peaks >= rim) & (peaks < np.subtract(canopy.shape, rim))).all(axis=1)
    is_crown = (is_own & (heights >= _LOWEST_TOP))[owner] & (z >= _CROWN_BASE * heights[owner])
    is_crown &= np.hypot(i - tops[owner, 0], j - tops[owner, 1]) * metres <= _WIDEST_CROWN
    owners[i[~is_crown], j[~is_crown]] = 0

    crowns, numbers = outlines(owners, corner)
    xy = tops[numbers] + corner + 0.5
    is_tree = shapely.contains_xy(crowns, *xy.T)
    smallest = np.maximum(_SMALLEST_CROWN, _CROWN_BY_HEIGHT * heights[numbers])
    is_tree &= shapely.area(crowns) * metres**2 >= smallest
    return Trees(crowns[is_tree], xy[is_tree], heights[numbers[is_tree]].astype(float))


def _basins(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of the peak that each pixel climbs to, or 0; and each number's (2,) place."""
    padded = np.pad(heights, 1)
    width, flat = padded.shape[1], padded.ravel()
    pixels = np.flatnonzero(flat)
    own, uphill, steepest = flat[pixels], pixels.copy(), np.zeros(len(pixels), flat.dtype)
    for i, j in _AROUND:
        step = i * width + j
        slope = (flat[pixels + step] - own) / np.float32(np.hypot(i, j))
        # On a plateau, all go the same way.
        is_better = slope >= steepest if step > 0 else slope > steepest
        uphill = np.where(is_better, pixels + step, uphill)
        steepest = np.maximum(steepest, slope)
    rows = np.zeros(flat.size, np.intp)
    rows[pixels] = np.arange(len(pixels))
    reached, is_peak = rows[uphill], uphill == pixels
    while not np.array_equal(reached, further := reached[reached]):
        reached = further
    basins = np.zeros(flat.size, np.int32)
    basins[pixels] = is_peak.cumsum()[reached]
    peaks = np.transpose(np.divmod(np.r_[0, pixels[is_peak]], width)) - 1
    return basins.reshape(padded.shape)[1:-1, 1:-1], peaks


def _passes(basins: np.ndarray, heights: np.ndarray) -> tuple[list[int], list[int]]:
    """Each pair of basins that touch, those with the highest pass between them first."""
    pairs, levels, count = [], [], int(basins.max()) + 1
    for here, there in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        a, b = basins[here], basins[there]
        meet = np.nonzero((a != b) & (a > 0) & (b > 0))
        a, b = a[meet].astype(np.int64), b[meet]
        pairs.append(np.minimum(a, b) * count + np.maximum(a, b))
        levels.append(np.minimum(heights[here][meet], heights[there][meet]))
    unique, inverse = np.unique(np.concatenate(pairs), return_inverse=True)
    highest = np.zeros(len(unique), heights.dtype)
    np.maximum.at(highest, inverse, np.concatenate(levels))
    order = np.argsort(-highest, kind="stable")
    first, second = np.divmod(unique[order], count)
    return first.tolist(), second.tolist()


def _join_branches(
    basins: np.ndarray, peaks: np.ndarray, smooth: np.ndarray, metres: float, settings: TreeSettings
) -> np.ndarray:
    """For each basin, the one that has its tree's top."""
    heights, places = smooth[*peaks.T].tolist(), (peaks @ [1, 1j] * metres).tolist()
    owners = list(range(len(peaks)))

    def top_of(basin: int) -> int:
        while owners[basin] != basin:
            basin = owners[basin]
        return basin

    for first, second in zip(*_passes(basins, smooth), strict=True):
        lower, higher = top_of(first), top_of(second)
        if heights[lower] > heights[higher]:
            lower, higher = higher, lower
        distance = abs(places[lower] - places[higher])
        if distance < settings.nearest + settings.nearest_by_height * heights[lower]:
            owners[lower] = higher
    return np.array([top_of(basin) for basin in range(len(owners))], np.int32)
