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
from kpconv.data.cells import Cells, buckets_within, rows_of
from kpconv.features.table import CropView, crop_features, frames_of
from kpconv.geometry.arguments import times
from kpconv.geometry.pyramid import pyramid_for
from kpconv.inference.cutting import Cutting, Piece
from kpconv.inference.voting import Voting
from kpconv.io.disk import take

_log = logging.getLogger(__name__)

# Without the halo. On a CPU, plain torch needs thirty times the memory for a cell that a plan does.
_CELLS_IN_A_TILE = {"cpu": 30_000, "cuda": 120_000}
_WIDEST_TILE = 256  # buckets; float32 then places a point to a 4,000th of a cell
_SLACK = 0.1  # of a tile. Cuts fall between buckets, and a slightly fuller tile is not halved.


def plan_tiles(buckets: np.ndarray, owned: np.ndarray, most_cells: int) -> Iterator[np.ndarray]:
    """Boxes (2, 2), as their first bucket and the one past their last, with about equal cells.

    Together they cover the buckets that are `owned`.
    """

    def split(places: np.ndarray, sizes: np.ndarray, owned: np.ndarray) -> Iterator[np.ndarray]:
        if not owned.any():
            return
        low, high = places[owned].min(axis=0), places[owned].max(axis=0) + 1
        inside = ((places >= low) & (places < high)).all(axis=1)
        places, sizes, owned = places[inside], sizes[inside], owned[inside]
        parts, axis = (
            max(math.ceil(sizes.sum() / most_cells - _SLACK), 1),
            int((high - low).argmax()),
        )
        if len(places) == 1 or (parts == 1 and (high - low).max() <= _WIDEST_TILE):
            yield np.array([low, high])
            return
        share = max(parts // 2, 1) / max(parts, 2)
        edge = np.quantile(places[:, axis], share, weights=sizes, method="inverted_cdf")
        before = places[:, axis] <= min(edge, high[axis] - 2)
        for side in (before, ~before):
            yield from split(places[side], sizes[side], owned[side])

    return split(buckets[:, :2], buckets[:, 3] - buckets[:, 2], owned)


class Tiles(Cutting):
    are_large = True

    def __init__(self, voting: Voting, device: torch.device) -> None:
        super().__init__(voting, device)
        # Of the cells, and of the context. A vote that shrinks the cloud sees farther.
        scale = min(self.settings.augment_scale[0], 1) if voting.passes > 1 else 1
        self.near, self.far = (reach / scale for reach in self.settings.pyramid.reach())

    @staticmethod
    def suit(voting: Voting) -> bool:
        """Whether the model has a short reach among fine cells, and nothing depends on a crop."""
        settings = voting.settings
        in_the_world = "crop" not in frames_of(settings.features) and not settings.turn_grids
        is_local = settings.crop_shape != "whole" and settings.neighbor_search == "radius"
        return voting.protocol == "single" and settings.has_context and in_the_world and is_local

    @property
    def reach(self) -> float:
        return self.far + self.settings.bucket_size  # The farthest context cell must be whole.

    def boxes(self, name: str, cells: Cells, most_cells: int) -> list[np.ndarray]:
        boxes = list(plan_tiles(cells.buckets, cells.bucket_owned, most_cells))
        if len(boxes) > 1:
            _log.info("%s: %s", name, f"{len(cells):,} cells in {len(boxes):,} parts")
        return boxes

    def matrix_of(self, vote: int) -> np.ndarray:
        """One turn of the whole world for each vote, so that it too is the same in every tile."""
        rng = np.random.default_rng(vote)
        return Augmentation.draw(rng, 0, self.settings).matrix if vote else np.eye(3)

    def within(
        self, buckets: np.ndarray, xyz: np.ndarray, box: np.ndarray, halo: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in a box and its halo, their positions, and which of them are the box's own.

        That goes by their buckets and not by their positions, so each is in exactly one box.
        """
        side = self.settings.bucket_size
        low, high = box * side + [[-halo], [halo]]
        near = buckets[buckets_within(buckets, np.floor(low / side), np.floor(high / side))]
        is_inside = ((near[:, :2] >= box[0]) & (near[:, :2] < box[1])).all(axis=1)
        rows, is_own = rows_of(near), is_inside.repeat(near[:, 3] - near[:, 2])
        outer = np.flatnonzero(~is_own)
        x, y, _ = take(xyz, rows.take(outer)).T
        is_kept = is_own.copy()
        is_kept[outer] = (x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1])
        return rows[is_kept], take(xyz, rows[is_kept]), is_own[is_kept]

    def jobs(self, name: str, cells: Cells) -> Iterator[Callable[[], Piece]]:
        most_cells = _CELLS_IN_A_TILE.get(self.device.type, _CELLS_IN_A_TILE["cpu"])
        boxes = self.boxes(name, cells, most_cells)
        passes = list(itertools.product(boxes, range(self.voting.passes)))
        for done, (box, vote) in enumerate(passes, 1):
            yield functools.partial(self._build, cells, box, vote, done / len(passes))

    def _build(self, cells: Cells, box: np.ndarray, vote: int, done: float) -> Piece:
        settings, matrix = self.settings, self.matrix_of(vote)
        rows, xyz, is_own = self.within(cells.buckets, cells.xyz, box, self.near)
        far_rows, far_xyz, _ = self.within(cells.context_buckets, cells.context_xyz, box, self.far)
        channels, far_channels = take(cells.channels, rows), take(cells.context_channels, far_rows)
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
        return Piece(to_device(batch, self.device), is_own.astype(np.float32), done)
