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
# A peak joins a higher one if either lies within the other's body, which ends this many standard
# deviations out. It does so over a few bins at most, and then once more.
_BODY, _WIDEST_JOIN = 2.25, 15
# Two cells affect each other through a vote of each, and all the lengths above.
_BETWEEN_VOTES = _BLUR + _APART + _CATCHMENT + 2 * _WIDEST_JOIN
_LONGEST_VOTE = (INSTANCE_REACH * _BINS_IN_A_RADIUS[0] - _BETWEEN_VOTES) / 2 - 2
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
                votes = np.nan_to_num(ways[rows[chosen]]) * settings.bucket_size
                xyz, size = take(cells.xyz, rows[chosen]), settings.instance_sizes[name]
                members, peaks, scores = _gather(xyz, votes, *size)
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


def _gather(
    xyz: np.ndarray, ways: np.ndarray, across: float, upright: float, typical_cells: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the votes of one class's cells: each one's peak or -1, and each peak's bin and score."""
    sides = np.array([across, across, upright]) / _BINS_IN_A_RADIUS
    steps = ways / sides
    steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / _LONGEST_VOTE, 1)
    votes = np.floor(xyz / sides + steps)
    _, bins, bounds = group(votes)
    peaks, heights = _peaks(bins, bounds[:, 1] - bounds[:, 0], _LOWEST_PEAK * typical_cells)
    if len(peaks) == 0:
        return np.full(len(xyz), -1), peaks.astype(np.int64), heights

    nearest = radius_neighbors(votes, peaks, _CATCHMENT, 1, threads=1)[:, 0]
    is_central = np.linalg.norm(votes - peaks.take(nearest, axis=0, mode="clip"), axis=1) <= _BLUR
    joined = _join(peaks, nearest[is_central], steps[is_central])
    return np.append(joined, -1)[nearest], peaks.astype(np.int64), heights / typical_cells


def _peaks(bins: np.ndarray, counts: np.ndarray, lowest: float) -> tuple[np.ndarray, np.ndarray]:
    """The bins that stand above all around them, and their heights; the lowest first."""
    heights = _blurred(bins, counts)
    # The bins are sorted, so equal heights come in the same order in any tile.
    order = heights.argsort(kind="stable")[(heights < lowest).sum() :]
    is_peak = np.zeros(len(order), bool)
    for rows, table in _neighbors(bins[order], _APART):
        highest = np.where(table < len(order), table, -1).max(axis=1)
        is_peak[rows] = highest == np.arange(len(order))[rows]
    return bins[order[is_peak]], heights[order[is_peak]]


def _join(peaks: np.ndarray, voted: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The peak that each one ends in. An instance that is larger than usual has several.

    `steps` are the ways of the votes that lie at the peaks `voted`, so they show each one's body.
    """
    moments = np.zeros((len(peaks), 3, 3))
    np.add.at(moments, voted, steps[:, :, None] * steps[:, None])
    moments /= np.bincount(voted, minlength=len(peaks)).clip(min=1)[:, None, None]

    own = np.arange(len(peaks))
    others = radius_neighbors(peaks, peaks, _WIDEST_JOIN, threads=1)  # Itself comes first.
    others = np.where(others < len(peaks), others, own[:, None])
    gaps = peaks[others] - peaks[:, None]
    variances = np.maximum(  # along each gap, times its squared length
        np.einsum("pni,pij,pnj->pn", gaps, moments, gaps),
        np.einsum("pni,pnij,pnj->pn", gaps, moments[others], gaps),
    )
    is_within = np.square(gaps).sum(axis=2) ** 2 < _BODY**2 * variances
    joined = others[own, (is_within & (others > own[:, None])).argmax(axis=1)]
    return joined[joined]


def _blurred(bins: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The votes around each bin, where the nearer count for more. Whole numbers add up exactly."""
    places, weights, sums = np.vstack([bins, bins[:1]]), np.append(counts, 0), []
    for rows, table in _neighbors(bins, _BLUR):
        squares = np.square(places[table] - bins[rows, None]).sum(axis=2)
        sums.append((weights[table] * (np.ceil(_BLUR**2) - squares)).sum(axis=1))
    return np.concatenate(sums) / np.ceil(_BLUR**2)


def _neighbors(bins: np.ndarray, radius: float) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows of the table at a time, since each may be long."""
    for first in range(0, len(bins), _BINS_AT_ONCE):
        rows = slice(first, first + _BINS_AT_ONCE)
        yield rows, radius_neighbors(bins[rows], bins, radius, threads=1)
