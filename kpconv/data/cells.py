"""Turns sources of any size into Cells: points are read in chunks, and set aside by block."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud, join_clouds
from kpconv.config import Config, has_context
from kpconv.data.batch_fields import FieldReader, layout_of
from kpconv.data.blocks import HALO, Spill, group, subsample_blocks
from kpconv.data.crops import NOWHERE, Cells
from kpconv.data.disk import GrowingArray, release, row_slices
from kpconv.data.frame import frame_of, in_metres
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
from kpconv.data.source import Source
from kpconv.errors import DataError, KPConvError
from kpconv.features.fields import ChannelReader
from kpconv.geometry import nearest_neighbors
from kpconv.specs import BUCKET_IN_CELLS

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CellCounts:
    """What a source holds, small enough to keep in memory for every source."""

    cells: int
    density: float  # points on a square metre of the buckets that hold any, seen from above
    class_cells: list[int]  # for each label, the partial ones included
    class_points: list[int]
    unlisted: list[tuple[int, int]]  # each code that no class lists, and its points
    is_predicted: bool = False  # whether kpconv wrote its labels
    las_codes: Sequence[int] = ()  # those of its labels, if they are a LAS file's


def refuse_own_labels(source: Source, counts: CellCounts) -> None:
    """A model must neither learn from kpconv's predictions nor be scored on them unawares."""
    if counts.is_predicted:
        raise DataError(
            f"The labels of {source.name} are predictions that kpconv wrote, so they are no truth "
            "to train or score on. If they have been checked or corrected since, name their field, "
            "as in --set label_field=classification."
        )


def subsample_source(source: Source, config: Config, labelled: bool) -> tuple[Cells, CellCounts]:
    subsampler = Subsampler(config, labelled)
    subsampler.add(source)
    subsampler.borrow()
    cells, (counts,) = subsampler.finish()
    return cells, counts


class _Added(NamedTuple):
    source: Source
    file: int  # its row of the gains
    points: int
    class_points: list[int]
    unlisted: list[tuple[int, int]]
    is_predicted: bool
    las_codes: list[int]


class Subsampler:
    """Gathers one source or several, and a halo from their neighbours, into one set of cells."""

    def __init__(self, config: Config, labelled: bool) -> None:
        self._config, self._labelled = config, labelled
        self._spill, self._truth, self._excluded = Spill(), GrowingArray(), GrowingArray()
        self._added: list[_Added] = []
        self._gains: list[np.ndarray] = []
        self._fields = FieldReader(config.batch_fields)
        self.unread: set[Path] = set()  # neighbours that gave no halo

    def add(self, source: Source) -> slice:
        """Returns the place of the source's points among all that were read."""
        first, config = self._truth.rows, self._config
        class_points, unlisted = np.zeros(len(allowed_classes(config)), np.int64), Counter[int]()
        is_predicted, las_codes = False, set[int]()
        with self._reading(source.name) as reader:
            parts = source.read()
            for cloud in [join_clouds(list(parts))] if config.normalize_shapes else parts:
                records, labels = _to_records(cloud, reader, self._fields, config, self._labelled)
                if self._labelled:
                    is_predicted |= holds_predictions(cloud, config)
                    class_points += np.bincount(
                        labels[labels != IGNORED], minlength=len(class_points)
                    )
                    unlisted += count_codes(
                        cloud[records["index"][records["label"] == IGNORED]], config
                    )
                    if has_las_labels(cloud, config):
                        codes = read_meant_codes(cloud, config)[records["index"]]
                        las_codes.update(np.unique(codes).tolist())
                self._excluded.append(
                    _excluded_points(cloud, records["index"], self._truth.rows, config)
                )
                records["index"] += self._truth.rows
                reader.measure(records["channels"])
                self._truth.append(labels)
                self._set_aside(records)
            for cloud in source.halo():
                records = _to_records(cloud, reader, self._fields, config, self._labelled)[0]
                records["index"] = HALO
                self._set_aside(records)
        counts = (
            self._truth.rows - first,
            class_points.tolist(),
            sorted(unlisted.items()),
            is_predicted,
            sorted(las_codes),
        )
        self._added.append(_Added(source, len(self._gains) - 1, *counts))
        return slice(first, self._truth.rows)

    def finish(self) -> tuple[Cells, list[CellCounts]]:
        """The cells, and counts for each source that was added. Those of cells are of them all."""
        config = self._config
        arrays = subsample_blocks(self._spill, self._truth.rows, np.array(self._gains), config)
        areas = arrays.pop("file_buckets").sum(axis=0) * (BUCKET_IN_CELLS * config.cell_size) ** 2
        cells = Cells.of(arrays | {"truth": self._truth.finish()})
        _attach_excluded(cells, self._excluded.finish(), config)
        class_cells = cells.bucket_counts.sum(axis=0).tolist()
        return cells, [
            CellCounts(
                len(cells),
                float(added.points / areas[added.file]) if areas[added.file] else 0.0,
                class_cells,
                added.class_points,
                added.unlisted,
                added.is_predicted,
                added.las_codes,
            )
            for added in self._added
        ]

    def borrow(self, halo: float | None = None) -> list[tuple[Source, slice]]:
        """Take in the adjoining files, as far as the footprints reach.

        If only the outer `halo` metres of that are a halo, the rest is labelled too. Those files
        are then returned, each with the place of its points.
        """
        footprints = [added.source.footprint for added in self._added if added.source.footprint]
        neighbors = {other.files[0]: other for f in footprints for other in f.neighbors}
        own, lenders = {a.source.files[0] for a in self._added if a.source.files}, []
        for path in sorted(neighbors.keys() - own):
            boxes = np.array([f.box for f in footprints if neighbors[path] in f.neighbors])
            try:
                lenders.append((neighbors[path], self._borrow(neighbors[path], boxes, halo)))
            except (KPConvError, OSError) as error:
                _log.warning("A neighbouring file gives no halo: %s", error)
                self.unread.add(path)
        return [] if halo is None else lenders

    def _borrow(self, source: Source, boxes: np.ndarray, halo: float | None) -> slice:
        first, low, high = self._truth.rows, boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)
        with self._reading(source.name) as reader:
            for cloud in source.read():
                records, labels = _to_records(cloud, reader, self._fields, self._config, False)
                reader.measure(records["channels"])
                x, y, _ = records["xyz"].T
                depth = np.minimum.reduce([x - low[0], high[0] - x, y - low[1], high[1] - y])
                is_halo = halo is None or depth < halo
                records["index"] = np.where(is_halo, HALO, records["index"] + self._truth.rows)
                self._truth.append(labels[: 0 if halo is None else None])
                self._set_aside(records.take(np.flatnonzero(depth >= 0)))
        return slice(first, self._truth.rows)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[ChannelReader]:
        """Each file has gains of its own. One that fails part of the way leaves no points."""
        reader = ChannelReader(self._config)
        self._gains.append(np.ones(reader.width, np.float32))
        with self._spill.whole_or_nothing():
            yield reader
        self._gains[-1] = reader.gains(name)

    def _set_aside(self, records: np.ndarray) -> None:
        records["file"] = len(self._gains) - 1
        self._spill.add(records, self._config)


def _to_records(
    cloud: Cloud, reader: ChannelReader, fields: FieldReader, config: Config, labelled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The usable points as one structured array, and the class of every point."""
    usable = np.flatnonzero(usable_points(cloud, config))
    labels = np.full(len(cloud), IGNORED, np.int16)
    if len(usable) < len(cloud):
        cloud = cloud[usable]
    if labelled:
        labels[usable] = classes_of(read_meant_codes(cloud, config), config)
    xyz = in_metres(cloud, config)
    if has_context(config):  # Then a point on a cell's edge is in one cell, whatever its file.
        xyz = xyz.round(6)
    if config.normalize_shapes and len(xyz):
        xyz = xyz - (xyz.min(axis=0) + xyz.max(axis=0)) / 2
        xyz /= np.linalg.norm(xyz, axis=1).max() or 1
    channels = reader.read(cloud, xyz, find_label_field(cloud, config))
    layout = [("xyz", "f8", 3), ("channels", "f4", channels.shape[1:]), ("index", "i4")]
    carried = fields.read(cloud)
    records = np.empty(len(xyz), [*layout, ("label", "i2"), ("file", "i4"), *layout_of(carried)])
    for name, values in carried.items():
        records[name] = values
    records["xyz"], records["channels"] = xyz, channels
    records["index"], records["label"] = usable, labels[usable]
    return records, labels


def _excluded_points(
    cloud: Cloud, usable: np.ndarray, first_index: int, config: Config
) -> np.ndarray:
    """Index, x, y and z of each noise or withheld point. Wild coordinates are clipped."""
    rows = np.delete(np.arange(len(cloud)), usable)
    xyz = frame_of(cloud, config).in_metres(cloud.xyz[rows]) if len(rows) else cloud.xyz[rows]
    return np.column_stack([first_index + rows, xyz.clip(-1e8, 1e8)])


def _attach_excluded(cells: Cells, excluded: np.ndarray, config: Config) -> None:
    """Give each noise or withheld point the nearest cell of the nearest bucket."""
    if len(cells) == 0 or len(excluded) == 0:
        return
    side = BUCKET_IN_CELLS * config.cell_size
    middles = np.pad((cells.buckets[:, :2] + 0.5) * side, [(0, 0), (0, 1)])
    for rows in row_slices(len(excluded)):
        indices, xyz = excluded[rows, 0].astype(np.int64), excluded[rows, 1:]
        placed = ~np.isnan(xyz).any(axis=1)
        cells.inverse[indices[~placed]] = NOWHERE
        indices, xyz = indices[placed], xyz[placed]
        order, buckets, bounds = group(nearest_neighbors(xyz * [1, 1, 0], middles))
        for (_, _, start, end), (first, last) in zip(
            cells.buckets[buckets[:, 0]], bounds, strict=True
        ):
            members = order[first:last]
            nearest = nearest_neighbors(xyz[members], cells.xyz[start:end])[:, 0]
            cells.inverse[indices[members]] = ~(start + nearest)
        release(excluded, cells.xyz, cells.inverse)
