"""What geometric ground filters find, and where the points thin out. Both are measured in the
world, from the lowest point of each patch, so no crop, tile or file's edge changes them.

The filters work on quarters of buckets. One is SMRF (Pingel et al., 2013), which removes whatever
rises too steeply for its width. The other grows the ground outwards from its lowest parts, and
stops at walls. A roof fails both; a bridge fails only the first, since one can walk onto it.

Water returns few pulses or none. So does the land beyond a survey's edge, and therefore an empty
place counts only if points enclose it.
"""

import numpy as np

from kpconv.features import terrain, windows
from kpconv.features.terrain import FINE_REACH, PATCHES, WIDE_REACH
from kpconv.specs import BUCKET_IN_CELLS

HEIGHTS, CHANNELS = 3, 8  # The heights come first, then three densities and two shares of gaps.

_QUARTER = PATCHES // 2  # its side, in patches
_PATCH_IN_CELLS = BUCKET_IN_CELLS // PATCHES
_SLOPE = 0.15  # SMRF's usual limit
_FINE_RADII, _WIDE_RADII = (1, 2, 4), (1, 2, 3, 5, 8, 12)  # in patches, and in quarters
_FINE_SPAN, _WIDE_SPAN = 8, 16  # how far the ground is interpolated, in those units
_TOLERANCE, _STEP = 1, 4  # in cells: how rough the ground may be, and the lowest wall
_SEED_WINDOW, _GROWTH = 41, 26  # in quarters
_BASIN_WINDOW = 19  # in buckets, as are the next four
_WIDEST_GAP, _USUAL_WINDOW = 31, 65
_DENSITY_WINDOWS, _GAP_WINDOWS = (3, 9), (3, 13)
_FINE_DENSITY_WINDOW = 5  # in patches
_GAP_DENSITY = 0.125  # of the usual one


def bucket_summaries(lows: np.ndarray) -> np.ndarray:
    """(T, 5): the lowest z in each quarter of a bucket, and how many of its patches are filled."""
    by_patch = np.ascontiguousarray(lows.reshape(len(lows), PATCHES**2).T)
    quarters = by_patch.reshape(2, _QUARTER, 2, _QUARTER, len(lows)).min(axis=(1, 3))
    filled = (by_patch < np.inf).sum(axis=0, dtype=np.float32)
    return np.column_stack([*quarters.reshape(4, len(lows)), filled])


def rasters(
    lows: np.ndarray, floors: np.ndarray, summaries: np.ndarray, cell_size: float
) -> np.ndarray:
    """(8 X, 8 Y, CHANNELS) for the patches of X by Y buckets: surfaces, and then plain values.

    The arguments are rasters of those buckets, with FINE_REACH more around `lows`, and WIDE_REACH
    more around the others. A patch with no cell in it may be given any value.
    """
    patches = _side_by_side(lows)
    quarters = _side_by_side(summaries[..., :4].reshape(*floors.shape, 2, 2))
    filled = np.where(summaries[..., 4] < np.inf, summaries[..., 4], 0)
    floors = terrain.raise_lone_floors(floors)
    channels = [
        *_ground_surfaces(patches, quarters, floors, cell_size),
        _for_patches(windows.lowest(floors, _BASIN_WINDOW)),
        *_densities_and_gaps(patches < np.inf, filled),
    ]
    return np.stack(channels, axis=2)


def _side_by_side(squares: np.ndarray) -> np.ndarray:
    """One raster, from a raster of small ones."""
    return squares.transpose(0, 2, 1, 3).reshape(len(squares) * squares.shape[2], -1)


def _for_patches(of_buckets: np.ndarray) -> np.ndarray:
    return windows.enlarge(windows.inner(of_buckets, WIDE_REACH), PATCHES)


def _ground_surfaces(
    patches: np.ndarray, quarters: np.ndarray, floors: np.ndarray, cell_size: float
) -> list[np.ndarray]:
    """Under each patch: SMRF's ground, and the connected ground."""
    depth, tolerance = terrain.PIT_DEPTH * cell_size, _TOLERANCE * cell_size
    margin, border = WIDE_REACH - FINE_REACH, FINE_REACH * PATCHES
    nearby = windows.lowest(floors, 3)
    quarters = _without_strays(quarters, windows.enlarge(nearby, 2), depth)
    nearby = windows.enlarge(windows.inner(nearby, margin), PATCHES)
    patches = _without_strays(patches, nearby, depth)
    # In a sparse scan, empty quarters would cut the ground into islands.
    quarters = np.where(quarters < np.inf, quarters, windows.lowest(quarters, 3))

    patch_side = _PATCH_IN_CELLS * cell_size
    is_smooth = _survives_openings(patches, _FINE_RADII, _SLOPE * patch_side, tolerance)
    near = windows.inner(quarters, 2 * margin - _WIDE_SPAN - 2 * _WIDE_RADII[-1])
    is_gentle = _survives_openings(near, _WIDE_RADII, _SLOPE * _QUARTER * patch_side, tolerance)
    grounds = [
        windows.inner(np.where(is_gentle, near, np.inf), 2 * _WIDE_RADII[-1]),
        windows.inner(_connected_ground(quarters, cell_size), 2 * margin - _WIDE_SPAN),
    ]
    surfaces = []
    for ground in grounds:
        coarse = _interpolate(ground, _WIDE_SPAN)
        # On a slope, the lowest point of the next quarter is above all of this one.
        ceiling = windows.enlarge(windows.highest(coarse, 3), _QUARTER) + tolerance
        fine = np.where(is_smooth & (patches < ceiling), patches, np.inf)
        fine = _interpolate(windows.inner(fine, border - _FINE_SPAN), _FINE_SPAN)
        coarse = windows.inner(windows.enlarge(coarse, _QUARTER), border)
        far_from_ground = np.where(coarse < np.inf, coarse, windows.inner(nearby, border))
        surfaces.append(np.where(fine < np.inf, fine, far_from_ground))
    return surfaces


def _without_strays(lows: np.ndarray, nearby_floors: np.ndarray, depth: float) -> np.ndarray:
    return terrain.fill_pits(np.where(lows < nearby_floors - depth, np.inf, lows), depth)


def _survives_openings(
    lows: np.ndarray, radii: tuple[int, ...], rise: float, tolerance: float
) -> np.ndarray:
    """SMRF's test: no opening may shave off more than `rise` times its radius, beyond the last."""
    survives, last = lows < np.inf, lows
    for radius in radii:
        opened = windows.opening(lows, 2 * radius + 1, 2 * radius + 1)
        survives &= last <= opened + max(rise * radius, tolerance)
        last = opened
    return survives


def _connected_ground(lows: np.ndarray, cell_size: float) -> np.ndarray:
    """The lows that a short walk reaches, from those that a wide opening leaves as they are."""
    is_known = lows < np.inf
    # Only windows with their centre in the survey count, or a roof at its edge would be a seed.
    eroded = np.where(is_known, windows.lowest(lows, _SEED_WINDOW), np.inf)
    reached = is_known & (lows < windows.highest(eroded, _SEED_WINDOW) + _TOLERANCE * cell_size)
    known, step = np.where(is_known, lows, np.nan), _STEP * cell_size
    along_x = np.ascontiguousarray(terrain.walls_between_rows(known, step) == 0)
    along_y = np.ascontiguousarray(terrain.walls_between_rows(known.T, step).T == 0)
    reached = np.ascontiguousarray(reached)
    for _ in range(_GROWTH):
        reached[1:] |= reached[:-1] & along_x
        reached[:-1] |= reached[1:] & along_x
        reached[:, 1:] |= reached[:, :-1] & along_y
        reached[:, :-1] |= reached[:, 1:] & along_y
    return np.where(reached, lows, np.inf)


def _interpolate(ground: np.ndarray, span: int) -> np.ndarray:
    """Fill each hole from the nearest ground in four directions, weighted by its nearness.

    The result lacks a border of `span`.
    """
    is_hole, columns = ground == np.inf, ground.shape[1]
    filled = ground.copy()
    holes = np.flatnonzero(np.pad(windows.inner(is_hole, span), span))
    totals, weights = np.zeros((2, len(holes)), np.float32)
    for stride in (1, -1, columns, -columns):
        distances = _steps_to_ground(is_hole.ravel(), stride, span).take(holes)
        heights = ground.take(holes + stride * distances.astype(np.intp))
        is_found = heights < np.inf
        weight = is_found / distances.astype(np.float32)
        totals += np.where(is_found, heights, 0) * weight
        weights += weight
    filled.put(holes, np.divide(totals, weights, out=totals + np.inf, where=weights > 0))
    return windows.inner(filled, span)


def _steps_to_ground(is_hole: np.ndarray, stride: int, span: int) -> np.ndarray:
    """How many holes follow each other at that stride, up to `span`, a power of two."""
    steps, run = is_hole.astype(np.uint8), 1
    while run < span:
        steps += (steps == run) * np.roll(steps, -run * stride)
        run *= 2
    return steps


def _densities_and_gaps(is_filled: np.ndarray, filled: np.ndarray) -> list[np.ndarray]:
    """From which patches hold a cell, and how many do in each bucket.

    A density is the share of filled patches, over the usual share. Unlike a count of points, it is
    the same under trees as in the open.
    """
    # The mean over patches, not buckets, so that neither water nor the survey's edge lowers it.
    usual = _whole_sums(filled**2, _USUAL_WINDOW) / _whole_sums(filled, _USUAL_WINDOW).clip(min=1)
    usual = usual.clip(min=1)
    is_near_points = _whole_sums(filled, _WIDEST_GAP) > 0
    # A wider window leaves out the buckets that the survey's edge cuts through.
    is_enclosed = _whole_sums(~is_near_points, _WIDEST_GAP + 2) == 0

    def enclosed_mean(values: np.ndarray, window: int, default: np.ndarray | float) -> np.ndarray:
        buckets = _whole_sums(is_enclosed, window)
        means = _whole_sums(values * is_enclosed, window) / buckets.clip(min=1)
        return np.where(buckets > 0, means, default)

    fine = windows.sums(is_filled.view(np.uint8), _FINE_DENSITY_WINDOW)
    fine = windows.inner(fine, FINE_REACH * PATCHES) / np.float32(_FINE_DENSITY_WINDOW**2)
    wide = [enclosed_mean(filled, window, usual) / usual for window in _DENSITY_WINDOWS]
    gaps = [enclosed_mean(filled < _GAP_DENSITY * usual, window, 0) for window in _GAP_WINDOWS]
    return [fine / _for_patches(usual / PATCHES**2), *map(_for_patches, wide + gaps)]


def _whole_sums(counts: np.ndarray, window: int) -> np.ndarray:
    """Whole numbers add up exactly in any order, so running totals serve."""
    totals = np.pad(counts.astype(np.int32), (window // 2 + 1, window // 2))
    for _ in range(2):
        totals = totals.cumsum(axis=0, dtype=np.int32)
        totals = (totals[window:] - totals[:-window]).T
    return totals.astype(np.float32)
