"""Tells a scan from the air from one made on the ground, by what lies behind its walls.

From above, a wall has a roof on one side and ground on the other. From a street or within a room,
nothing is seen behind it.
"""

import numpy as np

from kpconv.data.cells import Cells, buckets_within, rows_of
from kpconv.errors import DataError
from kpconv.geometry import nearest_neighbors
from kpconv.io.disk import take
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings

_PLACES, _CELLS_IN_A_PLACE = 96, 40  # that are looked at
_NEIGHBORS = 16  # that give a cell its plane
_FEWEST_CELLS = 100
_BEHIND, _VOID = 2.5, 1.5  # metres: how far from a wall it looks, and how far from any point
_MOST_BLIND_WALLS = 0.02  # of the cells


def check_airborne(name: str, cells: Cells, settings: CellSettings) -> None:
    if (share := share_of_blind_walls(cells, settings)) > _MOST_BLIND_WALLS:
        raise DataError(
            f"{name} does not look airborne: {share:.0%} of it is walls with nothing behind them, "
            "as in a street or a room. This model is for scans from above. Train one on such data, "
            "or to label it all the same, add --set check_airborne=false."
        )


def share_of_blind_walls(cells: Cells, settings: CellSettings) -> float:
    """Estimated in a few buckets, which are drawn by their cells."""
    buckets = cells.buckets[cells.bucket_owned]
    totals = np.cumsum(buckets[:, 3] - buckets[:, 2])
    if len(buckets) == 0 or totals[-1] < _FEWEST_CELLS:
        return 0
    drawn = np.searchsorted(totals, (np.arange(_PLACES) + 0.5) / _PLACES * totals[-1])
    reach = np.ceil((_BEHIND + _VOID) / settings.bucket_size)

    def share_in(bucket: np.ndarray) -> float:
        place, (start, end) = bucket[:2], bucket[2:]
        near = buckets_within(cells.buckets, place - reach, place + reach)
        around = take(cells.xyz, rows_of(cells.buckets[near]))
        own = take(cells.xyz, np.arange(start, end, 1 + (end - start) // _CELLS_IN_A_PLACE))
        return _are_blind_walls(own, around).mean() if len(around) >= _NEIGHBORS else 0

    distinct, times = np.unique(drawn, return_counts=True)
    shares = list(in_parallel(share_in, buckets[distinct]))
    return float(np.average(shares, weights=times))


def _are_blind_walls(xyz: np.ndarray, around: np.ndarray) -> np.ndarray:
    patches = around[nearest_neighbors(xyz, around, _NEIGHBORS, threads=1)]
    patches -= patches.mean(axis=1, keepdims=True)
    spreads, axes = np.linalg.eigh(np.einsum("nki,nkj->nij", patches, patches))
    normals, (thickness, width, length) = axes[:, :, 0], spreads.T
    is_wall = (thickness < 0.08 * width) & (width > 0.15 * length) & (np.abs(normals[:, 2]) < 0.25)
    if not is_wall.any():
        return is_wall
    from_above, is_blind = around * [1, 1, 0], np.zeros(len(xyz), bool)
    for side in (-1, 1):
        places = (xyz + side * _BEHIND * normals) * [1, 1, 0]
        nearest = from_above[nearest_neighbors(places, from_above, threads=1)[:, 0]]
        is_blind |= np.linalg.norm(nearest - places, axis=1) > _VOID
    return is_wall & is_blind
