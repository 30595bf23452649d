"""The crops that label a cloud.

Their centres lie on a lattice fixed at the coordinate origin: hexagonal for cylinders and
body-centred cubic for spheres, the arrangements that cover with the least overlap. Every point's
nearest site is less than a radius away, and that site's window is always run.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from kpconv.config import Config
from kpconv.data._augment import Augmentation
from kpconv.data._cells import Cells, crop_axes
from kpconv.data._disk import release, row_slices
from kpconv.geometry import grid_subsample

# The farthest that a point lies from its nearest centre, in radii. A point is then in 1.6
# cylinders on average.
_COVER = 0.87
# The sides of a box whose corners and middle are sites, for a farthest distance of 1.
_BOX = {2: [math.sqrt(3), 3, 1], 3: [4 / math.sqrt(5)] * 3}
# Each vote shifts the lattice by this share of a box; the multiples never come back near zero.
_SHIFT = np.array([0.8191725, 0.6710436, 0.5497005])


@dataclass(frozen=True)
class Window:
    vote: int
    site: tuple[int, ...]  # in half boxes
    centre: np.ndarray

    def augmentation(self, points: int, config: Config) -> Augmentation:
        rng = np.random.default_rng([self.vote, *(index % 2**64 for index in self.site)])
        drawn = Augmentation.draw(rng, points, config)
        # A network that was trained on turned grids expects them, even without augmentation.
        return replace(drawn, dropped=()) if self.vote else Augmentation(grid=drawn.grid)


def plan_windows(cells: Cells, votes: int, config: Config) -> list[Window]:
    axes = crop_axes(config)
    if len(cells) == 0:
        return []
    if axes == 0:
        return [Window(vote, (), np.zeros(3)) for vote in range(votes)]

    box, counted = _COVER * config.crop_radius * np.array(_BOX[axes]), np.arange(3) < axes
    windows = []
    for vote in range(votes):
        shift, sites = vote * _SHIFT % 1, []
        for rows in row_slices(len(cells)):
            sites.append(
                _distinct(_nearest_sites((cells.xyz[rows] / box - shift) * counted, box, axes))
            )
            release(cells.xyz)
        for site in _distinct(np.concatenate(sites)):
            centre = (site / 2 + shift) * box * counted
            windows.append(Window(vote, tuple(map(int, site)), centre))
    return windows


def _nearest_sites(places: np.ndarray, box: np.ndarray, axes: int) -> np.ndarray:
    corners = np.round(places)
    middles = (np.floor(places) + 0.5) * (np.arange(3) < axes)
    to_corner, to_middle = (
        np.square((places - sites) * box).sum(axis=1) for sites in (corners, middles)
    )
    return 2 * np.where((to_corner <= to_middle)[:, None], corners, middles)


def _distinct(sites: np.ndarray) -> np.ndarray:
    return grid_subsample(sites, 1.0).points
