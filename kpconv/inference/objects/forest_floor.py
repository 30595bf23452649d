"""Finds the ground under a canopy so dense that the network is sure of none of it.

One echo more or less hardly counts as a label, but a terrain with no support cuts through whole
hills. So where nothing near is a surface, a bucket's lowest cell is ground if it may well be.
"""

import numpy as np

from kpconv.data.cells import Cells, rows_of
from kpconv.data.labels import class_with_code
from kpconv.geometry import nearest_neighbors
from kpconv.inference.labelling import CellResults
from kpconv.io.disk import take
from kpconv.settings import CellSettings

_GROUND_CODE = 2
_NOISE_CODES = 7, 1  # Low noise is "other" to a model with no class for it.
_LEAST_PROBABILITY = 0.05
_BUCKETS_AT_ONCE = 500


def lone_ground(
    cells: Cells, results: CellResults, covered: np.ndarray, settings: CellSettings
) -> np.ndarray:
    """The rows of those cells. `covered` (N, 2) are the buckets that hold any surface."""
    places, covered = (np.pad(xy, [(0, 0), (0, 1)]) * 1.0 for xy in (cells.buckets[:, :2], covered))
    nearest = np.vstack([covered, np.full(3, np.inf)])[nearest_neighbors(places, covered)[:, 0]]
    is_bare = np.abs(places - nearest).max(axis=1) > 1
    is_labelled = take(results.confidence, cells.buckets[is_bare, 2]) > 0
    bare, found = cells.buckets[is_bare][is_labelled], [np.empty(0, np.intp)]
    noise = [class_with_code(settings, code) for code in _NOISE_CODES]
    for first in range(0, len(bare), _BUCKETS_AT_ONCE):
        lowest = _lowest_cells(cells, bare[first : first + _BUCKETS_AT_ONCE])
        is_likely = results.probability(lowest, _GROUND_CODE, settings) > _LEAST_PROBABILITY
        is_noise = np.isin(take(results.classes, lowest), noise)
        found.append(lowest[is_likely & ~is_noise])
    return np.concatenate(found)


def _lowest_cells(cells: Cells, buckets: np.ndarray) -> np.ndarray:
    rows, sizes = rows_of(buckets), buckets[:, 3] - buckets[:, 2]
    order = np.lexsort([take(cells.xyz, rows)[:, 2], np.arange(len(buckets)).repeat(sizes)])
    return rows[order[sizes.cumsum() - sizes]]
