"""Notices a survey in feet that states no unit, by the model's doubt.

Doubt alone proves little, since any land looks flatter and plainer when it is shrunk. So what
stands on the land must also be too tall. Wires, pylons and cloud are that tall in metres too.
"""

import logging
from collections.abc import Callable

import numpy as np

from kpconv.data.cells import Cells, rows_of
from kpconv.data.labels import class_codes
from kpconv.errors import DataError
from kpconv.inference.labelling import CellResults
from kpconv.io.disk import take
from kpconv.settings import CellSettings
from kpconv.specs import METRES_IN_UNIT

_log = logging.getLogger(__name__)

_FEWEST_CELLS, _SAMPLE_BUCKETS = 2_000, 500
_PLACES, _CELLS_OF_A_PLACE = 5, 30_000  # The doubt of one place swings with what is in it.
_ALOFT_CODES = (1, 7, 14, 15, 18)  # In a model with fewer classes, the first holds the others.
_MOST_DOUBT = 0.08  # 1 less the mean confidence
_TALLEST, _TALL_SHARE = 30, 0.05  # metres, and the share of the buckets that may rise above that
_CLEARLY_BETTER = 2  # times less doubt


def check_unit(
    name: str,
    cells: Cells,
    results: CellResults,
    settings: CellSettings,
    confidence_in: Callable[[np.ndarray], float],
) -> None:
    """`confidence_in` labels positions in metres, and gives the mean confidence."""
    buckets = cells.buckets[cells.bucket_owned]
    spread = buckets[:: 1 + len(buckets) // _SAMPLE_BUCKETS]
    if len(cells) >= _FEWEST_CELLS and _is_suspect(spread, cells, results, settings):
        xyz = take(cells.xyz, rows_of(_of_several_places(buckets)))
        as_metres, as_feet = (1 - confidence_in(xyz * METRES_IN_UNIT[u]) for u in ("metre", "foot"))
        if as_metres > _CLEARLY_BETTER * as_feet:
            raise DataError(
                f"{name} states no unit of length, and fits feet far better than metres. Give its "
                "unit: --set unit=foot, --set unit=us_survey_foot or --set unit=metre."
            )
    _log.info(
        "%s: no unit is stated, so it is read in metres. For feet, add --set unit=foot.", name
    )


def _is_suspect(
    buckets: np.ndarray, cells: Cells, results: CellResults, settings: CellSettings
) -> bool:
    rows, sizes = rows_of(buckets), buckets[:, 3] - buckets[:, 2]
    if 1 - results.confidence[rows].mean() < _MOST_DOUBT:
        return False
    is_aloft = np.isin(class_codes(settings)[results.classes[rows].astype(int)], _ALOFT_CODES)
    z, starts = np.where(is_aloft, np.nan, take(cells.xyz, rows)[:, 2]), np.cumsum(sizes) - sizes
    heights = np.fmax.reduceat(z, starts) - np.fmin.reduceat(z, starts)
    return bool((heights > _TALLEST).mean() > _TALL_SHARE)


def _of_several_places(buckets: np.ndarray) -> np.ndarray:
    sizes, is_taken = buckets[:, 3] - buckets[:, 2], np.zeros(len(buckets), bool)
    for middle in np.random.default_rng(0).choice(buckets[:, :2], _PLACES):
        nearest = np.argsort(np.abs(buckets[:, :2] - middle).max(axis=1), kind="stable")
        is_taken[nearest[: 1 + np.searchsorted(sizes[nearest].cumsum(), _CELLS_OF_A_PLACE)]] = True
    return buckets[is_taken]
