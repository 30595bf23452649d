"""Finds instances from the votes of their cells.

Each cell of a class with instances votes for a centre. Votes are counted in bins that are fixed in
the world, and an instance is a peak of that count with the votes that are nearest to it. Every step
has a bounded reach, so no cut into tiles or files changes the result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kpconv.data.blocks import group
from kpconv.data.cells import Cells, buckets_within, rows_of
from kpconv.geometry import radius_neighbors
from kpconv.inference.labelling import CellResults, Instances
from kpconv.inference.tiles import plan_tiles
from kpconv.io.disk import release, take, zeros
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings
from kpconv.specs import INSTANCE_REACH

_BINS_IN_A_RADIUS = np.array([5, 5, 1.5])  # of the class's typical instance, along x, y and z
# In bins: how far a vote counts, how far apart peaks are, and how far a vote goes to its peak.
_BLUR, _APART, _CATCHMENT = 2.5, 3.5, 10
# Two cells affect each other through a vote of each, and the lengths above.
_LONGEST_VOTE = (INSTANCE_REACH * _BINS_IN_A_RADIUS[0] - _BLUR - _APART - _CATCHMENT) / 2 - 2
_LOWEST_PEAK = 0.05  # of a typical instance's cells
_CELLS_AT_ONCE, _BINS_AT_ONCE = 400_000, 20_000


class _Found(NamedTuple):
    """The instances of one class, among the cells of one tile."""

    rows: np.ndarray  # of the cells that are in one
    members: np.ndarray  # which peak each of those has
    peaks: np.ndarray  # (P, 4): the class, and the bin
    scores: np.ndarray


def find_instances(
    cells: Cells, results: CellResults, ways: np.ndarray, settings: CellSettings
) -> Instances:
    """For the cells that are owned. `ways` has each cell's vote, as the network gives it."""
    reach = settings.instance_reach

    def in_tile(box: np.ndarray) -> list[_Found]:
        near = cells.buckets[buckets_within(cells.buckets, box[0] - reach, box[1] + reach - 1)]
        is_inside = ((near[:, :2] >= box[0]) & (near[:, :2] < box[1])).all(axis=1)
        rows, is_own = rows_of(near), is_inside.repeat(near[:, 3] - near[:, 2])
        classes = np.where(results.confidence[rows] > 0, results.classes[rows], -1)
        found = []
        for label, name in enumerate(settings.classes):
            if name in settings.instance_sizes and (is_own & (chosen := classes == label)).any():
                *radii, typical_cells = settings.instance_sizes[name]
                votes = np.nan_to_num(ways[rows[chosen]]) * settings.bucket_size
                bins = _bins_of(take(cells.xyz, rows[chosen]), votes, *radii)
                members, peaks, scores = _gather(bins, typical_cells)
                is_kept = is_own[chosen] & (members >= 0)
                peaks = np.pad(peaks, [(0, 0), (1, 0)], constant_values=label)
                found.append(_Found(rows[chosen][is_kept], members[is_kept], peaks, scores))
        release(results.classes, results.confidence, ways)
        return found

    of_cells = zeros((len(cells),), np.int32)
    places, scores = dict[tuple[int, ...], int](), [0.0]  # Place 0 is for no instance.
    for tile in in_parallel(in_tile, plan_tiles(cells.buckets, cells.bucket_owned, _CELLS_AT_ONCE)):
        for found in tile:
            own = np.zeros(len(found.peaks), np.int32)
            for peak in np.unique(found.members):
                own[peak] = places.setdefault(tuple(found.peaks[peak].tolist()), len(scores))
                scores += [found.scores[peak]] if own[peak] == len(scores) else []
            of_cells[found.rows] = own[found.members]
        release(of_cells)
    return Instances(of_cells, list(places), np.array(scores), np.arange(len(scores), dtype="u4"))


def _bins_of(xyz: np.ndarray, votes: np.ndarray, across: float, upright: float) -> np.ndarray:
    sides = np.array([across, across, upright]) / _BINS_IN_A_RADIUS
    steps = votes / sides
    steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / _LONGEST_VOTE, 1)
    return np.floor(xyz / sides + steps).astype(np.int64)


def _gather(votes: np.ndarray, typical_cells: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the bin of each vote: its peak or -1, each peak's bin, and each peak's score."""
    order, bins, bounds = group(votes)
    counts = bounds[:, 1] - bounds[:, 0]
    heights = _blurred(bins, counts)

    # Of equal heights the last bin wins. Bins are sorted, so it is the same one in any tile.
    high = np.flatnonzero(heights >= _LOWEST_PEAK * typical_cells)
    ranks = np.append(heights[high].argsort(kind="stable").argsort(), -1)
    best = [ranks[table].max(axis=1) for _, table in _neighbors(bins[high], _APART)]
    peaks = high[np.concatenate([ranks[:0], *best]) == ranks[:-1]]

    members = np.full(len(votes), -1)
    if len(peaks):
        nearest = radius_neighbors(bins * 1.0, bins[peaks] * 1.0, _CATCHMENT, 1, threads=1)
        members[order] = np.where(nearest < len(peaks), nearest, -1)[:, 0].repeat(counts)
    return members, bins[peaks], heights[peaks] / typical_cells


def _blurred(bins: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The votes around each bin, where the nearer count for more. Whole numbers add up exactly."""
    places, weights, sums = np.vstack([bins, bins[:1]]), np.append(counts, 0), []
    for rows, table in _neighbors(bins, _BLUR):
        squares = np.square(places[table] - bins[rows, None]).sum(axis=2)
        sums.append((weights[table] * (np.ceil(_BLUR**2) - squares)).sum(axis=1))
    return np.concatenate(sums) / np.ceil(_BLUR**2)


def _neighbors(bins: np.ndarray, radius: float) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows of the table at a time, since each may be long."""
    places = bins.astype(float)
    for first in range(0, len(bins), _BINS_AT_ONCE):
        rows = slice(first, first + _BINS_AT_ONCE)
        yield rows, radius_neighbors(places[rows], places, radius, threads=1)
