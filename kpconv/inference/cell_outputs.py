"""A network's own outputs for each cell, and through the cells for each point."""

import math
from dataclasses import dataclass

import numpy as np

from kpconv.data.cells import Cells, Role
from kpconv.io.disk import GrowingArray, release, row_slices, take

Shapes = dict[str, tuple[int, ...]]  # of one point's value of each output


@dataclass(frozen=True)
class CellOutputs:
    sums: np.ndarray  # (cells, C + 1): weighted sums, side by side, and the sum of the weights
    shapes: Shapes

    @np.errstate(invalid="ignore")  # Noise may lie nearest to a cell of the halo, which has none.
    def at(self, cells: Cells, points: slice) -> dict[str, np.ndarray]:
        """For a range of the original points, float32. A point at NaN has NaN."""
        is_placed = cells.point_roles[points] != Role.UNPLACED
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        means = np.full((len(is_placed), sum(sizes)), np.nan, np.float32)
        if is_placed.any():
            sums = take(self.sums, cells.point_cells[points][is_placed])
            means[is_placed] = sums[:, :-1] / sums[:, -1:]
        release(cells.point_cells, cells.point_roles)
        parts = np.split(means, np.cumsum(sizes)[:-1], axis=1)
        return {
            name: part.reshape(len(part), *shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    @np.errstate(invalid="ignore")
    def of_cells(self, name: str) -> np.ndarray:
        """(cells, C) of one output. A cell that no piece held has NaN."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        place, means = list(self.shapes).index(name), GrowingArray()
        first = sum(sizes[:place])
        for rows in row_slices(len(self.sums)):
            means.append(self.sums[rows, first : first + sizes[place]] / self.sums[rows, -1:])
            release(self.sums)
        return means.finish()
