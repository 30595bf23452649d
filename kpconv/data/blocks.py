"""Works through a cloud one block at a time, which bounds memory.

Blocks are whole buckets on the lattice of the cells, so their size changes no result.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from kpconv.batch import IGNORED
from kpconv.config import Config, has_context
from kpconv.data.batch_fields import PREFIX, pool_field
from kpconv.data.crops import buckets_within
from kpconv.data.disk import GrowingArray, filled, release
from kpconv.data.labels import allowed_classes
from kpconv.features import terrain
from kpconv.features.table import frames_of
from kpconv.geometry import grid_subsample
from kpconv.runtime import in_parallel
from kpconv.specs import BUCKET_IN_CELLS

BLOCK_IN_BUCKETS = 32
HALO = -1  # the index that marks a point as borrowed from an adjoining file

Arrays = dict[str, np.ndarray]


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


class Spill:
    """Points set aside on disk in order of arrival, and which runs of them are in each block."""

    def __init__(self) -> None:
        self._records = GrowingArray()
        self._runs: dict[tuple, list[np.ndarray]] = defaultdict(list)
        self._pending: list[tuple[tuple, np.ndarray]] = []

    def add(self, records: np.ndarray, config: Config) -> None:
        side = BLOCK_IN_BUCKETS * BUCKET_IN_CELLS
        order, blocks, bounds = group(_square_of(records["xyz"], config.cell_size, side))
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
        """At least one, which is empty if no point was added."""
        records = self._records.finish()
        # As plain bytes, which NumPy copies much faster than it does fields.
        plain = records.view(f"V{records.itemsize}")
        for runs in [self._runs[block] for block in sorted(self._runs)] or [[np.zeros(2, int)]]:
            yield np.concatenate([plain[start:end] for start, end in runs]).view(records.dtype)
            release(records)


def subsample_blocks(spill: Spill, points: int, gains: np.ndarray, config: Config) -> Arrays:
    """The arrays of `Cells`, less `truth`, and `file_buckets`. `gains` has a row for each file."""
    inverse, spans = filled((points,), -1, np.int32), [(0, 0)]

    def numbered(blocks: Iterable[Arrays]) -> Iterator[Arrays]:
        for block in blocks:
            first_row, first_bucket = spans[-1]
            inverse[block.pop("own_points")] = first_row + block.pop("own_rows")
            release(inverse)
            spans.append((first_row + len(block["xyz"]), first_bucket + len(block["buckets"])))
            yield block

    cells = _join(numbered(in_parallel(lambda r: _subsample(r, gains, config), spill.blocks())))
    order = np.lexsort(cells["buckets"].T[1::-1])
    places = cells["buckets"][order]

    def widen(block: int) -> Arrays:
        (first_row, first_bucket), (end_row, end_bucket) = spans[block : block + 2]
        xyz, channels = (cells[name][first_row:end_row] for name in ("xyz", "channels"))
        buckets, found = cells["buckets"][first_bucket:end_bucket], {}
        if "lows" in cells:
            heights = _heights(xyz, buckets, places, order, cells, config.cell_size)
            found["channels"] = channels = np.hstack([channels, heights])
        kept = slice(None if has_context(config) else 0)
        found |= _context(xyz[kept], channels[kept], config)
        release(*cells.values())
        return found

    cells |= _join(in_parallel(widen, range(len(spans) - 1)))
    context = cells["context_buckets"]
    return (
        {name: array for name, array in cells.items() if name not in ("lows", "floors")}
        | {name: cells[name][order] for name in ("buckets", "bucket_counts", "bucket_owned")}
        | {"context_buckets": context[np.lexsort(context.T[1::-1])], "inverse": inverse}
    )


def _join(blocks: Iterable[Arrays]) -> Arrays:
    """The blocks' arrays end to end. A table of buckets counts its rows from the very first."""
    columns: dict[str, GrowingArray] = defaultdict(GrowingArray)
    for block in blocks:
        for prefix in ("", "context_"):
            if f"{prefix}buckets" in block:
                block[f"{prefix}buckets"][:, 2:] += columns[f"{prefix}xyz"].rows
        for name, values in block.items():
            columns[name].append(values)
    return {name: column.finish() for name, column in columns.items()}


def _by_bucket(
    xyz: np.ndarray, cell_of_point: np.ndarray, cells: int, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """The order that brings each bucket's cells together, and the table of those buckets."""
    a_member = np.empty(cells, np.int64)
    a_member[cell_of_point] = np.arange(len(xyz))
    places = _square_of(xyz.take(a_member, axis=0), config.cell_size, BUCKET_IN_CELLS)
    order, buckets, bounds = group(places)
    return order, np.column_stack([buckets, bounds])


def _subsample(records: np.ndarray, gains: np.ndarray, config: Config) -> Arrays:
    xyz, classes = np.ascontiguousarray(records["xyz"]), len(allowed_classes(config))
    channels = records["channels"]
    if (gains != 1).any():
        channels = channels * gains.take(records["file"], axis=0)
    votes = records["label"] if (records["label"] != IGNORED).any() else None
    merged = grid_subsample(xyz, config.cell_size, channels, votes, ignore_label=IGNORED, threads=1)
    order, buckets = _by_bucket(xyz, merged.inverse, len(merged.points), config)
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
    block = {
        "xyz": merged.points.take(order, axis=0),
        "channels": np.asarray(merged.features).take(order, axis=0),
        "labels": labels,
        "owned": owned,
        "buckets": buckets,
        "bucket_counts": counts.astype(np.int32).reshape(len(buckets), classes),
        "bucket_owned": occupied.any(axis=0),
        "file_buckets": occupied.sum(axis=1)[None],
        "own_points": records["index"][own],
        "own_rows": own_rows,
    }
    for name in records.dtype.names or ():
        if name.startswith(PREFIX):
            block[name] = pool_field(records[name], merged.inverse, len(order))[order]
    if "world" in frames_of(config.features):
        block["lows"] = terrain.patch_lows(block["xyz"], buckets, config.cell_size)
        block["floors"] = terrain.bucket_floors(block["lows"], config.cell_size)
    return block


def _heights(
    xyz: np.ndarray,
    buckets: np.ndarray,
    places: np.ndarray,
    order: np.ndarray,
    cells: Arrays,
    cell_size: float,
) -> np.ndarray:
    """For one block. `places` is the sorted table of all buckets, and `order` their numbers."""
    if len(xyz) == 0:
        return np.empty((0, terrain.HEIGHTS), np.float32)
    low, high = buckets[:, :2].min(axis=0), buckets[:, :2].max(axis=0)

    def raster(name: str, reach: int) -> np.ndarray:
        near = buckets_within(places, low - reach, high + reach)
        return terrain.rasterize(places[near], cells[name][order[near]], low - reach, high + reach)

    rasters = raster("lows", terrain.FINE_REACH), raster("floors", terrain.WIDE_REACH)
    return terrain.heights_above(
        terrain.surfaces(*rasters, cell_size), low, xyz, buckets, cell_size
    )


def _context(xyz: np.ndarray, channels: np.ndarray, config: Config) -> Arrays:
    merged = grid_subsample(xyz, BUCKET_IN_CELLS * config.cell_size, channels, threads=1)
    order, buckets = _by_bucket(xyz, merged.inverse, len(merged.points), config)
    return {
        "context_xyz": merged.points[order],
        "context_channels": np.asarray(merged.features)[order],
        "context_buckets": buckets,
    }
