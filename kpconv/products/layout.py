"""Where a survey's files lie, how dense they are, and so which pixels their rasters have."""

import contextlib
import functools
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.frame import UPRIGHT, frame_of
from kpconv.errors import DataError, KPConvError, SettingsError
from kpconv.io.formats import read_chunks, read_extent
from kpconv.products.pixels import Pixels
from kpconv.settings import Reading

_log = logging.getLogger(__name__)

_RESOLUTIONS = np.array([0.1, 0.25, 0.5, 1, 2, 5])
_ROUND_SIDES = np.outer(10.0 ** np.arange(-4, 7), [1, 2, 2.5, 5]).ravel().round(6)
_POINTS_IN_A_PIXEL, _POINTS_IN_A_PATCH = 3, 32
_MOST_PIXELS_ALONG, _WIDEST_SEAM = 100_000, 10  # pixels
_MOST_PIXELS_BETWEEN_POINTS, _FINE_PIXEL = 20, 0.25  # the second in metres
_SAMPLES, _SAMPLE_SIDE = 5, 512  # the squares in which density is measured; their side in metres


def propose_resolution(density: float) -> float:
    """In metres, from the points on a square metre."""
    return _nearest(_RESOLUTIONS, (_POINTS_IN_A_PIXEL / max(density, 1e-9)) ** 0.5)


class Grid(NamedTuple):
    """The size of a delivery's pixels."""

    resolution: float  # in metres
    is_exact: bool  # or else it is rounded, in each file's own unit
    is_proposed: bool  # or else the user gave it

    def pixels(self, metres_in_unit: float) -> Pixels:
        """A round side lies on the grid that the tiles are cut on."""
        side = self.resolution / metres_in_unit
        rounded = float(f"{side:.2g}")  # 0.6096 m means 2 ft, of either kind.
        if not self.is_exact:
            side = _nearest(_ROUND_SIDES, side)
        elif abs(rounded / side - 1) < 1e-4:
            side = rounded
        return Pixels(side, side * metres_in_unit)


def choose_grid(resolution: float | None, layout: "Layout", standing: Sequence[float] = ()) -> Grid:
    """Without a `resolution`, the most common of those that are `standing`, or one that suits."""
    if resolution is not None:
        _check_resolution(resolution, layout)
        return Grid(resolution, is_exact=True, is_proposed=False)
    if standing:
        return Grid(statistics.mode(standing), layout.is_in_metres, is_proposed=True)
    density = layout.density() or 1
    resolution, rounded = propose_resolution(density), float(f"{density:.2g}")
    _log.info("Pixels of about %g m, for %g points a square metre.", resolution, rounded)
    return Grid(resolution, layout.is_in_metres, is_proposed=True)


def _check_resolution(resolution: float, layout: "Layout") -> None:
    if not 0.01 <= resolution <= 100:
        raise SettingsError(f"--resolution must be from 0.01 to 100 metres, got {resolution:g}.")
    spacing = (layout.density() or math.inf) ** -0.5 if resolution < _FINE_PIXEL else 0
    if spacing > _MOST_PIXELS_BETWEEN_POINTS * resolution:
        raise SettingsError(
            f"--resolution {resolution:g} is far finer than the points, which are {spacing:.2g} m "
            f"apart. Give {propose_resolution(spacing**-2):g}, or leave the option out."
        )


def _nearest(choices: np.ndarray, ideal: float) -> float:
    return float(choices[np.abs(np.log(choices / ideal)).argmin()])


def map_scales(cloud: Cloud, reading: Reading) -> tuple[float, float]:
    """The metres in a unit of the map, and in a unit of height."""
    frame = frame_of(cloud, reading)
    if frame.globe or frame.axes != UPRIGHT:
        raise DataError(
            f"{cloud.name} is not on a map with z up, which rasters need. "
            "Reproject it to a system in metres or feet, such as its UTM zone."
        )
    return frame.scales[0], frame.scales[2]


@dataclass(frozen=True)
class _File:
    read: Callable[[], Iterable[Cloud]]
    box: np.ndarray  # (2, 2): the lowest and highest x and y, in its own unit
    points: int
    metres_in_unit: float

    @property
    def box_density(self) -> float:
        return self.points / float(np.prod(np.diff(self.box * self.metres_in_unit, axis=0)))


class Layout:
    """Where a survey's files lie. Every process and every attempt finds the same."""

    def __init__(self, paths: Sequence[Path], reading: Reading) -> None:
        self._reading, self._files = reading, list[_File]()
        for path in paths:
            with contextlib.suppress(KPConvError, OSError):  # It is reported in its own turn.
                file = self._place(path, trust_header=True)
                if file is None or file.box_density < 0.1:  # A stray point may have set the box.
                    file = self._place(path, trust_header=False)
                if file is not None:
                    self._files.append(file)
        self.boxes = np.reshape([file.box for file in self._files], (-1, 2, 2))

    @classmethod
    def of_cloud(cls, cloud: Cloud) -> "Layout":
        layout, xy = cls([], Reading()), cloud.xyz[:, :2]
        box = np.array([np.nanmin(xy, axis=0), np.nanmax(xy, axis=0)])
        if (box[1] > box[0]).all():
            layout._files = [_File(lambda: [cloud], box, len(xy), map_scales(cloud, Reading())[0])]
        return layout

    def _place(self, path: Path, trust_header: bool) -> _File | None:
        cloud, corners, points = read_extent(path, self._reading.columns, trust_header)
        read = functools.partial(read_chunks, path, self._reading.columns, needed=())
        file = _File(read, corners[:, :2], points, map_scales(cloud, self._reading)[0])
        return file if (corners[1, :2] > corners[0, :2]).all() else None

    @property
    def units(self) -> set[float]:
        """The metres in a unit of each file's map."""
        return {file.metres_in_unit for file in self._files}

    @property
    def is_in_metres(self) -> bool:
        return self.units <= {1}

    @property
    def points(self) -> int:
        return sum(file.points for file in self._files)

    def density(self) -> float | None:
        """Points on a square metre of the land that has any, around a typical point.

        It is measured in a few squares, on all the files that reach into them. A box would not do:
        a corridor fills little of its own, and flight strips share theirs.
        """
        ranked = sorted(self._files, key=lambda file: file.box_density)
        totals = np.cumsum([file.points for file in ranked])
        shares = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
        picks = np.searchsorted(totals, shares * totals[-1]).tolist() if ranked else []
        measured = {pick: self._density_around(ranked[pick]) for pick in set(picks)}
        densities = sorted(density for pick in picks if (density := measured[pick]))
        return densities[len(densities) // 2] if densities else None

    def _density_around(self, own: _File) -> float | None:
        counts, corner = np.zeros((_SAMPLE_SIDE, _SAMPLE_SIDE), np.int64), None
        for file in [own, *(file for file in self._files if file is not own)]:
            low, high = file.box * file.metres_in_unit
            if corner is not None and not ((high > corner) & (low < corner + _SAMPLE_SIDE)).all():
                continue
            with contextlib.suppress(KPConvError, OSError):
                for cloud in file.read():
                    xy = cloud.xyz[np.isfinite(cloud.xyz[:, 0] + cloud.xyz[:, 1]), :2]
                    xy = xy * file.metres_in_unit
                    if corner is None and len(xy):
                        corner = np.floor(_central_point(xy)) - _SAMPLE_SIDE // 2
                    if corner is not None:
                        counts += _count_by_square_metre(xy - corner)
            if corner is None:
                return None
        return _occupied_density(counts)


def window_of(box: np.ndarray, boxes: np.ndarray, pixels: Pixels) -> list[list[int]]:
    """The pixels of a file's box, and of the seam up to the next of the survey's `boxes`."""
    (low, high), others = (np.floor(pixels.places(b)).astype(int) for b in (box, boxes))
    high += 1
    for axis in (0, 1):
        beside = (others[:, 0, 1 - axis] < high[1 - axis]) & (
            others[:, 1, 1 - axis] >= low[1 - axis]
        )
        seams = others[beside, 0, axis] - high[axis]
        high[axis] += seams[(seams >= 0) & (seams <= _WIDEST_SEAM)].max(initial=0)
    if (high - low).max() > _MOST_PIXELS_ALONG:
        raise DataError(
            f"The rasters would be {(high - low).max():,} pixels long; the limit is "
            f"{_MOST_PIXELS_ALONG:,}. Remove stray points, or give a larger --resolution."
        )
    return [low.tolist(), high.tolist()]


def _central_point(xy: np.ndarray) -> np.ndarray:
    """One of the points, since the middle of a bent corridor may lie outside it."""
    some = xy[:: 1 + len(xy) // 1000]
    return some[np.abs(some - np.median(some, axis=0)).sum(axis=1).argmin()]


def _count_by_square_metre(xy: np.ndarray) -> np.ndarray:
    x, y = xy.T
    inside = (x >= 0) & (x < _SAMPLE_SIDE) & (y >= 0) & (y < _SAMPLE_SIDE)
    squares = x[inside].astype(int) * _SAMPLE_SIDE + y[inside].astype(int)
    return np.bincount(squares, minlength=_SAMPLE_SIDE**2).reshape(_SAMPLE_SIDE, _SAMPLE_SIDE)


def _occupied_density(counts: np.ndarray) -> float:
    """From the points in each square metre. Patches grow until a count in one means something."""
    side = 1
    while True:
        held = counts[counts > 0]
        typical = np.quantile(held, 0.5, weights=held, method="inverted_cdf")
        if typical >= _POINTS_IN_A_PATCH or len(counts) == 1:
            # Patches at an edge, or around a stray point, are mostly empty.
            return float(np.median(held[held >= typical / 4])) / side**2
        side, half = 2 * side, len(counts) // 2
        counts = counts.reshape(half, 2, half, 2).sum(axis=(1, 3))
