"""The one place that decides a cloud's frame: its unit, its scale, and which way is up.

A unit given for this call comes first, then the file's own, then the one in the settings. The
coordinates check all three.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import pyproj

from kpconv.cloud import Cloud
from kpconv.crs import Units, in_units, parse, unit_name, units_of
from kpconv.errors import DataError
from kpconv.geometry import nearest_neighbors
from kpconv.progress import warn_once
from kpconv.settings import Reading
from kpconv.specs import METRES_IN_UNIT

_FARTHEST = 1e9  # metres; a larger coordinate is damage, or a marker for "no data"
_EARTH_RADII = (6.35e6, 6.39e6)
_LONGITUDE_AND_LATITUDE, _EARTH_CENTRED = "EPSG:4979", "EPSG:4978"
_MOST_STRETCH = 0.02  # that a projection may have and be taken as true to scale
_FEWEST_TO_JUDGE = 100  # points
LOCAL_REACH = 10_000  # metres. Coordinates farther from their origin are those of a map.
UPRIGHT = (0, 1, 2)


class Frame(NamedTuple):
    """Files with equal frames can be labelled as one."""

    scales: tuple[float, ...]  # the metres in a unit of each axis
    axes: tuple[int, int, int] = UPRIGHT  # those of the file that become x, y and z
    globe: str | None = None  # for coordinates that are on no map, their system
    meridian: int = 0  # of the map that they are put on

    def in_metres(self, xyz: np.ndarray) -> np.ndarray:
        xyz = xyz if self.scales == (1, 1, 1) else xyz * self.scales
        if self.globe:
            return np.column_stack(_to_map(self.globe, self.meridian).transform(*xyz.T))
        return xyz if self.axes == UPRIGHT else xyz[:, self.axes]


def in_metres(cloud: Cloud, reading: Reading) -> np.ndarray:
    """(N, 3), with z up."""
    xyz = frame_of(cloud, reading).in_metres(cloud.xyz)
    if not max(xyz.max(initial=0), -xyz.min(initial=0)) < _FARTHEST:
        bad = ~(np.abs(xyz) < _FARTHEST)
        axes = ", ".join(axis for axis, column in zip("xyz", bad.T, strict=True) if column.any())
        raise DataError(
            f"{cloud.name}: {bad.any(axis=1).sum():,} points have a coordinate ({axes}) that is "
            f"not finite or is beyond {_FARTHEST:g} m. Remove those points."
        )
    return xyz


def in_unit_ball(xyz: np.ndarray) -> np.ndarray:
    """A shape, centred on its box and scaled so that its farthest point is at 1."""
    axes = np.array(xyz.T, order="C")  # NumPy is several times faster along long rows.
    axes -= (axes.min(axis=1, keepdims=True) + axes.max(axis=1, keepdims=True)) / 2
    axes /= np.sqrt(np.square(axes).sum(axis=0).max()) or 1
    return np.ascontiguousarray(axes.T)


def units_for(cloud: Cloud, reading: Reading) -> Units:
    """The units that the cloud's coordinates are read in."""
    stated = cloud.units or units_of(cloud.crs)
    if reading.force_unit or stated is None:
        unit = METRES_IN_UNIT[reading.force_unit or reading.unit]
        stated = unit, unit, cloud._height_unit or (1.0 if np.isnan(unit) else unit)
        is_mixed = not (np.isnan(unit) or math.isclose(stated[2], unit, rel_tol=1e-5))
        if is_mixed and not reading.force_unit:
            raise DataError(
                f"{cloud.name} states the {unit_name(stated[2])} as the unit of its heights, and "
                "none for x and y. Give theirs, as in --set unit=foot or --set unit=metre."
            )
    return (*stated[:2], METRES_IN_UNIT[reading.z_unit]) if reading.z_unit else stated


def lacks_unit(cloud: Cloud, reading: Reading) -> bool:
    is_stated = cloud.units or units_of(cloud.crs) or cloud._height_unit
    return not (is_stated or reading.force_unit or reading.z_unit) and reading.unit == "metre"


def crs_for(cloud: Cloud, reading: Reading) -> str | None:
    """The one system that all products of a cloud state: its own, in the units that are read."""
    return in_units(cloud.crs, units_for(cloud, reading))


def frame_of(cloud: Cloud, reading: Reading) -> Frame:
    """It is the same for every part of a file."""
    sample, scales, axes = cloud._sampled(), tuple(units_for(cloud, reading)), reading.upright_axes
    if len(sample) == 0:
        return Frame((1, 1, 1))
    if reading.crop_shape == "whole" and not np.isnan(scales[0]):
        return Frame(scales, axes)
    middle, spans = np.median(sample, axis=0), np.ptp(sample, axis=0)
    could_be_degrees = abs(middle[0]) <= 360 and abs(middle[1]) <= 90
    if np.isnan(scales[0]):
        if not could_be_degrees:
            raise DataError(
                f"{cloud.name} is said to be in degrees, but its coordinates are too large for "
                "that. Give its true unit, as in --set unit=metre."
            )
        if "degree" not in (reading.unit, reading.force_unit):
            raise _in_degrees(cloud, "has")
        height = 1.0 if np.isnan(scales[2]) else scales[2]
        return Frame((1, 1, height), globe=_LONGITUDE_AND_LATITUDE, meridian=_meridian(middle[0]))
    is_needle = len(sample) >= _FEWEST_TO_JUDGE and 0 < 200 * max(spans[:2]) < min(spans[2], 200)
    if could_be_degrees and is_needle and not reading.force_unit:
        raise _in_degrees(cloud, "seems to have")
    if _is_geocentric(middle * scales, cloud.crs):
        warn_once(f"{cloud.name} has geocentric coordinates. It is turned upright to be labelled.")
        longitude = np.degrees(np.arctan2(middle[1], middle[0]))
        return Frame(scales, globe=_EARTH_CENTRED, meridian=_meridian(longitude))
    if cloud.crs and not reading.force_unit:
        east, north = _stretch(cloud.crs, *middle[:2].round(-3))
        scales = (scales[0] / east, scales[1] / north, scales[2])
    # The sample of a large file is a slice of it, and a slice of a forest looks like a wall.
    x, y, z = np.abs(middle * scales)
    is_on_a_map = reading.up == "z" and z < LOCAL_REACH < min(x, y)
    can_judge = reading.crop_shape == "cylinder" and len(sample) >= _FEWEST_TO_JUDGE
    if reading.check_up and can_judge and not is_on_a_map:
        _check_upright(cloud.name, sample * scales, reading.up)
    return Frame(scales, axes)


def _in_degrees(cloud: Cloud, has: str) -> DataError:
    return DataError(
        f"{cloud.name} {has} its coordinates in degrees. If x is the longitude and y the latitude, "
        "add --set unit=degree; otherwise give its true unit, as in --set unit=metre."
    )


def _meridian(longitude: float) -> int:
    return 6 * int(longitude // 6) + 3  # as UTM's


@functools.cache
def _to_map(globe: str, meridian: int) -> pyproj.Transformer:
    target = pyproj.CRS(proj="tmerc", lon_0=meridian, datum="WGS84").to_3d()
    return pyproj.Transformer.from_crs(globe, target, always_xy=True)


def _is_geocentric(middle: np.ndarray, crs: str | None) -> bool:
    """No survey on a map has a height of 20 km, so only near the equator is the tag needed."""
    is_tagged = (system := parse(crs)) is not None and system.is_geocentric
    on_the_earth = _EARTH_RADII[0] < np.linalg.norm(middle) < _EARTH_RADII[1]
    return bool(on_the_earth and (is_tagged or abs(middle[2]) > 2e4))


@functools.lru_cache(64)
def _stretch(crs: str, x: float, y: float) -> tuple[float, float]:
    """How much longer than on the ground a length is on the map, to the east and to the north."""
    system = parse(crs)
    if system is None or not system.is_projected:
        return 1, 1
    try:
        projection = pyproj.Proj(system.to_2d())
        longitude, latitude = projection(x, y, inverse=True)
        factors = projection.get_factors(longitude, latitude)
    except pyproj.exceptions.ProjError:
        return 1, 1
    stretch = np.array([factors.parallel_scale, factors.meridional_scale])
    # Only a map of the world stretches so much. On another, the coordinates are not the tag's.
    is_of_the_world = projection.definition.split()[0][5:] in ("webmerc", "merc", "eqc", "cea")
    if not (
        is_of_the_world and np.isfinite(stretch).all() and np.abs(stretch - 1).max() > _MOST_STRETCH
    ):
        return 1, 1
    # In steps of 2%, so that the files of a survey agree.
    east, north = np.exp(np.round(np.log(stretch) / _MOST_STRETCH) * _MOST_STRETCH).tolist()
    return east, north


def _check_upright(name: str, sample: np.ndarray, up: str) -> None:
    """Most of a scene is ground, and the normals of the ground are near the vertical."""
    around = sample[nearest_neighbors(sample[:: len(sample) // 100], sample, 12, threads=1)]
    around -= around.mean(axis=1, keepdims=True)
    spreads, axes = np.linalg.eigh(np.einsum("nki,nkj->nij", around, around))
    is_surface = spreads[:, 1:2] > 0.05 * spreads[:, 2:]  # and not a single scan line
    shares = dict(
        zip("xyz", ((np.abs(axes[:, :, 0]) > 0.9) & is_surface).mean(axis=0), strict=True)
    )
    if shares[likeliest := max(shares, key=shares.__getitem__)] > 0.5 and shares[up] < 0.1:
        raise DataError(
            f"{name}: {up} is taken as the vertical, but most of its surfaces face along "
            f"{likeliest}. Say which axis points up: --set up={likeliest}, or --set up={up}."
        )
