"""Heights above the terrain, measured in the world: no crop, tile or file's edge changes them.

Seen from above, each patch of 2 by 2 cells keeps its lowest point. A morphological opening shaves
from that surface whatever is narrower than its window, and leaves slopes as they are. Wide windows
work on buckets of 8 by 8 patches instead. A wide opening shaves hills as well as roofs, so another
height tells them apart: one can walk down from a hill. No opening shows a gentle slope, so the last
heights add how far the land is from level, which tells a field from a lake.
"""

import numpy as np

from kpconv.features import windows
from kpconv.specs import BUCKET_IN_CELLS

PATCHES = 8  # along a bucket
_FINE_WINDOWS = (3, 7, 15)  # in patches
_WIDE_WINDOWS = (5, 11, 47)  # in buckets
_FLOOR_QUANTILE = 0.08  # of a bucket's patches
PIT_DEPTH, _PIT_RING = 3, 4  # in cells, and in patches
_STEP, _VIEW = 5, 65  # the cells that a walk can climb from bucket to bucket; a window in buckets
_SMOOTHING = 5  # in patches
_LEVEL_WINDOWS, _MOST_RELIEF = (3, 9), 16  # in buckets, and in cells

HEIGHTS = len(_FINE_WINDOWS) + len(_WIDE_WINDOWS) + 2 + len(_LEVEL_WINDOWS)
# How many buckets away a point can change a height: through its patch, and through its floor.
FINE_REACH, WIDE_REACH = 3, _WIDE_WINDOWS[-1] + 1


def patch_side(cell_size: float) -> float:
    return cell_size * BUCKET_IN_CELLS / PATCHES


def bucket_floors(lows: np.ndarray, cell_size: float) -> np.ndarray:
    """(T,): a low quantile of each bucket's patches, once scattered strays are passed over."""
    ordered = np.sort(lows.reshape(len(lows), PATCHES**2))
    filled = np.isfinite(ordered).sum(axis=1, keepdims=True)
    rank, starts = (_FLOOR_QUANTILE * filled).astype(np.intp), np.arange(PATCHES**2 // 3)

    def is_layer(patches: np.ndarray, cells_thick: int) -> np.ndarray:
        tops = np.take_along_axis(ordered, starts + patches, axis=1)
        return tops < ordered[:, starts] + cells_thick * cell_size

    # Ground under a forest is scattered too, so only a dense surface proves what is below it wrong.
    first = is_layer(np.maximum(rank, 2), PIT_DEPTH).argmax(axis=1)[:, None]
    is_proven = np.take_along_axis(is_layer(filled // 2, 2 * PIT_DEPTH), first, axis=1)
    return np.take_along_axis(ordered, rank + first * (is_proven & (filled > 1)), axis=1)[:, 0]


def rasterize(
    places: np.ndarray, values: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Lay the values of buckets out by their x and y, from `low` to `high` inclusive."""
    raster = np.full((*(high - low + 1), *values.shape[1:]), np.inf, np.float32)
    raster[tuple((places[:, :2] - low).T)] = values
    return raster


def surfaces(lows: np.ndarray, floors: np.ndarray, cell_size: float) -> np.ndarray:
    """(8 X, 8 Y, HEIGHTS): the terrain under each patch of X by Y buckets, for each window.

    `lows` and `floors` are rasters of those buckets, with FINE_REACH and WIDE_REACH more around.
    """
    depth = PIT_DEPTH * cell_size
    patches = lows.transpose(0, 2, 1, 3).reshape(len(lows) * PATCHES, -1)
    nearby = _spread(windows.inner(windows.lowest(floors, 3), WIDE_REACH - FINE_REACH))
    patches = fill_pits(np.where(patches < nearby - depth, np.inf, patches), depth)
    fine = [windows.opening(patches, w, w) for w in _FINE_WINDOWS]
    # Where ground returns are few, an opening rests on the undergrowth between them.
    fine.append(windows.mean(windows.lowest(patches, 3), _SMOOTHING))
    # A patch of nothing but stray echoes may have no terrain in its window.
    *fine, smooth = (
        windows.inner(np.where(np.isfinite(s), s, nearby), FINE_REACH * PATCHES) for s in fine
    )

    # On a slope, the next bucket's floor is above all of this one. So with a dilation that is one
    # bucket wider, a wide surface takes over from the fine one only where something is shaved off.
    floors = raise_lone_floors(floors)
    wide = [
        _spread(windows.inner(windows.opening(floors, w, w + 2), WIDE_REACH)) for w in _WIDE_WINDOWS
    ]
    walled_off = _spread(windows.inner(_drop_beyond_walls(floors, _STEP * cell_size), WIDE_REACH))
    wide = [np.minimum(fine[-1], surface) for surface in wide]
    reliefs = [_least_relief(floors, w).clip(max=_MOST_RELIEF * cell_size) for w in _LEVEL_WINDOWS]
    level = [fine[0] - _spread(windows.inner(relief, WIDE_REACH)) for relief in reliefs]
    return np.stack([*fine, *wide, fine[-1] - walled_off, smooth, *level], axis=2)


def _spread(of_buckets: np.ndarray) -> np.ndarray:
    return windows.enlarge(of_buckets, PATCHES)


def _least_relief(floors: np.ndarray, window: int) -> np.ndarray:
    """The range of the floors, in the most level window over each bucket that is 40% filled."""
    is_filled = windows.sums((floors < np.inf).view(np.uint8), window) > 0.4 * window**2
    relief = windows.highest(floors, window) - windows.lowest(floors, window)
    return windows.lowest(np.where(is_filled, relief, np.inf), window)


def _drop_beyond_walls(floors: np.ndarray, step: float) -> np.ndarray:
    """How far the lowest floor in view lies below the lowest that can be walked to."""
    lowest, known = floors.copy(), np.where(floors < np.inf, floors, np.nan)
    walls = walls_between_rows(known, step), walls_between_rows(known.T, step)
    for _ in range(WIDE_REACH - 2):
        for side, wall in zip((lowest, lowest.T), walls, strict=True):
            forward, back = side[:-1] + wall, side[1:] + wall
            np.minimum(side[1:], forward, out=side[1:])
            np.minimum(side[:-1], back, out=side[:-1])
    return np.fmax(np.where(floors < np.inf, lowest, np.nan) - windows.lowest(floors, _VIEW), 0)


def walls_between_rows(floors: np.ndarray, step: float) -> np.ndarray:
    """Between each row and the next: infinite for a step that no steady slope explains, or 0."""
    rises = np.diff(floors, axis=0)
    padded = np.pad(rises, [(1, 1), (0, 0)], constant_values=np.nan)
    slope = np.fmax(np.fmin(padded[:-2] * np.sign(rises), padded[2:] * np.sign(rises)), 0)
    return np.where(np.abs(rises) - slope < step, np.float32(0), np.float32(np.inf))


def fill_pits(patches: np.ndarray, depth: float) -> np.ndarray:
    """A patch far below all those around it holds a stray echo, not the ground."""
    ring, (rows, columns) = _PIT_RING, patches.shape
    padded = np.pad(patches, ring, constant_values=np.inf)
    across = windows.lowest_in_boxes(padded, (ring, 2 * ring + 1))
    along = windows.lowest_in_boxes(padded[ring:-ring], (1, ring))
    around = np.minimum(
        np.minimum(across[:rows], across[-rows:]),
        np.minimum(along[:, :columns], along[:, -columns:]),
    )
    return np.where((patches + depth < around) & (around < np.inf), around, patches)


def raise_lone_floors(floors: np.ndarray) -> np.ndarray:
    """A sparse bucket's floor can be one stray echo, so two neighbours must be as low as it is."""
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(floors, 1, constant_values=np.inf), (3, 3)
    )
    third = np.sort(around.reshape(*floors.shape, 9))[..., 2]
    return np.where(third < np.inf, np.maximum(floors, third), floors)
