"""A subsampled cloud, and the crops cut from it."""

import bisect
from dataclasses import dataclass, replace

import numpy as np

from kpconv.config import Config
from kpconv.data.disk import release
from kpconv.errors import SettingsError

BUCKET_IN_CELLS = 16
_MOST_POINTS_IN_A_CROP = 1_000_000


def crop_axes(config: Config) -> np.ndarray:
    """(3,): whether each axis counts in the distance to a crop's centre.

    For a whole cloud none does, so all its points lie at the centre of its one crop.
    """
    return np.arange(3) < {"whole": 0, "cylinder": 2, "sphere": 3}[config.crop_shape]


@dataclass(frozen=True)
class Crop:
    cloud: int
    rows: np.ndarray  # (N,) in its Cells
    centre: np.ndarray  # (3,) float64
    points: np.ndarray  # (N, 3) about the centre
    channels: np.ndarray
    labels: np.ndarray
    closeness: np.ndarray  # (N,) 1 at the centre, falling to 0 at the edge

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: np.ndarray) -> "Crop":
        names = "rows", "points", "channels", "labels", "closeness"
        return replace(self, **{name: getattr(self, name)[kept] for name in names})


@dataclass(frozen=True)
class Cells:
    """One point for each occupied cell. The arrays may be mapped from disk.

    Seen from above, the cells are grouped in buckets of 16 by 16, and a bucket's cells are stored
    together. A crop reads only the buckets that it overlaps.
    """

    xyz: np.ndarray  # (M, 3) float64, in metres
    channels: np.ndarray  # (M, channels) float32
    gains: np.ndarray  # (channels,) what brings them to a common scale
    labels: np.ndarray  # (M,) int16
    owned: np.ndarray  # (M,) whether a point of the source's own, not of its halo, is in it
    buckets: np.ndarray  # (T, 4): x, y, first row, last row + 1; sorted
    bucket_counts: np.ndarray  # (T, classes) cells of each class
    # (N,) the cell of each original point. For noise and withheld points, ~(a cell nearby).
    inverse: np.ndarray
    truth: np.ndarray  # (N,) int16: the class of each original point

    def __len__(self) -> int:
        return len(self.xyz)

    def point_rows(self, points: slice) -> np.ndarray:
        """The cell whose result each of a range of original points takes."""
        rows = self.inverse[points]
        return np.maximum(rows, ~rows)

    def crop(self, cloud: int, centre: np.ndarray, config: Config) -> Crop:
        axes, radius = crop_axes(config), config.crop_radius
        rows = self._rows_near(centre, config) if axes.any() else np.arange(len(self))
        centre = centre * axes
        points = self.xyz.take(rows, axis=0) - centre
        counted = points[:, : axes.sum()]
        spread = np.einsum("ij,ij->i", counted, counted) / radius**2
        inside = np.flatnonzero(spread <= 1)
        if len(inside) > _MOST_POINTS_IN_A_CROP:
            raise SettingsError(
                f"With cell_size {config.cell_size:g} and crop_radius {radius:g} a crop holds "
                f"{len(inside):,} points; the limit is {_MOST_POINTS_IN_A_CROP:,}. "
                "Use larger cells or a smaller radius."
            )
        rows, points = rows[inside], points.take(inside, axis=0)
        if config.crop_shape == "cylinder" and len(rows):
            # A cylinder has no height of its own, so altitude never reaches the network.
            centre = np.array([centre[0], centre[1], centre[2] + points[:, 2].mean()])
            points[:, 2] -= points[:, 2].mean()
        channels, labels = self.channels.take(rows, axis=0) * self.gains, self.labels[rows]
        release(self.xyz, self.channels, self.labels)
        return Crop(cloud, rows, centre, points, channels, labels, (1 - spread[inside]) ** 2)

    def _rows_near(self, centre: np.ndarray, config: Config) -> np.ndarray:
        side, reach = BUCKET_IN_CELLS * config.cell_size, config.crop_radius * 1.001
        low, high = np.floor((centre[:2] - reach) / side), np.floor((centre[:2] + reach) / side)
        # bisect, because np.searchsorted would copy the whole column.
        first = bisect.bisect_left(self.buckets[:, 0], low[0])
        buckets = self.buckets[first : bisect.bisect_right(self.buckets[:, 0], high[0])]
        starts, ends = buckets[(buckets[:, 1] >= low[1]) & (buckets[:, 1] <= high[1]), 2:].T
        sizes = ends - starts
        return np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)
