"""A delivery's terrain against surveyed points."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import pyproj
from rasterio.windows import Window

from kpconv.cloud import Cloud
from kpconv.crs import horizontal_part, horizontal_system, unit_name
from kpconv.products.folder import DeliveryFolder, Facts
from kpconv.products.rasters import open_raster
from kpconv.specs import METRES_IN_UNIT

_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


class ControlCheck(NamedTuple):
    """Of the control points that lie on the terrain, in the tiles' own system and units."""

    xyz: np.ndarray
    errors: np.ndarray  # the terrain less the surveyed height
    listed: int  # how many points there were in all
    metres_in_z: float

    def summary(self) -> str:
        if len(self.errors) == 0:
            return f"None of the {self.listed:,} control points is on the terrain. Check their CRS."
        z, rmse = self.xyz[:, 2], _rms(self.errors)
        for factor in (METRES_IN_UNIT["foot"], 1 / METRES_IN_UNIT["foot"]):
            if _rms(z + self.errors - z * factor) < rmse / 10 and rmse * self.metres_in_z > 2:
                return (
                    "The control points' heights seem to be in another unit than the tiles', so "
                    "no accuracy is given. Head their column z (ft) or z (m); or, if the tiles' "
                    "heights are in feet and do not say so, add --set z_unit=foot."
                )
        unit = (
            "m" if self.metres_in_z == 1 else f"the tiles' unit, the {unit_name(self.metres_in_z)}"
        )
        return (
            f"At {len(z):,} of {self.listed:,} control points, the terrain has a vertical RMSE of "
            f"{rmse:.3f}, a 95th percentile of {np.percentile(np.abs(self.errors), 95):.3f} and a "
            f"mean error of {self.errors.mean():+.3f}, in {unit}."
        )


def check_control(folder: DeliveryFolder, tiles: dict[str, Facts], control: Cloud) -> ControlCheck:
    """The terrain is read bilinearly, between the centres of its pixels."""
    heights, weights = np.zeros((2, len(control)))  # sums over the four pixels around each point
    placed, metres_in_z = np.full((len(control), 3), np.nan), np.ones(len(control))
    for name, facts in tiles.items():
        with contextlib.suppress(OSError), open_raster(folder.raster("dtm", name)) as tiff:
            across, up = facts["scales"]
            if tiff.crs and tiff.crs.is_projected:  # `across` has a world map's stretch in it.
                across = tiff.crs.linear_units_factor[1]
            xyz = _converted(control, tiff.crs.wkt if tiff.crs else None, across, up)
            (left, _, _, top), side, size = tiff.bounds, tiff.res[0], [tiff.width, tiff.height]
            places = (xyz[:, :2] - [left, top]) / [side, -side] - 0.5
            for number in np.flatnonzero(((places > -1) & (places < size)).all(axis=1)):
                placed[number], metres_in_z[number] = xyz[number], up
                for corner in np.floor(places[number]) + _CORNERS:
                    if (corner >= 0).all() and (corner < size).all():
                        z = float(tiff.read(1, window=Window(*corner, 1, 1))[0, 0])
                        weight = np.prod(1 - np.abs(places[number] - corner)) * (z != tiff.nodata)
                        heights[number] += weight * z
                        weights[number] += weight
    covered = (weights >= 0.25) & np.isfinite(placed[:, 2])
    errors = heights[covered] / weights[covered] - placed[covered, 2]
    unit = float(next(iter(metres_in_z[covered]), 1))
    return ControlCheck(placed[covered], errors * metres_in_z[covered] / unit, len(control), unit)


def _converted(control: Cloud, crs: str | None, across: float, up: float) -> np.ndarray:
    """In a tile's system and units. What the control file does not state is taken to be those."""
    own_across, _, own_up = control.units or (across, across, control._height_unit or up)
    xyz = control.xyz * [1, 1, _ratio(1 if math.isnan(own_up) else own_up, up)]
    if control.crs and crs and horizontal_system(control.crs) != horizontal_system(crs):
        systems = horizontal_part(control.crs), horizontal_part(crs)
        to_tile = pyproj.Transformer.from_crs(*systems, always_xy=True)
        xyz[:, 0], xyz[:, 1] = to_tile.transform(xyz[:, 0], xyz[:, 1])
    else:
        xyz[:, :2] *= _ratio(own_across, across)
    return xyz


def _ratio(own: float, wanted: float) -> float:
    """A heading of "ft" means the tiles' own kind of foot. The other would be 4 m off."""
    return 1 if math.isclose(own, wanted, rel_tol=1e-5) else own / wanted


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
