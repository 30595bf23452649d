"""Decides for a whole object where its cells hesitate: a pond, a deck, a patch on a roof.

An object is a connected surface of one class, and its rim votes on it. Where the surface runs on
into another class, the rim votes for that class; where ground ends in a sheer drop, for building;
and elsewhere for the object as it is. The rim wins if it is surer than the model. Ground that is
part of a wide roof then becomes building, and ground in a level sheet of water becomes water.

A rare class stays only where the model is sure of it, and otherwise gives way to its parent.
Classes are known by their LAS codes.
"""

import itertools
from typing import NamedTuple

import numpy as np

from kpconv.data.cells import Cells, buckets_within, rows_of
from kpconv.data.labels import class_with_code
from kpconv.geometry import radius_neighbors
from kpconv.geometry.components import components
from kpconv.geometry.extension import extension
from kpconv.inference.labelling import CellResults
from kpconv.inference.still_water import is_still_water
from kpconv.inference.tiles import plan_tiles
from kpconv.inference.wide_roofs import is_on_a_roof
from kpconv.io.disk import GrowingArray, release, row_slices, take, zeros
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings
from kpconv.specs import OBJECT_REACH

_GROUND, _WATER, _BUILDING, _BRIDGE = range(4)
WATER_CODE = 9
_SURFACE_CODES = (2, WATER_CODE, 6, 17)
_PARENT_CODES = {9: 2, 17: 6, 14: 1, 15: 1, 7: 1, 18: 1}
_SURE = 0.6  # the confidence that a rare class needs
_WHOLE_RIM = 0.9  # the confidence that a rim of one voice is worth
_STEP, _DROP = 2, 7  # in cells: the most that a surface runs on over, and the least sheer drop
_PIXELS = 2  # along a bucket
_WIDEST = _PIXELS * (OBJECT_REACH - 3)  # in pixels. A wider object stays as the model gave it.
_CELLS_AT_ONCE, _PIECES_AT_ONCE, _BUCKETS_ACROSS = 200_000, 100_000, 512


class _Pieces(NamedTuple):
    """A piece is the cells of one surface class in one pixel, seen from above."""

    places: np.ndarray  # (P, 3) int32: the pixel, and the class's place in _SURFACE_CODES
    means: np.ndarray  # (P, 4): their mean z, confidence and probability of water, and their number
    buckets: np.ndarray  # as those of cells


class _Contacts(NamedTuple):
    """Each pair of pieces in one pixel or in two that touch, both ways round."""

    own: np.ndarray
    other: np.ndarray
    fall: np.ndarray  # from `own` down to `other`, in cells


def judge_objects(cells: Cells, results: CellResults, settings: CellSettings) -> None:
    """Change the results in place. A cell's old class and its new one swap their probabilities."""
    surfaces = np.array([class_with_code(settings, code) for code in _SURFACE_CODES])
    parents = np.arange(len(settings.classes))
    for codes in _PARENT_CODES.items():
        rare, parent = (class_with_code(settings, code) for code in codes)
        if rare >= 0 and parent >= 0:
            parents[rare] = parent

    side = settings.bucket_size / _PIXELS
    pieces, piece_of_cell = _cut_into_pieces(cells, results, surfaces, side)
    verdicts = zeros((len(pieces.places),), np.int16)

    def judge(box: np.ndarray) -> None:
        near = buckets_within(pieces.buckets, box[0] - OBJECT_REACH, box[1] + OBJECT_REACH)
        rows = rows_of(pieces.buckets[near])
        places, means = take(pieces.places, rows), take(pieces.means, rows)
        contacts = _contacts(places, means[:, 0], settings.cell_size)
        kinds, confidence = _vote(places, means, contacts)
        kinds[_is_ground_on_a_roof(places, means, contacts)] = _BUILDING
        classes = np.where(surfaces[kinds] < 0, surfaces[places[:, 2]], surfaces[kinds])
        classes = np.where(confidence < _SURE, parents[classes], classes)
        flat = np.flatnonzero(places[:, 2] <= _WATER)
        heights, _, wetness, sizes = means[flat].T
        still = flat[is_still_water(places[flat, :2], heights, wetness, sizes, side)]
        classes[still[classes[still] == surfaces[_GROUND]]] = surfaces[_WATER]
        buckets = places[:, :2] // _PIXELS
        is_own = ((buckets >= box[0]) & (buckets < box[1])).all(axis=1)
        verdicts[rows[is_own]] = classes[is_own]

    def rewrite(rows: slice) -> None:
        old, piece = results.classes[rows].astype(np.intp), piece_of_cell[rows]
        new = np.where(results.confidence[rows] < _SURE, parents.take(old), old)
        new[piece >= 0] = verdicts.take(piece[piece >= 0])
        changed = np.flatnonzero(new != old)
        old, new, changed = old[changed], new[changed], rows.start + changed
        results.classes[changed] = new
        if (votes := results.votes) is not None:
            votes[changed, old], votes[changed, new] = votes[changed, new], votes[changed, old]
            release(votes)
        release(results.classes, results.confidence, piece_of_cell, verdicts)

    boxes = plan_tiles(pieces.buckets, np.ones(len(pieces.buckets), bool), _PIECES_AT_ONCE)
    list(in_parallel(judge, boxes))
    list(in_parallel(rewrite, row_slices(len(cells))))


def _cut_into_pieces(
    cells: Cells, results: CellResults, surfaces: np.ndarray, side: float
) -> tuple[_Pieces, np.ndarray]:
    """The pieces, and each cell's piece or -1. `surfaces` are the classes that they are of."""
    kind_of_class = np.full(surfaces.max() + 2, -1)
    kind_of_class[surfaces[surfaces >= 0]] = np.flatnonzero(surfaces >= 0)

    def pool(bounds: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, _Pieces]:
        rows = slice(*bounds)
        kinds = kind_of_class.take(results.classes[rows].astype(np.intp), mode="clip")
        chosen = np.flatnonzero((kinds >= 0) & (results.confidence[rows] > 0))
        xyz = cells.xyz[rows].take(chosen, axis=0)
        wetness = results.wetness_of(rows, surfaces[_WATER])
        measures = xyz[:, 2], results.confidence[rows][chosen], wetness[chosen]
        values = np.stack(measures, axis=1, dtype=np.float32)
        xyz[:, 2] = (kinds.take(chosen) + 0.5) * side  # so that each class has cubes of its own
        _, means, _, members, buckets = extension().cells_by_square(
            xyz, values, None, side, _PIXELS, 0
        )
        release(cells.xyz, results.classes, results.confidence)
        one_of_each = np.zeros(len(means), np.intp)
        one_of_each[members] = np.arange(len(members))
        places = np.floor(xyz.take(one_of_each, axis=0) / side).astype(np.int32)
        means = np.column_stack([means, np.bincount(members, minlength=len(means))])
        return rows.start + chosen, members, _Pieces(places, means.astype(np.float32), buckets)

    piece_of_cell, columns = zeros((len(cells),), np.int32), [GrowingArray() for _ in range(3)]
    spans = _compact_spans(cells)
    for span, (rows, members, pieces) in zip(spans, in_parallel(pool, spans), strict=True):
        piece_of_cell[slice(*span)] = -1
        piece_of_cell[rows] = columns[0].rows + members
        pieces.buckets[:, 2:] += columns[0].rows
        for column, values in zip(columns, pieces, strict=True):
            column.append(values)
        release(piece_of_cell)
    places, means, buckets = (column.finish() for column in columns)
    return _Pieces(places, means, buckets[np.lexsort(buckets.T[1::-1])]), piece_of_cell


def _compact_spans(cells: Cells) -> list[tuple[int, int]]:
    """Ranges of rows that hold whole buckets, and lie close: pooling takes memory for their box."""
    x, y, starts, _ = cells.buckets[np.argsort(cells.buckets[:, 2])].T
    groups = np.stack([starts // _CELLS_AT_ONCE, x // _BUCKETS_ACROSS, y // _BUCKETS_ACROSS])
    edges = starts[1:][np.diff(groups).any(axis=0)]
    return list(itertools.pairwise([0, *edges.tolist(), len(cells)]))


def _contacts(places: np.ndarray, heights: np.ndarray, cell_size: float) -> _Contacts:
    pixels = places * [1.0, 1.0, 0.0]
    table = radius_neighbors(pixels, pixels, 1.5, threads=1)
    own, column = np.nonzero(table < len(table))
    other = table[own, column]
    return _Contacts(own, other, (heights.take(own) - heights.take(other)) / cell_size)


def _is_ground_on_a_roof(places: np.ndarray, means: np.ndarray, contacts: _Contacts) -> np.ndarray:
    """Water counts as ground here, since a level roof is taken for either."""
    (own, other, fall), kinds = contacts, places[:, 2]
    _, confidence, wetness, _ = means.T
    is_building, is_bridge = kinds == _BUILDING, kinds == _BRIDGE
    is_seam = is_building.take(own) != is_building.take(other)
    runs_on = np.abs(fall) < np.where(is_seam, _STEP, _DROP)
    runs_on &= ~(is_bridge.take(own) | is_bridge.take(other))
    # A doubt between ground and water is no reason to believe in a roof.
    confidence = np.where(kinds == _GROUND, confidence + wetness, confidence)
    buckets = places[:, :2] // _PIXELS
    return is_on_a_roof(buckets, is_building, confidence, own[runs_on], other[runs_on])


def _vote(
    places: np.ndarray, means: np.ndarray, contacts: _Contacts
) -> tuple[np.ndarray, np.ndarray]:
    """For each piece, the kind that its object is found to be, and how surely."""
    (own, other, fall), kinds = contacts, places[:, 2]
    _, confidence, _, cells = means.T
    is_joined = (kinds.take(own) == kinds.take(other)) & (np.abs(fall) < _DROP)
    objects = components(len(places), own[is_joined], other[is_joined])
    count = objects.max() + 1

    on_rim = objects.take(own) != objects.take(other)
    inner, outer, fall = own[on_rim], other[on_rim], fall[on_rim]
    is_sheer = (fall > _DROP) & (kinds[inner] <= _WATER)
    choices = np.select([np.abs(fall) < _STEP, is_sheer], [kinds[outer], _BUILDING], kinds[inner])
    ballots = (4 * objects[inner] + choices)[choices != kinds[inner]]
    votes = np.bincount(ballots, minlength=4 * count).reshape(count, 4)
    # Where nothing is beside it, the rim is a gap or the survey's edge, and speaks for no change.
    is_first = np.r_[True, (places[1:, :2] != places[:-1, :2]).any(axis=1)]
    empty_sides = 9 - np.bincount(own, is_first.take(other))
    rims = np.bincount(objects, empty_sides) + np.bincount(objects[inner], minlength=count)
    shares = votes / np.maximum(rims, 1)[:, None]

    sureness = np.bincount(objects, confidence * cells) / np.bincount(objects, cells)
    is_wide = _widths(objects, places, count) > _WIDEST
    is_outvoted = ((_WHOLE_RIM * shares.max(axis=1) > sureness) & ~is_wide)[objects]
    kinds = np.where(is_outvoted, shares.argmax(axis=1)[objects], kinds)
    return kinds, np.where(is_wide[objects] | is_outvoted, 1, sureness[objects])


def _widths(objects: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """The diagonal of each object's box."""
    sides = []
    for column in places.T[:2].astype(float):
        low, high = np.full(count, np.inf), np.full(count, -np.inf)
        np.minimum.at(low, objects, column)
        np.maximum.at(high, objects, column)
        sides.append(high - low)
    return np.hypot(*sides)
