"""Tiles: large pieces of a cloud, each run with a halo as wide as the network sees.

Every grid is fixed in the world, so a cell's result is that of one pass over the whole cloud,
wherever the tiles are cut. A halo's own results are dropped.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import as_batch, to_device
from kpconv.data.cells import Cells, buckets_within, rows_near, rows_of
from kpconv.data.disk import release
from kpconv.features.table import CropView, crop_features, frames_of
from kpconv.geometry.arguments import times
from kpconv.geometry.pyramid import pyramid_for
from kpconv.inference.cutting import Cutting, Piece
from kpconv.inference.voting import Voting
from kpconv.settings import Batching

_log = logging.getLogger(__name__)

# Without the halo. Plain torch needs thirty times the memory for a cell that the CPU kernels do.
CELLS_IN_A_FUSED_TILE, CELLS_IN_A_PLAIN_TILE = 200_000, 30_000
_WIDEST_TILE = 256  # buckets; float32 then places a point to a 4,000th of a cell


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


class Tiles(Cutting):
    are_large = True

    def __init__(self, voting: Voting, device: torch.device, is_fused: bool) -> None:
        super().__init__(voting, device)
        self._most_cells = CELLS_IN_A_FUSED_TILE if is_fused else CELLS_IN_A_PLAIN_TILE
        # Of the cells, and of the context. A vote that shrinks the cloud sees farther.
        scale = min(self.settings.augment_scale[0], 1) if voting.passes > 1 else 1
        self._near, self._far = (reach / scale for reach in self.settings.pyramid.reach())

    @staticmethod
    def suit(voting: Voting) -> bool:
        """Whether the model has a short reach among fine cells, and nothing depends on a crop."""
        settings = voting.settings
        in_the_world = "crop" not in frames_of(settings.features) and not settings.turn_grids
        is_local = settings.crop_shape != "whole" and settings.neighbor_search == "radius"
        return voting.protocol == "single" and settings.has_context and in_the_world and is_local

    @property
    def reach(self) -> float:
        return self._far + self.settings.bucket_size  # The farthest context cell must be whole.

    def jobs(self, name: str, cells: Cells) -> Iterator[Callable[[], Piece]]:
        boxes = list(plan_tiles(cells, self._most_cells))
        if len(boxes) > 1:
            _log.info("%s: %s", name, f"{len(cells.truth):,} points in {len(boxes):,} tiles")
        passes = list(itertools.product(boxes, range(self.voting.passes)))
        for done, (box, vote) in enumerate(passes, 1):
            yield functools.partial(self._build, cells, box, vote, done / len(passes))

    def _build(self, cells: Cells, box: np.ndarray, vote: int, done: float) -> Piece:
        settings, rng = self.settings, np.random.default_rng(vote)
        # One turn of the whole world for each vote, so that it too is the same in every tile.
        matrix = Augmentation.draw(rng, 0, settings).matrix if vote else np.eye(3)
        corners = box * settings.bucket_size
        rows, xyz = _within(cells.buckets, cells.xyz, corners, self._near, settings)
        far_rows, far_xyz = _within(
            cells.context_buckets, cells.context_xyz, corners, self._far, settings
        )
        channels = cells.channels.take(rows, axis=0)
        far_channels = cells.context_channels.take(far_rows, axis=0)
        release(cells.xyz, cells.channels, cells.context_xyz, cells.context_channels)
        if vote:
            xyz, far_xyz = times(xyz, matrix), times(far_xyz, matrix)
        context = far_xyz, np.array([len(far_xyz)])
        pyramid = pyramid_for(xyz, np.array([len(xyz)]), settings.pyramid, context, ordered=False)
        centre = far_xyz.mean(axis=0)
        pyramid.points[:] = [(level - centre).astype(np.float32) for level in pyramid.points]

        def features(points: np.ndarray, values: np.ndarray) -> np.ndarray:
            view = CropView(points, centre, matrix, settings.cell_size)
            return crop_features(settings.features, view, values)

        batch = as_batch(
            pyramid,
            features=features(xyz, channels),
            context=features(far_xyz, far_channels),
            cells=rows,
        )
        return Piece(to_device(batch, self.device), _is_inside(rows, cells.buckets, box), done)


def _within(
    buckets: np.ndarray, xyz: np.ndarray, corners: np.ndarray, halo: float, settings: Batching
) -> tuple[np.ndarray, np.ndarray]:
    low, high = corners[0] - halo, corners[1] + halo
    rows = rows_near(buckets, low, high, settings)
    points = xyz.take(rows, axis=0)
    x, y, _ = points.T
    near = np.flatnonzero((x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1]))
    return rows[near], points.take(near, axis=0)


def _is_inside(rows: np.ndarray, buckets: np.ndarray, box: np.ndarray) -> np.ndarray:
    """By their buckets and not by their positions, so that each cell is in exactly one tile."""
    own = rows_of(buckets[buckets_within(buckets, box[0], box[1] - 1)])
    return np.isin(rows, own, kind="table").astype(np.float32)
