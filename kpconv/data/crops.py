"""A subsampled cloud, and the crops cut from it."""

import bisect
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kpconv.config import Config, pyramid_spec
from kpconv.data.batch_fields import PREFIX
from kpconv.data.disk import release
from kpconv.errors import SettingsError
from kpconv.specs import BUCKET_IN_CELLS

MOST_POINTS_IN_A_CROP = 1_000_000
# Of the network's reach. Beyond it few paths lead to a crop, and the context would cost more than
# the crop does.
_FELT_REACH = 0.6
NOWHERE = -(2**31)  # in place of a cell, for a point whose position is NaN


def crop_axes(config: Config) -> np.ndarray:
    """(3,): whether each axis counts in the distance to a crop's centre.

    For a whole cloud none does, so all its points lie at the centre of its one crop.
    """
    return np.arange(3) < {"whole": 0, "cylinder": 2, "sphere": 3}[config.crop_shape]


def buckets_within(buckets: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The numbers of the buckets whose x and y lie from `low` to `high` inclusive."""
    # bisect, because np.searchsorted would copy the whole column.
    first = bisect.bisect_left(buckets[:, 0], low[0])
    y = buckets[first : bisect.bisect_right(buckets[:, 0], high[0]), 1]
    return first + np.flatnonzero((y >= low[1]) & (y <= high[1]))


def rows_of(buckets: np.ndarray) -> np.ndarray:
    starts, ends = buckets[:, 2:].T
    sizes = ends - starts
    return np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)


def rows_near(buckets: np.ndarray, low: np.ndarray, high: np.ndarray, config: Config) -> np.ndarray:
    """The rows of every bucket that overlaps a box, whose corners are in metres."""
    side = BUCKET_IN_CELLS * config.cell_size
    return rows_of(buckets[buckets_within(buckets, np.floor(low / side), np.floor(high / side))])


class Context(NamedTuple):
    """The coarse cells in and around a crop."""

    points: np.ndarray  # about the crop's centre
    channels: np.ndarray


@dataclass(frozen=True)
class Crop:
    cloud: int
    rows: np.ndarray  # (N,) in its Cells
    centre: np.ndarray  # (3,) float64
    points: np.ndarray  # (N, 3) about the centre
    channels: np.ndarray
    labels: np.ndarray
    closeness: np.ndarray  # (N,) 1 at the centre, falling to 0 at the edge
    context: Context | None = None
    fields: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: np.ndarray) -> "Crop":
        names = "rows", "points", "channels", "labels", "closeness"
        fields = {name: values[kept] for name, values in self.fields.items()}
        return replace(self, **{name: getattr(self, name)[kept] for name in names}, fields=fields)


@dataclass(frozen=True)
class Cells:
    """One point for each occupied cell. The arrays may be mapped from disk.

    Seen from above, the cells are grouped in buckets of 16 by 16, and a bucket's cells are stored
    together. A crop reads only the buckets that it overlaps.
    """

    xyz: np.ndarray  # (M, 3) float64, in metres
    channels: np.ndarray  # (M, channels) float32
    labels: np.ndarray  # (M,) int16
    owned: np.ndarray  # (M,) whether a point of the source's own, not of its halo, is in it
    buckets: np.ndarray  # (T, 4): x, y, first row, last row + 1; sorted
    bucket_counts: np.ndarray  # (T, classes) cells of each class
    bucket_owned: np.ndarray  # (T,) whether any of its cells is owned
    # The means over cubes as wide as a bucket. They have no rows unless the network needs them.
    context_xyz: np.ndarray
    context_channels: np.ndarray
    context_buckets: np.ndarray
    # (N,) the cell of each original point. For noise and withheld points, ~(a cell nearby).
    inverse: np.ndarray
    truth: np.ndarray  # (N,) int16: the class of each original point
    fields: dict[str, np.ndarray]  # (M, ...) for each of the batch's fields

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> "Cells":
        fields = {n.removeprefix(PREFIX): a for n, a in arrays.items() if n.startswith(PREFIX)}
        return cls(**{n: a for n, a in arrays.items() if not n.startswith(PREFIX)}, fields=fields)

    def arrays(self) -> dict[str, np.ndarray]:
        own = {name: array for name, array in vars(self).items() if name != "fields"}
        return own | {PREFIX + name: array for name, array in self.fields.items()}

    def __len__(self) -> int:
        return len(self.xyz)

    def point_rows(self, points: slice) -> np.ndarray:
        """The cell whose result each of a range of original points takes."""
        rows = self.inverse[points]
        return np.maximum(rows, ~rows) * (rows != NOWHERE)

    def crop(
        self, cloud: int, centre: np.ndarray, config: Config, radius: float | None = None
    ) -> Crop:
        axes, radius = crop_axes(config), radius or config.crop_radius
        rows = _rows_around(self.buckets, centre, radius, config)
        centre = centre * axes
        points = self.xyz.take(rows, axis=0) - centre
        counted = points[:, : axes.sum()]
        spread = np.einsum("ij,ij->i", counted, counted) / radius**2
        inside = np.flatnonzero(spread <= 1)
        if len(inside) > MOST_POINTS_IN_A_CROP:
            raise SettingsError(
                f"With cell_size {config.cell_size:g} and crop_radius {radius:g} a crop holds "
                f"{len(inside):,} points; the limit is {MOST_POINTS_IN_A_CROP:,}. "
                "Use larger cells or a smaller radius."
            )
        rows, points = rows[inside], points.take(inside, axis=0)
        if config.crop_shape == "cylinder" and len(rows):
            # A cylinder has no height of its own, so altitude never reaches the network.
            centre = np.array([centre[0], centre[1], centre[2] + points[:, 2].mean()])
            points[:, 2] -= points[:, 2].mean()
        channels, labels = self.channels.take(rows, axis=0), self.labels[rows]
        context = self._context(centre, radius, config) if len(self.context_xyz) else None
        fields = {name: values.take(rows, axis=0) for name, values in self.fields.items()}
        release(self.xyz, self.channels, self.labels, self.context_xyz, self.context_channels)
        release(*self.fields.values())
        closeness = (1 - spread[inside]) ** 2
        return Crop(cloud, rows, centre, points, channels, labels, closeness, context, fields)

    def _context(self, centre: np.ndarray, radius: float, config: Config) -> Context:
        reach = radius + _FELT_REACH * pyramid_spec(config).reach()[1]
        rows = _rows_around(self.context_buckets, centre, reach, config)
        points = self.context_xyz.take(rows, axis=0) - centre
        near = np.square(points * crop_axes(config)).sum(axis=1) <= reach**2
        return Context(points[near], self.context_channels.take(rows[near], axis=0))


def _rows_around(
    buckets: np.ndarray, centre: np.ndarray, radius: float, config: Config
) -> np.ndarray:
    if not crop_axes(config).any():
        return np.arange(buckets[:, 3].max(initial=0))
    return rows_near(buckets, centre[:2] - 1.001 * radius, centre[:2] + 1.001 * radius, config)
