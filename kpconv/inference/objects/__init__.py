"""Decides for a whole object where its cells hesitate: a pond, a deck, a patch on a roof.

Classes are known by their LAS codes. A rare one stays only where the model is sure of it, and
otherwise gives way to its parent.
"""

import numpy as np

from kpconv.data.cells import Cells, buckets_within, rows_of
from kpconv.data.labels import class_with_code
from kpconv.inference.labelling import CellResults
from kpconv.inference.objects.forest_floor import lone_ground
from kpconv.inference.objects.pieces import (
    BUILDING,
    GROUND,
    PIXELS,
    SURFACE_CODES,
    WATER,
    Pieces,
    cut_into_pieces,
)
from kpconv.inference.objects.rims import vote
from kpconv.inference.objects.specks import find_strays
from kpconv.inference.objects.still_water import is_still_water
from kpconv.inference.objects.wide_roofs import is_on_a_roof
from kpconv.inference.tiles import plan_tiles
from kpconv.io.disk import release, row_slices, zeros
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings
from kpconv.specs import OBJECT_REACH

_PARENT_CODES = {9: 2, 17: 6, 14: 1, 15: 1, 7: 1, 18: 1}
_STRAY_CODES = (6, 5, 1)  # What lies in a pit may be real, as in a well, so it is not noise.
_SURE = 0.6  # the confidence that a rare class needs
_PIECES_AT_ONCE = 100_000


def judge_objects(cells: Cells, results: CellResults, settings: CellSettings) -> None:
    """Change the results in place. A cell's old class and its new one swap their probabilities."""
    surfaces, parents = _surface_classes(settings), _parent_classes(settings)
    stored, piece_of_cell = cut_into_pieces(cells, results, surfaces, settings)
    verdicts = zeros((len(stored.places),), np.int16)
    is_covered = np.zeros(len(stored.buckets), bool)  # whether a bucket still holds a surface

    def judge(box: np.ndarray) -> None:
        near = buckets_within(stored.buckets, box[0] - OBJECT_REACH, box[1] + OBJECT_REACH)
        rows = rows_of(stored.buckets[near])
        pieces = stored.load(rows, settings.cell_size)
        classes, buckets = _classes_of(pieces, settings), pieces.pixels // PIXELS
        is_own = ((buckets >= box[0]) & (buckets < box[1])).all(axis=1)
        verdicts[rows[is_own]] = classes[is_own]
        own = buckets_within(stored.buckets, box[0], box[1] - 1)
        sizes = np.diff(stored.buckets[own, 2:])[:, 0]
        is_surface = np.isin(classes[is_own], surfaces)
        is_covered[own] = np.logical_or.reduceat(is_surface, sizes.cumsum() - sizes)

    def rewrite(rows: slice) -> None:
        old, piece = results.classes[rows].astype(np.intp), piece_of_cell[rows]
        new = np.where(results.confidence[rows] < _SURE, parents.take(old), old)
        new[piece >= 0] = verdicts.take(piece[piece >= 0])
        new[floor[(floor >= rows.start) & (floor < rows.stop)] - rows.start] = surfaces[GROUND]
        changed = np.flatnonzero(new != old)
        old, new, changed = old[changed], new[changed], rows.start + changed
        results.classes[changed] = new
        if (votes := results.votes) is not None:
            votes[changed, old], votes[changed, new] = votes[changed, new], votes[changed, old]
            release(votes)
        release(results.classes, results.confidence, piece_of_cell, verdicts)

    boxes = plan_tiles(stored.buckets, np.ones(len(stored.buckets), bool), _PIECES_AT_ONCE)
    list(in_parallel(judge, boxes))
    floor = lone_ground(cells, results, stored.buckets[is_covered, :2], settings)
    list(in_parallel(rewrite, row_slices(len(cells))))


def _classes_of(pieces: Pieces, settings: CellSettings) -> np.ndarray:
    """What each piece is found to be. It keeps its class where the model lacks the one found."""
    surfaces = _surface_classes(settings)

    kinds, confidence = vote(pieces)
    kinds[is_on_a_roof(pieces)] = BUILDING
    strays = find_strays(pieces, kinds, settings.cell_size)

    classes = np.where(surfaces[kinds] < 0, surfaces[pieces.kinds], surfaces[kinds])
    classes = np.where(confidence < _SURE, _parent_classes(settings)[classes], classes)
    is_still = is_still_water(pieces, settings.bucket_size / PIXELS)
    classes[is_still & (classes == surfaces[GROUND])] = surfaces[WATER]
    for rows, code in zip(strays, _STRAY_CODES, strict=True):
        if (found := class_with_code(settings, code)) >= 0:
            classes[rows] = found
    return classes


def _surface_classes(settings: CellSettings) -> np.ndarray:
    return np.array([class_with_code(settings, code) for code in SURFACE_CODES])


def _parent_classes(settings: CellSettings) -> np.ndarray:
    """For each class, the one that it gives way to, or itself."""
    parents = np.arange(len(settings.classes))
    for codes in _PARENT_CODES.items():
        rare, parent = (class_with_code(settings, code) for code in codes)
        if rare >= 0 and parent >= 0:
            parents[rare] = parent
    return parents
