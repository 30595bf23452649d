"""Windows: the crops that cover a cloud when it is labelled.

Their centres lie on a lattice fixed at the coordinate origin: hexagonal for cylinders and
body-centred cubic for spheres, the arrangements that cover with the least overlap. Every point's
nearest site is less than a radius away, and that site's window is always run.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops, to_device
from kpconv.data.cells import MOST_POINTS_IN_A_CROP, Cells
from kpconv.data.crops import Crop
from kpconv.data.proposal import neighbor_limits
from kpconv.geometry import grid_subsample
from kpconv.inference.cutting import Cutting, Piece
from kpconv.inference.voting import COVER, Voting
from kpconv.io.disk import release, row_slices
from kpconv.settings import Batching

_log = logging.getLogger(__name__)

# By the number of axes that count: the sides of a box whose corners and middle are sites, such
# that no place is farther than 1 from a site.
_BOX = {0: [1] * 3, 2: [math.sqrt(3), 3, 1], 3: [4 / math.sqrt(5)] * 3}
# Each vote shifts the lattice by this share of a box. No small multiple of it is a whole box.
_SHIFT = np.array([0.8191725, 0.6710436, 0.5497005])
_CROPS_TO_MEASURE_LIMITS = 32


@dataclass(frozen=True)
class Window:
    vote: int
    site: tuple[int, ...]  # in half boxes
    centre: np.ndarray
    radius: float | None = None  # if not that of the settings

    def augmentation(self, points: int, voting: Voting) -> Augmentation:
        rng = np.random.default_rng([self.vote, *(index % 2**64 for index in self.site)])
        drawn = Augmentation.draw(rng, points, voting.settings)
        # A network that was trained on turned grids expects them, even without augmentation.
        return drawn if self.vote or voting.protocol != "single" else Augmentation(grid=drawn.grid)


def plan_windows(
    cells: Cells, votes: int, settings: Batching, cover: float = COVER
) -> list[Window]:
    counted = settings.crop_axes
    box = cover * settings.crop_radius * np.array(_BOX[counted.sum()])
    windows = []
    for vote in range(votes):
        shift, sites = vote * _SHIFT % 1, []
        for rows in row_slices(len(cells)):
            sites.append(
                _distinct(_nearest_sites((cells.xyz[rows] / box - shift) * counted, box, counted))
            )
            release(cells.xyz)
        for site in _distinct(np.concatenate(sites)):
            centre = (site / 2 + shift) * box * counted
            windows.append(Window(vote, tuple(map(int, site)), centre))
    return windows


def _plan(name: str, cells: Cells, voting: Voting) -> list[Window]:
    if voting.protocol == "whole" and len(cells) > MOST_POINTS_IN_A_CROP:
        _log.warning("%s is too large to take whole, so it is tested in windows.", name)
    elif voting.protocol == "whole" and len(cells):
        centre = cells.xyz.mean(axis=0)
        radius = 1 + float(np.linalg.norm(cells.xyz - centre, axis=1).max())
        return [Window(vote, (0, 0, 0), centre, radius) for vote in range(voting.passes)]
    return plan_windows(cells, voting.passes, voting.settings, voting.cover)


def _weights(crop: Crop, window: Window, voting: Voting) -> np.ndarray:
    if window.radius:
        return np.ones(len(crop))
    return crop.closeness >= (1 - voting.inner**2) ** 2 if voting.inner else crop.closeness


def _nearest_sites(places: np.ndarray, box: np.ndarray, counted: np.ndarray) -> np.ndarray:
    corners = np.round(places)
    middles = (np.floor(places) + 0.5) * counted
    to_corner, to_middle = (
        np.square((places - sites) * box).sum(axis=1) for sites in (corners, middles)
    )
    return 2 * np.where((to_corner <= to_middle)[:, None], corners, middles)


def _distinct(sites: np.ndarray) -> np.ndarray:
    return grid_subsample(sites, 1.0).points


class Windows(Cutting):
    @property
    def reach(self) -> float:
        """Across a window, and then as far as its context."""
        settings = self.settings
        context = settings.pyramid.reach()[1] if settings.has_context else 0
        return 2 * (settings.crop_radius + settings.cell_size) + context / min(
            settings.augment_scale[0], 1
        )

    def jobs(self, name: str, cells: Cells) -> Iterator[Callable[[], Piece]]:
        """A piece is a batch of windows."""
        windows, settings = _plan(name, cells, self.voting), self.settings
        if len(windows) > self.voting.passes:
            _log.info("%s: %s", name, f"{len(cells):,} cells in {len(windows):,} windows")
        if windows and not settings.neighbor_limits:  # The original's checkpoints store none.
            sample = windows[:: -(-len(windows) // _CROPS_TO_MEASURE_LIMITS)]
            crops = [cells.crop(0, window.centre, settings, window.radius) for window in sample]
            settings = settings.replace(neighbor_limits=neighbor_limits(crops, settings))

        def build(group: list[tuple[Window, Crop]], done: int) -> Piece:
            crops = [crop for _, crop in group]
            batch = stack_crops(
                crops, [w.augmentation(len(crop), self.voting) for w, crop in group], settings
            )
            weights = np.concatenate(
                [_weights(c, w, self.voting) for w, c in group], dtype=np.float32
            )
            return Piece(to_device(batch, self.device), weights, done / len(windows))

        group: list[tuple[Window, Crop]] = []
        for done, window in enumerate(windows):
            crop = cells.crop(0, window.centre, settings, window.radius)
            if not cells.owned[crop.rows].any():
                continue
            if group and sum(len(c) for _, c in group) + len(crop) > settings.batch_points:
                yield functools.partial(build, group, done)
                group = []
            group.append((window, crop))
        if group:
            yield functools.partial(build, group, len(windows))
