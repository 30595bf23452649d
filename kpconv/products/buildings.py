"""Buildings: patches of roof in a window of pixels, and whole outlines from those patches."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage, sparse

from kpconv.products.masks import closed, odd_side, opened, outlines, without_small_holes
from kpconv.products.walls import straighten

_NARROWEST, _SMALLEST, _SMALLEST_COURTYARD = 1.5, 5, 8  # metres, and square metres
_FEWEST_PIXELS = 3
_WIDEST_CRACK = 2  # metres of a roof that gave no return
_EAVES = 0.15  # metres, by which a roof and its gutters stand out from the walls
_QUANTILES = np.linspace(0, 1, 41)
_TOP = 0.975  # of a roof's heights. Chimneys and aerials stand above it.


class Roofs(NamedTuple):
    """Patches that may go on in the next window. Each is a row."""

    outline: np.ndarray  # polygons, in pixels from the world's origin
    terrain: np.ndarray  # the mean height under it
    heights: np.ndarray  # (N, quantiles) of the roof itself


class Buildings(NamedTuple):
    outline: np.ndarray  # polygons, in pixels from the world's origin
    ground_level: np.ndarray
    height: np.ndarray


NO_ROOFS = Roofs(np.empty(0, object), np.empty(0), np.empty((0, len(_QUANTILES))))
NO_BUILDINGS = Buildings(np.empty(0, object), np.empty(0), np.empty(0))


def roof_mask(is_roof: np.ndarray, is_ground: np.ndarray, metres: float) -> np.ndarray:
    """The pixels of buildings, from those that show a roof and those that show the ground.

    The rest are hidden or gave no return, as glass and wet slate do. They count where roofs close
    around them. A courtyard shows its ground.
    """
    mask = closed(is_roof, odd_side(_WIDEST_CRACK, metres)) & ~is_ground
    holes, count = ndimage.label(~mask)
    is_open = np.zeros(count + 1, bool)
    for seen in (holes[is_ground], holes[[0, -1]], holes[:, [0, -1]]):
        is_open[seen] = True
    return opened(mask | ~is_open[holes], max(round(_NARROWEST / metres), 1))


def find_roofs(
    mask: np.ndarray, heights: np.ndarray, terrain: np.ndarray, corner: np.ndarray
) -> Roofs:
    """`heights` are those of the roofs, or NaN. `corner` is the window's first pixel."""
    patches = ndimage.label(mask)[0]
    shapes, numbers = outlines(patches, corner)
    boxes = ndimage.find_objects(patches)
    grounds, tops = np.full(len(shapes), np.nan), np.full((len(shapes), len(_QUANTILES)), np.nan)
    for row, number in enumerate(numbers):
        box = boxes[number - 1]
        is_own = patches[box] == number
        grounds[row], z = terrain[box][is_own].mean(dtype=float), heights[box][is_own]
        if len(z := np.sort(z[~np.isnan(z)])):
            tops[row] = z[np.rint(_QUANTILES * (len(z) - 1)).astype(int)]
    return Roofs(shapes, grounds, tops)


def join_roofs(roofs: Roofs, metres: float) -> Buildings:
    """Patches that share an edge are one building. `metres` is a pixel's side."""
    if not len(shapes := roofs.outline):
        return NO_BUILDINGS
    first, second = shapely.STRtree(shapes).query(shapes, "touches")
    is_edge = shapely.length(shapely.intersection(shapes[first], shapes[second])) > 0
    links = sparse.coo_array(
        (is_edge[is_edge], (first[is_edge], second[is_edge])), (len(shapes),) * 2
    )
    count, owners = sparse.csgraph.connected_components(links, directed=False)
    order = owners.argsort(kind="stable")
    smallest, courtyard = (
        max(area / metres**2, _FEWEST_PIXELS) for area in (_SMALLEST, _SMALLEST_COURTYARD)
    )
    found, levels, heights = [], [], []
    for rows in np.split(order, np.searchsorted(owners[order], np.arange(1, count))):
        areas = shapely.area(shapes[rows])
        if areas.sum() < smallest:
            continue
        whole = without_small_holes(shapely.union_all(shapes[rows]), courtyard)
        outline = _under_the_eaves(straighten(whole, metres), metres)
        if outline.area >= _SMALLEST / metres**2 and not _is_a_sliver(outline, metres):
            found.append(outline)
            levels.append(_mean(roofs.terrain[rows], areas))
            heights.append(_top(roofs.heights[rows], areas) - levels[-1])
    return Buildings(np.array(found, object), np.array(levels, float), np.array(heights, float))


def _under_the_eaves(roof: shapely.Polygon, metres: float) -> shapely.Polygon:
    walls = roof.buffer(-_EAVES / metres, join_style="mitre")
    return walls if isinstance(walls, shapely.Polygon) else roof


def _is_a_sliver(outline: shapely.Polygon, metres: float) -> bool:
    return outline.buffer(-_NARROWEST / 2 / metres, quad_segs=1).is_empty


def _mean(levels: np.ndarray, areas: np.ndarray) -> float:
    """The middle of a huge hall may have no ground within reach."""
    is_known = ~np.isnan(levels)
    return (
        float(np.average(levels[is_known], weights=areas[is_known])) if is_known.any() else np.nan
    )


def _top(quantiles: np.ndarray, areas: np.ndarray) -> float:
    if not (is_known := ~np.isnan(quantiles)).any():
        return np.nan
    weights = np.broadcast_to(areas[:, None], quantiles.shape)[is_known]
    return float(np.quantile(quantiles[is_known], _TOP, weights=weights, method="inverted_cdf"))
