"""Turns sources of any size into Cells: points are read in chunks, and set aside by block."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud, join_clouds
from kpconv.data.batch_fields import FieldReader
from kpconv.data.blocks import group, subsample_blocks
from kpconv.data.cells import CellCounts, Cells, Role
from kpconv.data.frame import frame_of, in_metres, in_unit_ball, lacks_unit
from kpconv.data.labels import (
    allowed_classes,
    classes_of,
    count_codes,
    find_label_field,
    has_las_labels,
    holds_predictions,
    read_meant_codes,
    usable_points,
)
from kpconv.data.records import HALO, STEPS_IN_A_METRE, Points, PointsByBlock, Records
from kpconv.data.source import Source
from kpconv.errors import DataError, KPConvError
from kpconv.features.fields import ChannelReader
from kpconv.geometry import nearest_neighbors
from kpconv.io.disk import GrowingArray, release, row_slices
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings

_log = logging.getLogger(__name__)


def subsample_source(
    source: Source, settings: CellSettings, labelled: bool
) -> tuple[Cells, CellCounts]:
    subsampler = Subsampler(settings, labelled)
    cells, (counts,) = subsampler.finish([subsampler.add(source)])
    return cells, counts


@dataclass
class Part:
    """One source among those that are subsampled together."""

    source: Source
    points: slice  # its place among all the points that were read
    file: int  # its row of the gains
    usable: int = 0  # how many of its points are in cells
    class_points: np.ndarray | int = 0
    unlisted: Counter[int] = field(default_factory=Counter)
    is_predicted: bool = False
    lacks_unit: bool = False  # whether it is read in metres only because nothing says otherwise
    las_codes: set[int] = field(default_factory=set)

    def checked(self) -> "Part":
        """Itself, if it can be labelled."""
        if self.points.stop > self.points.start and not self.usable:
            raise DataError(
                f"{self.source.name}: every point is withheld, noise or without a position; "
                "none can be labelled."
            )
        return self


class Margins(NamedTuple):
    """The files around those that are labelled."""

    parts: list[Part]  # those of which some points are labelled too
    unread: set[Path]


class Subsampler:
    """Gathers one source or several, and a halo from their neighbours, into one set of cells."""

    def __init__(self, settings: CellSettings, labelled: bool) -> None:
        self._settings, self._labelled = settings, labelled
        self._points, self._truth, self._excluded = PointsByBlock(), GrowingArray(), GrowingArray()
        self._gains: list[np.ndarray] = []
        self._fields = FieldReader(settings.batch_fields)

    def add(self, source: Source) -> Part:
        first, settings = self._truth.rows, self._settings
        part = Part(source, slice(0), len(self._gains))
        with self._reading(source.name) as reader:

            def prepare(chunk: tuple[Cloud, int]) -> tuple[Cloud, Points, Records]:
                points = self._usable(*chunk, reader, self._labelled)
                return chunk[0], points, Records.of(points, part.file, settings.cell_size)

            chunks = source.read()
            chunks = [join_clouds(list(chunks))] if settings.normalize_shapes else chunks
            for cloud, points, records in in_parallel(prepare, _numbered(chunks, first)):
                self._note(part, cloud, points)
                reader.measure(points.channels)
                self._points.add(records)
            for cloud in source.halo():
                points = self._usable(cloud, 0, reader, self._labelled)
                points.indices[:] = HALO
                self._points.add(Records.of(points, part.file, settings.cell_size))
        part.points = slice(first, self._truth.rows)
        return part

    def borrow(self, parts: list[Part], halo: float | None = None) -> Margins:
        """Take in the adjoining files, as far as the parts' footprints reach.

        If only the outer `halo` metres of that are a halo, the rest is labelled too.
        """
        footprints = [part.source.footprint for part in parts if part.source.footprint]
        neighbors = {other.files[0]: other for f in footprints for other in f.neighbors}
        own, margins = {p.source.files[0] for p in parts if p.source.files}, Margins([], set())
        for path in sorted(neighbors.keys() - own):
            boxes = np.array([f.box for f in footprints if neighbors[path] in f.neighbors])
            try:
                margins.parts.append(self._borrow(neighbors[path], boxes, halo))
            except (KPConvError, OSError) as error:
                _log.warning("A neighbouring file gives no halo: %s", error)
                margins.unread.add(path)
        return margins._replace(parts=[]) if halo is None else margins

    def finish(self, parts: list[Part]) -> tuple[Cells, list[CellCounts]]:
        """The cells, and counts for each of the parts. Those of cells are of them all."""
        settings, gains = self._settings, np.array(self._gains)
        cells, buckets = subsample_blocks(self._points, self._truth.finish(), gains, settings)
        _attach_excluded(cells, self._excluded.finish(), settings)
        class_cells, areas = cells.bucket_counts.sum(axis=0), buckets * settings.bucket_size**2
        return cells, [
            CellCounts(
                len(cells),
                float((part.points.stop - part.points.start) / (areas[part.file] or np.inf)),
                class_cells.tolist(),
                (np.zeros_like(class_cells) + part.class_points).tolist(),
                sorted(part.unlisted.items()),
                part.is_predicted,
                sorted(part.las_codes),
            )
            for part in parts
        ]

    def _note(self, part: Part, cloud: Cloud, points: Points) -> None:
        """Count a chunk's labels, and keep what its points need to get their results back."""
        settings, usable = self._settings, points.indices - self._truth.rows
        labels = np.full(len(cloud), IGNORED, np.int16)
        part.usable += len(usable)
        part.lacks_unit = lacks_unit(cloud, settings)
        if self._labelled:
            labels[usable], is_ignored = points.labels, points.labels == IGNORED
            codes = read_meant_codes(cloud, settings)[usable]
            part.is_predicted |= holds_predictions(cloud, settings)
            labels_in_all = len(allowed_classes(settings))
            part.class_points += np.bincount(points.labels[~is_ignored], minlength=labels_in_all)
            part.unlisted += count_codes(codes[is_ignored])
            if has_las_labels(cloud, settings):
                part.las_codes.update(count_codes(codes))
        self._excluded.append(_excluded_points(cloud, usable, self._truth.rows, settings))
        self._truth.append(labels)

    def _borrow(self, source: Source, boxes: np.ndarray, halo: float | None) -> Part:
        first, low, high = self._truth.rows, boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)
        file = len(self._gains)
        with self._reading(source.name) as reader:

            def prepare(chunk: tuple[Cloud, int]) -> tuple[int, np.ndarray, Records]:
                points = self._usable(*chunk, reader, False)
                x, y, _ = points.xyz.T
                depth = np.minimum.reduce([x - low[0], high[0] - x, y - low[1], high[1] - y])
                points.indices[depth < (np.inf if halo is None else halo)] = HALO
                near = points.take(np.flatnonzero(depth >= 0))
                records = Records.of(near, file, self._settings.cell_size)
                return len(chunk[0]), points.channels, records

            for count, channels, records in in_parallel(prepare, _numbered(source.read(), first)):
                reader.measure(channels)
                self._truth.append(np.full(0 if halo is None else count, IGNORED, np.int16))
                self._points.add(records)
        return Part(source, slice(first, self._truth.rows), file)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[ChannelReader]:
        """Each file has gains of its own. One that fails part of the way leaves no points."""
        reader = ChannelReader(self._settings)
        self._gains.append(np.ones(reader.width, np.float32))
        with self._points.whole_or_nothing():
            yield reader
        self._gains[-1] = reader.gains(name)

    def _usable(self, cloud: Cloud, first: int, reader: ChannelReader, labelled: bool) -> Points:
        """`first` is the index of the cloud's first point."""
        settings = self._settings
        usable = np.flatnonzero(usable_points(cloud, settings))
        if len(usable) < len(cloud):
            cloud = cloud[usable]
        labels = np.full(len(cloud), IGNORED, np.int16)
        if labelled:
            labels[:] = classes_of(read_meant_codes(cloud, settings), settings)
        xyz = np.ascontiguousarray(in_metres(cloud, settings))
        if settings.has_context:
            xyz = xyz * STEPS_IN_A_METRE
            np.divide(np.rint(xyz, out=xyz), STEPS_IN_A_METRE, out=xyz)
        if settings.normalize_shapes and len(xyz):
            xyz = in_unit_ball(xyz)
        channels = reader.read(cloud, xyz, find_label_field(cloud, settings))
        indices = (first + usable).astype(np.int32)
        return Points(xyz, channels, indices, labels, self._fields.read(cloud))


def _numbered(chunks: Iterable[Cloud], first: int) -> Iterator[tuple[Cloud, int]]:
    """Each chunk, and the index of its first point."""
    for cloud in chunks:
        yield cloud, first
        first += len(cloud)


def _excluded_points(
    cloud: Cloud, usable: np.ndarray, first_index: int, settings: CellSettings
) -> np.ndarray:
    """Index, x, y and z of each noise or withheld point. Wild coordinates are clipped."""
    if len(usable) == len(cloud):
        return np.empty((0, 4))
    rows = np.delete(np.arange(len(cloud)), usable)
    xyz = frame_of(cloud, settings).in_metres(cloud.xyz[rows])
    return np.column_stack([first_index + rows, xyz.clip(-1e8, 1e8)])


def _attach_excluded(cells: Cells, excluded: np.ndarray, settings: CellSettings) -> None:
    """Give each noise or withheld point the nearest cell of the nearest bucket."""
    if len(cells) == 0 or len(excluded) == 0:
        return
    side = settings.bucket_size
    middles = np.pad((cells.buckets[:, :2] + 0.5) * side, [(0, 0), (0, 1)])
    for rows in row_slices(len(excluded)):
        indices, xyz = excluded[rows, 0].astype(np.int64), excluded[rows, 1:]
        placed = ~np.isnan(xyz).any(axis=1)
        indices, xyz = indices[placed], xyz[placed]
        cells.point_roles[indices] = Role.NEARBY
        order, buckets, bounds = group(nearest_neighbors(xyz * [1, 1, 0], middles))
        for (_, _, start, end), (first, last) in zip(
            cells.buckets[buckets[:, 0]], bounds, strict=True
        ):
            members = order[first:last]
            nearest = nearest_neighbors(xyz[members], cells.xyz[start:end])[:, 0]
            cells.point_cells[indices[members]] = start + nearest
        release(excluded, cells.xyz, cells.point_cells, cells.point_roles)
