"""Tiles on a CPU: each core takes a tile from its cells to their results, without Python's lock.

The wide layers run first, once for the whole cloud. A tile then needs only the short halo of the
fine layers.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from kpconv.data.cells import Cells
from kpconv.features.table import CropView, crop_features
from kpconv.geometry import grid_subsample, nearest_neighbors
from kpconv.geometry.arguments import times
from kpconv.geometry.levels import Level
from kpconv.inference.tiles import Tiles, plan_tiles
from kpconv.io.disk import release, take, zeros
from kpconv.nn.plan import Plan
from kpconv.nn.steps import Pass, native_layers
from kpconv.runtime import in_parallel, keep_freed_memory, thread_count

# Without the halo. A core holds about 800 bytes for each cell, and 3,000 for each context cell.
CELLS_IN_A_TILE, CONTEXT_CELLS_IN_A_TILE = 135_000, 30_000
_FEWEST_CELLS = 30_000  # A small cloud is shared out among the cores, until it would be all halo.
_MOST_THREADS = 16
_CONTEXT_REACH = 3  # buckets, within which a cell has its nearest context cell

Finish = Callable[[np.ndarray], np.ndarray]


class FusedTiles(Tiles):
    def results(
        self, name: str, cells: Cells, plan: Plan, finish: Finish
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """For each tile and vote: its cells' rows, their results, and the share that is done.

        `finish` makes the results from the plan's outputs.
        """
        keep_freed_memory()
        share = max(math.ceil(len(cells) / thread_count(None)), _FEWEST_CELLS)
        boxes = self.boxes(name, cells, min(share, CELLS_IN_A_TILE))
        for vote in range(self.voting.passes if boxes else 0):
            matrix = self.matrix_of(vote)
            context = self._run_wide(cells, plan, matrix)
            run = functools.partial(self._run_near, cells, plan, finish, matrix, context)
            for done, (rows, values) in enumerate(in_parallel(run, boxes, _MOST_THREADS), 1):
                yield rows, values, (vote + done / len(boxes)) / self.voting.passes

    def _run_wide(self, cells: Cells, plan: Plan, matrix: np.ndarray) -> np.ndarray:
        """What each context cell adds to the cells that are nearest to it."""
        buckets, pyramid = cells.context_buckets, self.settings.pyramid
        context = zeros((len(cells.context_xyz), plan.context_width), np.float32)

        def run(box: np.ndarray) -> None:
            rows, xyz, is_own = self.within(buckets, cells.context_xyz, box, self.far - self.near)
            xyz, own = _turned(xyz, matrix), np.flatnonzero(is_own)
            features = self._features(xyz, take(cells.context_channels, rows), matrix)
            levels = self._levels(xyz, range(pyramid.context_level or 0, len(pyramid.cells)))
            context[rows[own]] = plan.run_wide(features, own, Pass(levels, 1)).take(own, axis=0)
            release(context)

        boxes = plan_tiles(buckets, np.ones(len(buckets), bool), CONTEXT_CELLS_IN_A_TILE)
        list(in_parallel(run, boxes, _MOST_THREADS))
        return context

    def _run_near(
        self,
        cells: Cells,
        plan: Plan,
        finish: Finish,
        matrix: np.ndarray,
        context: np.ndarray,
        box: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, xyz, is_own = self.within(cells.buckets, cells.xyz, box, self.near)
        xyz, own = _turned(xyz, matrix), np.flatnonzero(is_own)
        features = self._features(xyz, take(cells.channels, rows), matrix)
        levels = self._levels(xyz, range(self.settings.pyramid.context_level or 0))

        reach = self.near + _CONTEXT_REACH * self.settings.bucket_size
        far_rows, far_xyz, _ = self.within(cells.context_buckets, cells.context_xyz, box, reach)
        last = levels[max(levels)]
        nearest = nearest_neighbors(last.xyz, _turned(far_xyz, matrix), threads=1)
        levels[max(levels)] = last._replace(parents=nearest.ravel())
        this = Pass(levels, 1, take(context, far_rows))
        return rows.take(own), finish(plan.run_near(features, own, this))

    def _features(self, xyz: np.ndarray, channels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        view = CropView(xyz, np.zeros(3), matrix, self.settings.cell_size)
        return crop_features(self.settings.features, view, channels)

    def _levels(self, xyz: np.ndarray, numbers: range) -> dict[int, Level]:
        """Those levels of the pyramid, of which `xyz` is the first."""
        spec, levels = self.settings.pyramid, {}
        for number in numbers:
            limit = spec.limits[number] if spec.limits else None
            radius = spec.conv_radius * spec.cells[number]
            levels[number] = Level(xyz, *native_layers().find_links(xyz, radius, limit))
            if number + 1 in numbers:
                coarser = grid_subsample(xyz, spec.cells[number + 1], threads=1)
                levels[number] = levels[number]._replace(parents=coarser.inverse)
                xyz = coarser.points
        return levels


def _turned(xyz: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return xyz if (matrix == np.eye(3)).all() else np.ascontiguousarray(times(xyz, matrix))
