"""Turns a source of any size into Cells, in bounded memory.

Points are read in chunks and set aside by block; then each block is subsampled alone. Blocks are
whole buckets on the lattice of the cells, so their size changes neither a cell nor a crop.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud, join_clouds
from kpconv.config import Config
from kpconv.data.crops import BUCKET_IN_CELLS, Cells
from kpconv.data.disk import GrowingArray, filled, release, row_slices
from kpconv.data.labels import classes_of, count_codes, find_label_field, read_codes, usable_points
from kpconv.data.source import Source, in_metres
from kpconv.features.fields import ChannelReader
from kpconv.geometry import grid_subsample, nearest_neighbors

BLOCK_IN_BUCKETS = 32
_HALO = -1  # the index that marks a point as borrowed from an adjoining file


@dataclass(frozen=True)
class CellCounts:
    """What a source holds, small enough to keep in memory for every source."""

    cells: int
    density: float  # points on a square metre of the buckets that hold any, seen from above
    class_cells: list[int]
    class_points: list[int]
    unlisted: list[tuple[int, int]]  # each code that no class lists, and its points


def subsample_source(source: Source, config: Config, labelled: bool) -> tuple[Cells, CellCounts]:
    spill, reader = _Spill(config), ChannelReader(config)
    truth, excluded = GrowingArray(), GrowingArray()
    class_points, unlisted = np.zeros(len(config.classes), np.int64), Counter[int]()
    parts = source.read()
    for cloud in [join_clouds(list(parts))] if config.normalize_shapes else parts:
        records, labels = _to_records(cloud, reader, config, labelled)
        if labelled:
            class_points += np.bincount(labels[labels != IGNORED], minlength=len(class_points))
            unlisted += count_codes(cloud[records["index"][records["label"] == IGNORED]], config)
        excluded.append(_excluded_points(cloud, records["index"], truth.rows, config))
        records["index"] += truth.rows
        reader.measure(records["channels"])
        truth.append(labels)
        spill.add(records)
    for cloud in source.halo():
        records, _ = _to_records(cloud, reader, config, labelled)
        records["index"] = _HALO
        spill.add(records)

    arrays = _subsample_blocks(spill, truth.rows, config)
    cells = Cells(**arrays, gains=reader.gains(source.name), truth=truth.finish())
    _attach_excluded(cells, excluded.finish(), config)
    class_cells = cells.bucket_counts.sum(axis=0).tolist()
    counts = class_cells, class_points.tolist(), sorted(unlisted.items())
    return cells, CellCounts(len(cells), _density(cells, config), *counts)


def _density(cells: Cells, config: Config) -> float:
    if not cells.owned.any():
        return 0.0
    buckets = np.logical_or.reduceat(cells.owned, np.sort(cells.buckets[:, 2])).sum()
    return float(len(cells.inverse) / buckets / (BUCKET_IN_CELLS * config.cell_size) ** 2)


def _to_records(
    cloud: Cloud, reader: ChannelReader, config: Config, labelled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The usable points as one structured array, and the class of every point."""
    usable = np.flatnonzero(usable_points(cloud, config))
    labels = np.full(len(cloud), IGNORED, np.int16)
    if len(usable) < len(cloud):
        cloud = cloud[usable]
    if labelled:
        labels[usable] = classes_of(read_codes(cloud, config), config)
    xyz = in_metres(cloud, config)
    if config.normalize_shapes and len(xyz):
        xyz = xyz - (xyz.min(axis=0) + xyz.max(axis=0)) / 2
        xyz /= np.linalg.norm(xyz, axis=1).max() or 1
    channels = reader.read(cloud, xyz, find_label_field(cloud, config))
    layout = [("xyz", "f8", 3), ("channels", "f4", channels.shape[1:]), ("index", "i4")]
    records = np.empty(len(xyz), [*layout, ("label", "i2")])
    records["xyz"], records["channels"] = xyz, channels
    records["index"], records["label"] = usable, labels[usable]
    return records, labels


def _bucket_of(xyz: np.ndarray, config: Config) -> np.ndarray:
    # Through the cell's own number, so that rounding cannot part a cell between two buckets.
    return np.floor(xyz[:, :2] / config.cell_size).astype(np.int64) // BUCKET_IN_CELLS


def _group(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For rows of keys: the order that sorts them, the distinct keys, and their bounds in it."""
    order = np.lexsort(keys.T[::-1])
    ordered = keys[order]
    changes = np.flatnonzero((ordered[1:] != ordered[:-1]).any(axis=1)) + 1
    edges = np.concatenate([[0], changes, [len(keys)]]) if len(keys) else np.zeros(1, np.int64)
    return order, ordered[edges[:-1]], np.column_stack([edges[:-1], edges[1:]])


class _Spill:
    """Records in order of arrival, and which runs of them belong to each block."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._records = GrowingArray()
        self._runs: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)

    def add(self, records: np.ndarray) -> None:
        order, blocks, bounds = _group(_bucket_of(records["xyz"], self._config) // BLOCK_IN_BUCKETS)
        for (x, y), run in zip(blocks.tolist(), bounds + self._records.rows, strict=True):
            self._runs[x, y].append(run)
        self._records.append(records.take(order))

    def blocks(self) -> Iterator[np.ndarray]:
        """At least one, which is empty if nothing was added."""
        records = self._records.finish()
        if not self._runs:
            yield records
        for block in sorted(self._runs):
            yield np.concatenate([records[start:end] for start, end in self._runs[block]])
            release(records)


def _subsample_blocks(spill: _Spill, points: int, config: Config) -> dict[str, np.ndarray]:
    inverse = filled((points,), -1, np.int32)
    columns: dict[str, GrowingArray] = defaultdict(GrowingArray)
    for records in spill.blocks():
        for name, values in _subsample(records, columns["xyz"].rows, inverse, config).items():
            columns[name].append(values)
        release(inverse)
    arrays = {name: column.finish() for name, column in columns.items()}
    order = np.lexsort(arrays["buckets"].T[1::-1])
    return (
        arrays
        | {name: arrays[name][order] for name in ("buckets", "bucket_counts")}
        | {"inverse": inverse}
    )


def _subsample(
    records: np.ndarray, first_row: int, inverse: np.ndarray, config: Config
) -> dict[str, np.ndarray]:
    """One block's part of each array of Cells. Fills in `inverse` for its points."""
    xyz, classes = np.ascontiguousarray(records["xyz"]), len(config.classes)
    # One thread: this also runs on prefetch threads, and is a small part of the work.
    merged = grid_subsample(xyz, config.cell_size, records["channels"], records["label"], threads=1)
    a_member = np.empty(len(merged.points), np.int64)
    a_member[merged.inverse] = np.arange(len(xyz))
    order, buckets, bounds = _group(_bucket_of(xyz[a_member], config))
    row_of_cell = np.empty_like(order)
    row_of_cell[order] = np.arange(len(order))

    own = records["index"] != _HALO
    own_rows = row_of_cell[merged.inverse[own]]
    inverse[records["index"][own]] = first_row + own_rows
    labels = np.asarray(merged.labels)[order]
    bucket_of_row = np.repeat(np.arange(len(buckets)), bounds[:, 1] - bounds[:, 0])
    pairs = (bucket_of_row * classes + labels)[labels != IGNORED]
    counts = np.bincount(pairs, minlength=len(buckets) * classes)
    return {
        "xyz": merged.points[order],
        "channels": np.asarray(merged.features)[order],
        "labels": labels,
        "owned": np.bincount(own_rows, minlength=len(order)) > 0,
        "buckets": np.column_stack([buckets, first_row + bounds]),
        "bucket_counts": counts.astype(np.int32).reshape(len(buckets), classes),
    }


def _excluded_points(
    cloud: Cloud, usable: np.ndarray, first_index: int, config: Config
) -> np.ndarray:
    """Index, x, y and z of each noise or withheld point. Wild coordinates are clipped."""
    rows = np.delete(np.arange(len(cloud)), usable)
    tamed = replace(cloud, xyz=np.nan_to_num(cloud.xyz[rows].clip(-1e8, 1e8)), fields={})
    return np.column_stack([first_index + rows, in_metres(tamed, config)])


def _attach_excluded(cells: Cells, excluded: np.ndarray, config: Config) -> None:
    """Give each noise or withheld point the nearest cell of the nearest bucket."""
    if len(cells) == 0 or len(excluded) == 0:
        return
    side = BUCKET_IN_CELLS * config.cell_size
    middles = np.pad((cells.buckets[:, :2] + 0.5) * side, [(0, 0), (0, 1)])
    for rows in row_slices(len(excluded)):
        indices, xyz = excluded[rows, 0].astype(np.int64), excluded[rows, 1:]
        order, buckets, bounds = _group(nearest_neighbors(xyz * [1, 1, 0], middles))
        for (_, _, start, end), (first, last) in zip(
            cells.buckets[buckets[:, 0]], bounds, strict=True
        ):
            members = order[first:last]
            nearest = nearest_neighbors(xyz[members], cells.xyz[start:end])[:, 0]
            cells.inverse[indices[members]] = ~(start + nearest)
        release(excluded, cells.xyz, cells.inverse)
