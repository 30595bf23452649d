"""Works through a cloud one block at a time, which bounds memory.

Blocks are whole buckets on the lattice of the cells, so their size changes no result.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from kpconv.batch import IGNORED
from kpconv.data.batch_fields import pool_fields
from kpconv.data.cells import Cells, Role, buckets_within
from kpconv.data.disk import GrowingArray, release, zeros
from kpconv.data.labels import allowed_classes
from kpconv.features import ground_and_gaps, terrain
from kpconv.features.table import frames_of, input_width
from kpconv.geometry import grid_subsample
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings
from kpconv.specs import BUCKET_IN_CELLS

BLOCK_IN_BUCKETS = 32
HALO = -1  # the index that marks a point as borrowed from an adjoining file


def group(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For rows of keys: the order that sorts them, the distinct keys, and their bounds in it."""
    columns = [column - column.min(initial=2**62) for column in keys.T.astype(np.int64, copy=False)]
    # NumPy sorts integers of up to 16 bits by radix, which is several times faster.
    columns = [column.astype(np.min_scalar_type(column.max(initial=0))) for column in columns]
    order = np.lexsort(columns[::-1])
    opens = np.arange(len(order)) == 0
    for column in columns:
        ordered = column[order]
        opens[1:] |= ordered[1:] != ordered[:-1]
    edges = np.append(np.flatnonzero(opens), len(order))
    return order, keys[order[edges[:-1]]], np.column_stack([edges[:-1], edges[1:]])


def _square_of(xyz: np.ndarray, cell_size: float, cells: int) -> np.ndarray:
    """(N, 2). Through the cell's own number, so that rounding cannot part a cell between two."""
    return np.array(
        [np.floor(xyz[:, axis] / cell_size).astype(np.int64) // cells for axis in (0, 1)]
    ).T


class PointsByBlock:
    """Points set aside on disk in order of arrival, and which runs of them are in each block."""

    def __init__(self) -> None:
        self._records = GrowingArray()
        self._runs: dict[tuple, list[np.ndarray]] = defaultdict(list)
        self._pending: list[tuple[tuple, np.ndarray]] = []

    def add(self, records: np.ndarray, settings: CellSettings) -> None:
        side = BLOCK_IN_BUCKETS * BUCKET_IN_CELLS
        order, blocks, bounds = group(_square_of(records["xyz"], settings.cell_size, side))
        self._pending += zip(map(tuple, blocks.tolist()), bounds + self._records.rows, strict=True)
        self._records.append(records.take(order))

    @contextlib.contextmanager
    def whole_or_nothing(self) -> Iterator[None]:
        """Points are added within this, and count only if it ends without an error."""
        self._pending = []
        yield
        for block, run in self._pending:
            self._runs[block].append(run)

    def blocks(self) -> Iterator[np.ndarray]:
        """The points of each block in turn. With no points at all, there is one empty block."""
        records = self._records.finish()
        # As plain bytes, which NumPy copies much faster than it does fields.
        plain = records.view(f"V{records.itemsize}")
        for runs in [self._runs[block] for block in sorted(self._runs)] or [[np.zeros(2, int)]]:
            yield np.concatenate([plain[start:end] for start, end in runs]).view(records.dtype)
            release(records)


class _Block(NamedTuple):
    """The cells of one block, or of all. The first eight are as `Cells` has them."""

    xyz: np.ndarray
    channels: np.ndarray  # without the heights above the terrain, which need the blocks around
    labels: np.ndarray
    owned: np.ndarray
    buckets: np.ndarray
    bucket_counts: np.ndarray
    bucket_owned: np.ndarray
    fields: np.ndarray
    file_buckets: np.ndarray  # (blocks, files): how many buckets hold points of each file
    lows: np.ndarray  # For each bucket, what the terrain is made from; no rows if none is needed.
    floors: np.ndarray
    summaries: np.ndarray


class _Wide(NamedTuple):
    """What a block gains from those around it."""

    cell_channels: np.ndarray  # with the heights; no rows if there are none
    xyz: np.ndarray  # of the context cells, as are the next two
    channels: np.ndarray
    buckets: np.ndarray


def subsample_blocks(
    points: PointsByBlock, truth: np.ndarray, gains: np.ndarray, settings: CellSettings
) -> tuple[Cells, np.ndarray]:
    """The cells, and how many buckets each file has points in. `gains` has a row for each file."""
    point_cells, point_roles = zeros((len(truth),), np.int32), zeros((len(truth),), np.uint8)
    starts = [(0, 0)]  # the first row and the first bucket of each block

    def subsampled() -> Iterator[_Block]:
        jobs = in_parallel(lambda records: _subsample(records, gains, settings), points.blocks())
        for block, members, rows in jobs:
            first_row, first_bucket = starts[-1]
            point_cells[members], point_roles[members] = first_row + rows, Role.MEMBER
            release(point_cells, point_roles)
            starts.append((first_row + len(block.xyz), first_bucket + len(block.buckets)))
            yield block

    cells = _join(subsampled())
    order = np.lexsort(cells.buckets.T[1::-1])
    table, has_terrain = cells.buckets[order], "world" in frames_of(settings.features)

    def widen(block: int) -> _Wide:
        (first_row, first_bucket), (end_row, end_bucket) = starts[block : block + 2]
        xyz, channels = cells.xyz[first_row:end_row], cells.channels[first_row:end_row]
        if has_terrain:
            buckets = cells.buckets[first_bucket:end_bucket]
            heights = _heights(xyz, buckets, table, order, cells, settings)
            channels = np.hstack([channels, *heights])
        kept = slice(None if settings.has_context else 0)
        context = _context(xyz[kept], channels[kept], settings)
        release(*cells)
        return _Wide(channels[: None if has_terrain else 0], *context)

    wide = _join(in_parallel(widen, range(len(starts) - 1)))
    return Cells(
        xyz=cells.xyz,
        channels=wide.cell_channels if has_terrain else cells.channels,
        labels=cells.labels,
        owned=cells.owned,
        buckets=table,
        bucket_counts=cells.bucket_counts[order],
        bucket_owned=cells.bucket_owned[order],
        context_xyz=wide.xyz,
        context_channels=wide.channels,
        context_buckets=wide.buckets[np.lexsort(wide.buckets.T[1::-1])],
        fields=cells.fields,
        point_cells=point_cells,
        point_roles=point_roles,
        truth=truth,
    ), cells.file_buckets.sum(axis=0)


_Part = TypeVar("_Part", _Block, _Wide)


def _join(blocks: Iterable[_Part]) -> _Part:
    """The blocks' arrays end to end. The table of buckets counts its rows from the very first."""
    columns, rows = defaultdict[int, GrowingArray](GrowingArray), 0
    for block in blocks:
        block.buckets[:, 2:] += rows
        rows += len(block.xyz)
        for place, values in enumerate(block):
            columns[place].append(values)
    return type(block)(*(column.finish() for column in columns.values()))


def _by_bucket(
    xyz: np.ndarray, cell_of_point: np.ndarray, cells: int, settings: CellSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The order that brings each bucket's cells together, and the table of those buckets."""
    a_member = np.empty(cells, np.int64)
    a_member[cell_of_point] = np.arange(len(xyz))
    places = _square_of(xyz.take(a_member, axis=0), settings.cell_size, BUCKET_IN_CELLS)
    order, buckets, bounds = group(places)
    return order, np.column_stack([buckets, bounds])


def _subsample(
    records: np.ndarray, gains: np.ndarray, settings: CellSettings
) -> tuple[_Block, np.ndarray, np.ndarray]:
    """A block's cells, the indices of its own points, and the rows of those points' cells."""
    xyz, classes = np.ascontiguousarray(records["xyz"]), len(allowed_classes(settings))
    channels = records["channels"]
    if (gains != 1).any():
        channels = channels * gains.take(records["file"], axis=0)
    votes = records["label"] if (records["label"] != IGNORED).any() else None
    merged = grid_subsample(
        xyz, settings.cell_size, channels, votes, ignore_label=IGNORED, threads=1
    )
    order, buckets = _by_bucket(xyz, merged.inverse, len(merged.points), settings)
    row_of_cell = np.empty(len(order), np.int32)
    row_of_cell[order] = np.arange(len(order), dtype=np.int32)

    own = records["index"] != HALO
    own_rows, owned = row_of_cell.take(merged.inverse[own]), np.zeros(len(order), bool)
    owned[own_rows] = True
    labels = (
        np.full(len(order), IGNORED, np.int16) if merged.labels is None else merged.labels[order]
    )
    bucket_of_row = np.repeat(np.arange(len(buckets)), buckets[:, 3] - buckets[:, 2])
    pairs = bucket_of_row[labels != IGNORED] * classes + labels[labels != IGNORED]
    counts = np.bincount(pairs, minlength=len(buckets) * classes)
    occupied = np.zeros((len(gains), len(buckets)), bool)
    occupied[records["file"][own], bucket_of_row.take(own_rows)] = True
    cell_xyz, lows, floors = merged.points.take(order, axis=0), np.empty(0), np.empty(0)
    summaries = np.empty(0)
    if "world" in frames_of(settings.features):
        lows = terrain.patch_lows(cell_xyz, buckets, settings.cell_size)
        floors = terrain.bucket_floors(lows, settings.cell_size)
    if "ground_and_gaps" in settings.features:
        summaries = ground_and_gaps.bucket_summaries(lows)
    block = _Block(
        xyz=cell_xyz,
        channels=np.asarray(merged.features).take(order, axis=0),
        labels=labels,
        owned=owned,
        buckets=buckets,
        bucket_counts=counts.astype(np.int32).reshape(len(buckets), classes),
        bucket_owned=occupied.sum(axis=0) > 0,
        fields=pool_fields(records["fields"], merged.inverse, len(order))[order],
        file_buckets=occupied.sum(axis=1)[None],
        lows=lows,
        floors=floors,
        summaries=summaries,
    )
    return block, records["index"][own], own_rows


def _heights(
    xyz: np.ndarray,
    buckets: np.ndarray,
    places: np.ndarray,
    order: np.ndarray,
    cells: _Block,
    settings: CellSettings,
) -> list[np.ndarray]:
    """For one block. `places` is the sorted table of all buckets, and `order` their numbers."""
    names = [name for name in settings.features if "world" in frames_of([name])]
    if len(xyz) == 0:
        return [np.empty((0, input_width(names)), np.float32)]
    low, high = buckets[:, :2].min(axis=0), buckets[:, :2].max(axis=0)

    def raster(values: np.ndarray, reach: int) -> np.ndarray:
        near = buckets_within(places, low - reach, high + reach)
        return terrain.rasterize(places[near], values[order[near]], low - reach, high + reach)

    rasters = raster(cells.lows, terrain.FINE_REACH), raster(cells.floors, terrain.WIDE_REACH)
    size, found = settings.cell_size, {}
    if "above_terrain" in names:
        surfaces = terrain.surfaces(*rasters, size)
        found["above_terrain"] = terrain.heights_above(surfaces, low, xyz, buckets, size)
    if "ground_and_gaps" in names:
        values = ground_and_gaps.rasters(
            *rasters, raster(cells.summaries, terrain.WIDE_REACH), size
        )
        found["ground_and_gaps"] = ground_and_gaps.at_cells(values, low, xyz, buckets, size)
    return [found[name] for name in names]


def _context(
    xyz: np.ndarray, channels: np.ndarray, settings: CellSettings
) -> tuple[np.ndarray, ...]:
    merged = grid_subsample(xyz, settings.bucket_size, channels, threads=1)
    order, buckets = _by_bucket(xyz, merged.inverse, len(merged.points), settings)
    return merged.points[order], np.asarray(merged.features)[order], buckets
