"""A subsampled cloud: one point for each occupied cell, and the way back to the original points."""

import bisect
import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kpconv.data.crops import Context, Crop
from kpconv.data.source import Source
from kpconv.errors import DataError, SettingsError
from kpconv.io.disk import release
from kpconv.settings import Batching

MOST_POINTS_IN_A_CROP = 1_000_000
# Of the network's reach. Beyond it few paths lead to a crop, and the context would cost more than
# the crop does.
_FELT_REACH = 0.6


class Role(enum.IntEnum):
    """What an original point has to do with its cell."""

    UNPLACED = 0  # It has none: its position is NaN, or it lies in a halo.
    MEMBER = 1
    NEARBY = 2  # It is noise or withheld, and only takes that cell's class.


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
    fields: np.ndarray  # (M,) records, with a member for each of the batch's fields
    # For each of the N original points:
    point_cells: np.ndarray  # int32: the row of its cell
    point_roles: np.ndarray  # uint8: its `Role`
    truth: np.ndarray  # int16: its class

    def __len__(self) -> int:
        return len(self.xyz)

    @property
    def fields_by_name(self) -> dict[str, np.ndarray]:
        return {name: self.fields[name] for name in self.fields.dtype.names or ()}

    def for_points(self, points: slice) -> "Cells":
        """The same cells, for only a range of the original points."""
        cells, roles, truth = self.point_cells[points], self.point_roles[points], self.truth[points]
        return replace(self, point_cells=cells, point_roles=roles, truth=truth)

    def crop(
        self, cloud: int, centre: np.ndarray, settings: Batching, radius: float | None = None
    ) -> Crop:
        axes, radius = settings.crop_axes, radius or settings.crop_radius
        rows = _rows_around(self.buckets, centre, radius, settings)
        centre = centre * axes
        points = self.xyz.take(rows, axis=0) - centre
        counted = points[:, : axes.sum()]
        spread = np.einsum("ij,ij->i", counted, counted) / radius**2
        inside = np.flatnonzero(spread <= 1)
        if len(inside) > MOST_POINTS_IN_A_CROP:
            raise SettingsError(
                f"With cell_size {settings.cell_size:g} and crop_radius {radius:g} a crop holds "
                f"{len(inside):,} points; the limit is {MOST_POINTS_IN_A_CROP:,}. "
                "Use larger cells or a smaller radius."
            )
        rows, points = rows[inside], points.take(inside, axis=0)
        if settings.crop_shape == "cylinder" and len(rows):
            # A cylinder has no height of its own, so altitude never reaches the network.
            centre = np.array([centre[0], centre[1], centre[2] + points[:, 2].mean()])
            points[:, 2] -= points[:, 2].mean()
        channels, labels = self.channels.take(rows, axis=0), self.labels[rows]
        context = self._context(centre, radius, settings) if len(self.context_xyz) else None
        fields = {name: values[rows] for name, values in self.fields_by_name.items()}
        release(self.xyz, self.channels, self.labels, self.context_xyz, self.context_channels)
        release(self.fields)
        closeness = (1 - spread[inside]) ** 2
        return Crop(cloud, rows, centre, points, channels, labels, closeness, context, fields)

    def _context(self, centre: np.ndarray, radius: float, settings: Batching) -> Context:
        reach = radius + _FELT_REACH * settings.pyramid.reach()[1]
        rows = _rows_around(self.context_buckets, centre, reach, settings)
        points = self.context_xyz.take(rows, axis=0) - centre
        near = np.square(points * settings.crop_axes).sum(axis=1) <= reach**2
        return Context(points[near], self.context_channels.take(rows[near], axis=0))


def _rows_around(
    buckets: np.ndarray, centre: np.ndarray, radius: float, settings: Batching
) -> np.ndarray:
    if not settings.crop_axes.any():
        return np.arange(buckets[:, 3].max(initial=0))
    return rows_near(buckets, centre[:2] - 1.001 * radius, centre[:2] + 1.001 * radius, settings)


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


def rows_near(
    buckets: np.ndarray, low: np.ndarray, high: np.ndarray, settings: Batching
) -> np.ndarray:
    """The rows of every bucket that overlaps a box, whose corners are in metres."""
    side = settings.bucket_size
    return rows_of(buckets[buckets_within(buckets, np.floor(low / side), np.floor(high / side))])


@dataclass(frozen=True)
class CellCounts:
    """What a source holds, small enough to keep in memory for every source."""

    cells: int
    density: float  # points on a square metre of the buckets that hold any, seen from above
    class_cells: list[int]  # for each label, the partial ones included
    class_points: list[int]
    unlisted: list[tuple[int, int]]  # each code that no class lists, and its points
    is_predicted: bool = False  # whether kpconv wrote its labels
    las_codes: Sequence[int] = ()  # those of its labels, if they are a LAS file's


def refuse_own_labels(source: Source, counts: CellCounts) -> None:
    """A model must neither learn from kpconv's predictions nor be scored on them unawares."""
    if counts.is_predicted:
        raise DataError(
            f"The labels of {source.name} are predictions that kpconv wrote, so they are no truth "
            "to train or score on. If they have been checked or corrected since, name their field, "
            "as in --set label_field=classification."
        )
