"""Pieces, which objects are made of: the cells of one surface class in one pixel, from above."""

import itertools
from typing import NamedTuple

import numpy as np

from kpconv.data.cells import Cells
from kpconv.geometry import radius_neighbors
from kpconv.geometry.components import components
from kpconv.geometry.extension import extension
from kpconv.inference.labelling import CellResults
from kpconv.io.disk import GrowingArray, release, take, zeros
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings

GROUND, WATER, BUILDING, BRIDGE = range(4)  # the kinds of surface
SURFACE_CODES = (2, 9, 6, 17)
PIXELS = 2  # along a bucket
STEP, DROP = 2, 7  # in cells: the most that a surface runs on over, and the least sheer drop
_SUREST = 0.999
_CELLS_AT_ONCE, _BUCKETS_ACROSS = 200_000, 512


class Pieces(NamedTuple):
    """Those of a part of the land, with each pair that shares a pixel or touches, both ways."""

    pixels: np.ndarray  # (P, 2) whole numbers
    kinds: np.ndarray  # as the model gave them
    heights: np.ndarray  # the mean z of a piece's cells
    confidence: np.ndarray  # their mean
    wetness: np.ndarray  # their mean probability of water
    cells: np.ndarray  # their number
    own: np.ndarray  # of each pair
    other: np.ndarray
    fall: np.ndarray  # from `own` down to `other`, in cells

    def joined_by(self, is_joined: np.ndarray) -> np.ndarray:
        """Each piece's object, if the chosen pairs join."""
        return components(len(self.kinds), self.own[is_joined], self.other[is_joined])

    def widths(self, objects: np.ndarray) -> np.ndarray:
        """The diagonal of each object's box, in pixels."""
        sides, count = [], objects.max() + 1
        for column in self.pixels.T.astype(float):
            low, high = np.full(count, np.inf), np.full(count, -np.inf)
            np.minimum.at(low, objects, column)
            np.maximum.at(high, objects, column)
            sides.append(high - low)
        return np.hypot(*sides)

    def evidence(self) -> np.ndarray:
        """The log odds of each piece's class, from 0. A doubt between ground and water is none.

        They are whole eighths, which add up exactly in any order.
        """
        sureness = self.confidence + self.wetness * (self.kinds == GROUND)
        sureness = sureness.astype(float).clip(0.5, _SUREST)
        return np.round(8 * np.log(sureness / (1 - sureness))) / 8


class StoredPieces(NamedTuple):
    """Those of a whole mosaic. The arrays may be mapped from disk."""

    places: np.ndarray  # (P, 3) int32: the pixel and the kind
    means: np.ndarray  # (P, 4): the four fields of `Pieces` that follow those
    buckets: np.ndarray  # as those of cells

    def load(self, rows: np.ndarray, cell_size: float) -> Pieces:
        places, means = take(self.places, rows), take(self.means, rows)
        heights, confidence, wetness, cells = means.T
        points = places * [1.0, 1.0, 0.0]
        table = radius_neighbors(points, points, 1.5, threads=1)
        own, column = np.nonzero(table < len(table))
        other = table[own, column]
        fall = (heights.take(own) - heights.take(other)) / cell_size
        pixels, kinds = places[:, :2], places[:, 2]
        return Pieces(pixels, kinds, heights, confidence, wetness, cells, own, other, fall)


def cut_into_pieces(
    cells: Cells, results: CellResults, surfaces: np.ndarray, settings: CellSettings
) -> tuple[StoredPieces, np.ndarray]:
    """The pieces, and each cell's piece or -1. `surfaces` has the class of each kind, or -1."""
    side, kind_of_class = settings.bucket_size / PIXELS, np.full(surfaces.max() + 2, -1)
    kind_of_class[surfaces[surfaces >= 0]] = np.flatnonzero(surfaces >= 0)

    def pool(bounds: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, StoredPieces]:
        rows = slice(*bounds)
        kinds = kind_of_class.take(results.classes[rows].astype(np.intp), mode="clip")
        chosen = np.flatnonzero((kinds >= 0) & (results.confidence[rows] > 0))
        xyz = cells.xyz[rows].take(chosen, axis=0)
        wetness = results.probability(rows, SURFACE_CODES[WATER], settings)
        measures = xyz[:, 2], results.confidence[rows][chosen], wetness[chosen]
        values = np.stack(measures, axis=1, dtype=np.float32)
        xyz[:, 2] = (kinds.take(chosen) + 0.5) * side  # so that each class has cubes of its own
        _, means, _, members, buckets = extension().cells_by_square(
            xyz, values, None, side, PIXELS, 0
        )
        release(cells.xyz, results.classes, results.confidence)
        one_of_each = np.zeros(len(means), np.intp)
        one_of_each[members] = np.arange(len(members))
        places = np.floor(xyz.take(one_of_each, axis=0) / side).astype(np.int32)
        means = np.column_stack([means, np.bincount(members, minlength=len(means))])
        return rows.start + chosen, members, StoredPieces(places, means.astype(np.float32), buckets)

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
    return StoredPieces(places, means, buckets[np.lexsort(buckets.T[1::-1])]), piece_of_cell


def _compact_spans(cells: Cells) -> list[tuple[int, int]]:
    """Ranges of rows that hold whole buckets, and lie close: pooling takes memory for their box."""
    x, y, starts, _ = cells.buckets[np.argsort(cells.buckets[:, 2])].T
    groups = np.stack([starts // _CELLS_AT_ONCE, x // _BUCKETS_ACROSS, y // _BUCKETS_ACROSS])
    edges = starts[1:][np.diff(groups).any(axis=0)]
    return list(itertools.pairwise([0, *edges.tolist(), len(cells)]))
