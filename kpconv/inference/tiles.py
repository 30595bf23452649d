"""Tiles: large pieces of a cloud, each run with a halo as wide as the network sees.

Every grid is fixed in the world, so a cell's result is that of one pass over the whole cloud,
wherever the tiles are cut. A halo's own results are dropped.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from kpconv.config import Config, has_context, pyramid_spec
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import as_batch, to_device
from kpconv.data.crops import Cells, buckets_within, rows_near, rows_of
from kpconv.data.disk import release
from kpconv.features.table import CropView, crop_features, frames_of
from kpconv.geometry.arguments import times
from kpconv.geometry.pyramid import pyramid_for
from kpconv.inference.windows import Piece
from kpconv.specs import BUCKET_IN_CELLS

_log = logging.getLogger(__name__)

# Without the halo. Plain torch needs thirty times the memory for a cell that the CPU kernels do.
CELLS_IN_A_FUSED_TILE, CELLS_IN_A_PLAIN_TILE = 200_000, 30_000
_WIDEST_TILE = 256  # buckets; float32 then places a point to a 4,000th of a cell


def suits_tiles(config: Config) -> bool:
    """Whether the model has a short reach among fine cells, and nothing that depends on a crop."""
    in_the_world = "crop" not in frames_of(config.features) and not config.turn_grids
    is_local = config.crop_shape != "whole" and config.neighbor_search == "radius"
    return has_context(config) and in_the_world and is_local


def halo_widths(config: Config, votes: int) -> np.ndarray:
    """In metres: of the cells, and of the context. A vote that shrinks the cloud sees farther."""
    return np.array(pyramid_spec(config).reach()) / (
        min(config.augment_scale[0], 1) if votes > 1 else 1
    )


def plan_tiles(cells: Cells, most_cells: int) -> Iterator[np.ndarray]:
    """Boxes (2, 2), as their first bucket and the one past their last, with about equal cells."""

    def split(places: np.ndarray, sizes: np.ndarray, owned: np.ndarray) -> Iterator[np.ndarray]:
        if not owned.any():
            return
        low, high = places[owned].min(axis=0), places[owned].max(axis=0) + 1
        inside = ((places >= low) & (places < high)).all(axis=1)
        places, sizes, owned = places[inside], sizes[inside], owned[inside]
        parts, axis = math.ceil(sizes.sum() / most_cells), int((high - low).argmax())
        if len(places) == 1 or (parts == 1 and (high - low).max() <= _WIDEST_TILE):
            yield np.array([low, high])
            return
        share = max(parts // 2, 1) / max(parts, 2)
        edge = np.quantile(places[:, axis], share, weights=sizes, method="inverted_cdf")
        before = places[:, axis] <= min(edge, high[axis] - 2)
        for side in (before, ~before):
            yield from split(places[side], sizes[side], owned[side])

    buckets = cells.buckets
    return split(buckets[:, :2], buckets[:, 3] - buckets[:, 2], cells.bucket_owned)


def tile_jobs(
    name: str, cells: Cells, votes: int, config: Config, device: torch.device, most_cells: int
) -> Iterator[Callable[[], Piece]]:
    """Each job builds one tile, and may run on any thread."""
    boxes, halos = list(plan_tiles(cells, most_cells)), halo_widths(config, votes)
    if len(boxes) > 1:
        _log.info("%s: %s", name, f"{len(cells.inverse):,} points in {len(boxes):,} tiles")

    def build(box: np.ndarray, vote: int, done: float) -> Piece:
        # One turn of the whole world for each vote, so that it too is the same in every tile.
        matrix = (
            Augmentation.draw(np.random.default_rng(vote), 0, config).matrix if vote else np.eye(3)
        )
        corners = box * (BUCKET_IN_CELLS * config.cell_size)
        rows, xyz = _within(cells.buckets, cells.xyz, corners, halos[0], config)
        far_rows, far_xyz = _within(
            cells.context_buckets, cells.context_xyz, corners, halos[1], config
        )
        channels = cells.channels.take(rows, axis=0), cells.context_channels.take(far_rows, axis=0)
        release(cells.xyz, cells.channels, cells.context_xyz, cells.context_channels)
        if vote:
            xyz, far_xyz = times(xyz, matrix), times(far_xyz, matrix)
        context = far_xyz, np.array([len(far_xyz)])
        pyramid = pyramid_for(
            xyz, np.array([len(xyz)]), pyramid_spec(config), context, ordered=False
        )
        centre = far_xyz.mean(axis=0)
        pyramid.points[:] = [(level - centre).astype(np.float32) for level in pyramid.points]
        features, far_features = (
            crop_features(
                config.features, CropView(points, centre, matrix, config.cell_size), values
            )
            for points, values in zip((xyz, far_xyz), channels, strict=True)
        )
        batch = as_batch(pyramid, features=features, context=far_features, cells=rows)
        return Piece(to_device(batch, device), _is_inside(rows, cells.buckets, box), done)

    for number in range(votes * len(boxes)):
        box, vote = divmod(number, votes)
        yield functools.partial(build, boxes[box], vote, (number + 1) / (votes * len(boxes)))


def _within(
    buckets: np.ndarray, xyz: np.ndarray, corners: np.ndarray, halo: float, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    low, high = corners[0] - halo, corners[1] + halo
    rows = rows_near(buckets, low, high, config)
    points = xyz.take(rows, axis=0)
    x, y, _ = points.T
    near = np.flatnonzero((x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1]))
    return rows[near], points.take(near, axis=0)


def _is_inside(rows: np.ndarray, buckets: np.ndarray, box: np.ndarray) -> np.ndarray:
    """By their buckets and not by their positions, so that each cell is in exactly one tile."""
    own = rows_of(buckets[buckets_within(buckets, box[0], box[1] - 1)])
    return np.isin(rows, own, kind="table").astype(np.float32)
