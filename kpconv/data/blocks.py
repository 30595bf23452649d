"""Works through a cloud one block at a time, which bounds memory.

Blocks are whole buckets on the lattice of the cells, so their size changes no result.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from kpconv.batch import IGNORED
from kpconv.data.batch_fields import pool_fields
from kpconv.data.cells import Cells, Role, buckets_within
from kpconv.data.labels import allowed_classes
from kpconv.data.records import HALO, STEPS_IN_A_METRE, PointsByBlock
from kpconv.features import ground_and_gaps, terrain
from kpconv.features.table import frames_of, input_width
from kpconv.geometry.extension import extension
from kpconv.io.disk import GrowingArray, release, zeros
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings
from kpconv.specs import BUCKET_IN_CELLS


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
            rows = slice(first_row, end_row)
            channels = _with_world_features(rows, buckets, table, order, cells, settings)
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


def _subsample(
    records: np.ndarray, gains: np.ndarray, settings: CellSettings
) -> tuple[_Block, np.ndarray, np.ndarray]:
    """A block's cells, the indices of its own points, and the rows of those points' cells."""
    channels, votes = records["channels"], np.ascontiguousarray(records["labels"])
    if (gains != 1).any():
        channels = channels * gains.take(records["file"], axis=0)
    xyz, channels, labels, rows, buckets = extension().cells_by_square(
        records["xyz"],
        channels,
        votes if (votes != IGNORED).any() else None,
        settings.cell_size,
        BUCKET_IN_CELLS,
        STEPS_IN_A_METRE if settings.has_context else 0,
    )
    fields = pool_fields(records["fields"], rows, len(xyz))

    indices, files = np.ascontiguousarray(records["indices"]), records["file"]
    owned = np.ones(len(xyz), bool)
    if not (is_own := indices != HALO).all():
        indices, files, rows = indices[is_own], files[is_own], rows[is_own]
        owned = np.bincount(rows, minlength=len(xyz)) > 0
    bucket_of_row = np.repeat(np.arange(len(buckets)), buckets[:, 3] - buckets[:, 2])
    occupied = np.zeros((len(gains), len(buckets)), bool)
    occupied.put(files * len(buckets) + bucket_of_row.take(rows), True)

    classes, is_labelled = len(allowed_classes(settings)), labels != IGNORED
    pairs = bucket_of_row[is_labelled] * classes + labels[is_labelled]
    counts = np.bincount(pairs, minlength=len(buckets) * classes).astype(np.int32)

    lows = floors = summaries = np.empty(0)
    if "world" in frames_of(settings.features):
        lows = extension().patch_lows(xyz, buckets, terrain.patch_side(settings.cell_size))
        floors = terrain.bucket_floors(lows, settings.cell_size)
    if "ground_and_gaps" in settings.features:
        summaries = ground_and_gaps.bucket_summaries(lows)
    block = _Block(
        xyz=xyz,
        channels=channels,
        labels=labels,
        owned=owned,
        buckets=buckets,
        bucket_counts=counts.reshape(len(buckets), classes),
        bucket_owned=occupied.sum(axis=0) > 0,
        fields=fields,
        file_buckets=occupied.sum(axis=1)[None],
        lows=lows,
        floors=floors,
        summaries=summaries,
    )
    return block, indices, rows


def _with_world_features(
    rows: slice,
    buckets: np.ndarray,
    places: np.ndarray,
    order: np.ndarray,
    cells: _Block,
    settings: CellSettings,
) -> np.ndarray:
    """One block's channels. `places` is the sorted table of buckets, and `order` their numbers."""
    names = [name for name in settings.features if "world" in frames_of([name])]
    if len(buckets) == 0:
        return np.empty((0, cells.channels.shape[1] + input_width(names)), np.float32)
    low, high = buckets[:, :2].min(axis=0), buckets[:, :2].max(axis=0)

    def raster(values: np.ndarray, reach: int) -> np.ndarray:
        near = buckets_within(places, low - reach, high + reach)
        return terrain.rasterize(places[near], values[order[near]], low - reach, high + reach)

    lows, floors = raster(cells.lows, terrain.FINE_REACH), raster(cells.floors, terrain.WIDE_REACH)
    size, found = settings.cell_size, {}  # each raster, and how many of its channels are surfaces
    if "above_terrain" in names:
        found["above_terrain"] = terrain.surfaces(lows, floors, size), terrain.HEIGHTS
    if "ground_and_gaps" in names:
        summaries = raster(cells.summaries, terrain.WIDE_REACH)
        values = ground_and_gaps.rasters(lows, floors, summaries, size)
        found["ground_and_gaps"] = values, ground_and_gaps.HEIGHTS
    rasters = [(np.float32(found[name][0]), found[name][1]) for name in names]
    return extension().sample_rasters(
        cells.xyz[rows], buckets, terrain.patch_side(size), cells.channels[rows], rasters, low
    )


def _context(
    xyz: np.ndarray, channels: np.ndarray, settings: CellSettings
) -> tuple[np.ndarray, ...]:
    xyz, channels, _, _, buckets = extension().cells_by_square(
        xyz, channels, None, settings.bucket_size, 1, 0
    )
    return xyz, channels, buckets
