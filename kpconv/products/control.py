"""A delivery's terrain against surveyed points, in the open and under vegetation.

The ASPRS Positional Accuracy Standards of 2023 state each of the two as an RMSE.
"""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyproj
import rasterio
from rasterio.windows import Window

from kpconv.cloud import Cloud, match_field
from kpconv.crs import horizontal_part, horizontal_system, unit_name
from kpconv.io import read_cloud, text
from kpconv.io.files import write_text
from kpconv.io.formats import is_table
from kpconv.io.ownership import PRIVATE
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder
from kpconv.products.rasters import open_raster
from kpconv.specs import METRES_IN_UNIT

OPEN, VEGETATED = "open", "vegetated"
_FORMAT_VERSION = 2  # Version 1 had no names and no cover.
_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
_NAME_COLUMNS = "name id point_id point_name point_number point_no point pt p number no station"
_COVER_COLUMNS = "cover land_cover type point_type class category description desc code"
_COVER_WORDS = {
    OPEN: r"nva|non.?veg\w*|open|bare|urban|paved|asphalt|concrete|gravel|short.grass",
    VEGETATED: r"vva|veg\w*|forest\w*|wood\w*|trees?|brush|shrubs?|scrub|crops?|weeds?|tall.grass",
}
# Unless its file says, a point is under vegetation if that share of the land around it is.
_AROUND, _LEAST_CANOPY, _LEAST_SHARE = 2, 0.5, 1 / 3  # The first two are metres.
_FEWEST_POINTS = 30  # that the standard asks for


class ControlCheck(NamedTuple):
    """A row for each control point, in the tiles' own system and units if it lies on one."""

    names: list[str]
    xyz: np.ndarray
    errors: np.ndarray  # the terrain less the surveyed height; NaN where there is no terrain
    covers: np.ndarray  # OPEN or VEGETATED, or empty if that is not known
    stated: int  # how many of the covers came from the file, and not from the canopy
    metres_in_z: float

    def errors_in(self, cover: str | None = None) -> np.ndarray:
        return self.errors[np.isfinite(self.errors) & ((self.covers == cover) | (cover is None))]

    @property
    def has_other_unit(self) -> bool:
        z, errors = self.xyz[np.isfinite(self.errors), 2], self.errors_in()
        if len(z) == 0 or rms(errors) * self.metres_in_z <= 2:
            return False
        factors = METRES_IN_UNIT["foot"], 1 / METRES_IN_UNIT["foot"]
        return any(rms(z + errors - z * factor) < rms(errors) / 10 for factor in factors)

    def summary(self) -> list[str]:
        errors, listed = self.errors_in(), len(self.names)
        if len(errors) == 0:
            return [f"None of the {listed:,} control points is on the terrain. Check their CRS."]
        if self.has_other_unit:
            return [
                "The control points' heights seem to be in another unit than the tiles', so "
                "no accuracy is given. Head their column z (ft) or z (m); or, if the tiles' "
                "heights are in feet and do not say so, add --set z_unit=foot."
            ]
        unit = (
            "m" if self.metres_in_z == 1 else f"the tiles' unit, the {unit_name(self.metres_in_z)}"
        )
        lines = [
            f"At {len(errors):,} of {listed:,} control points, the terrain has a vertical RMSE of "
            f"{rms(errors):.3f} and a mean error of {errors.mean():+.3f}, in {unit}."
        ]
        for cover, title in ((OPEN, "In the open (NVA)"), (VEGETATED, "Under vegetation (VVA)")):
            own = self.errors_in(cover)
            score = f"RMSE {rms(own):.3f} at {len(own):,} of them" if len(own) else "no point"
            few = f"; the ASPRS standard asks for {_FEWEST_POINTS}" * (len(own) < _FEWEST_POINTS)
            lines.append(f"{title}: {score}{few}.")
        return lines


def read_control(path: Path, columns: Sequence[str]) -> Cloud:
    """With the fields `name` and `cover`. The second is empty where the file does not say."""
    cloud = read_cloud(path, columns)
    typed = text.read_cells(path, columns) if is_table(path) else {}
    cells = {name: typed.get(name) or list(map(str, own)) for name, own in cloud.fields.items()}

    def among(headings: str) -> list[str]:
        return [found for each in headings.split() if (found := match_field(each, cells))]

    texts = [name for name, values in cloud.fields.items() if values.dtype.kind == "U"]
    naming = [*among(_NAME_COLUMNS), *(name for name in texts if name not in among(_COVER_COLUMNS))]
    names = cells[naming[0]] if naming else [""] * len(cloud)
    names = [name or str(number) for number, name in enumerate(names, 1)]
    covers = [_cover_in(name, r"nva|vva") for name in names]
    for column in reversed([name for name in among(_COVER_COLUMNS) if name in texts]):
        covers = [_cover_in(cell) or old for cell, old in zip(cells[column], covers, strict=True)]
    return replace(cloud, fields={"name": np.array(names, str), "cover": np.array(covers, str)})


def _cover_in(cell: str, among: str = ".*") -> str:
    """What a surveyor's word says, if it is also `among` those that count."""
    for cover, words in _COVER_WORDS.items():
        found = re.search(rf"(?<![a-z])({words})(?![a-z])", cell.lower())
        if found and re.fullmatch(among, found[0]):
            return cover
    return ""


def standing_control(folder: DeliveryFolder, given: Cloud | None) -> Cloud | None:
    """The surveyed points that were last given, so that every later report has them too."""
    note = folder.path / PRIVATE / "control"
    if given is not None:
        stated = {"crs": given.crs, "units": given.units, "_height_unit": given._height_unit}
        content = {"format_version": _FORMAT_VERSION, "xyz": given.xyz.tolist(), "stated": stated}
        write_text(note, json.dumps(content | {n: v.tolist() for n, v in given.fields.items()}))
    elif note.is_file():
        stored = json.loads(note.read_bytes())
        xyz = np.reshape(stored["xyz"], (-1, 3))
        unnamed = {"name": np.arange(1, len(xyz) + 1), "cover": [""] * len(xyz)}
        fields = {name: np.array(stored.get(name, own), str) for name, own in unnamed.items()}
        return Cloud(xyz, fields, **stored["stated"])
    return given


def check_control(folder: DeliveryFolder, tiles: dict[str, Facts], control: Cloud) -> ControlCheck:
    """The terrain is read bilinearly, between the centres of its pixels."""
    heights, weights = np.zeros((2, len(control)))  # sums over the four pixels around each point
    plants, pixels = np.zeros((2, len(control)))  # counts of those around it
    placed, metres_in_z = control.xyz.copy(), np.ones(len(control))
    for name, facts in tiles.items():
        with contextlib.suppress(OSError), open_raster(folder.raster("dtm", name)) as tiff:
            across, up = facts.scales
            if tiff.crs and tiff.crs.is_projected:  # `across` has a world map's stretch in it.
                across = tiff.crs.linear_units_factor[1]
            xyz = _converted(control, tiff.crs.wkt if tiff.crs else None, across, up)
            (left, _, _, top), side, size = tiff.bounds, tiff.res[0], [tiff.width, tiff.height]
            places = (xyz[:, :2] - [left, top]) / [side, -side] - 0.5
            numbers = np.flatnonzero(((places > -1) & (places < size)).all(axis=1))
            for number in numbers:
                placed[number], metres_in_z[number] = xyz[number], up
                for corner in np.floor(places[number]) + _CORNERS:
                    if (corner >= 0).all() and (corner < size).all():
                        z = float(tiff.read(1, window=Window(*corner, 1, 1))[0, 0])
                        weight = np.prod(1 - np.abs(places[number] - corner)) * (z != tiff.nodata)
                        heights[number] += weight * z
                        weights[number] += weight
            with open_raster(folder.raster("chm", name)) as canopy:
                for number in numbers:
                    around = _values_around(canopy, xyz[number, :2], _AROUND / facts.scales[0])
                    plants[number] += np.count_nonzero(around * up > _LEAST_CANOPY)
                    pixels[number] += len(around)
    covered = (weights >= 0.25) & np.isfinite(placed[:, 2])
    unit = float(next(iter(metres_in_z[covered]), 1))
    errors = (heights / np.where(covered, weights, np.nan) - placed[:, 2]) * metres_in_z / unit
    stated = control.fields["cover"]
    found = np.where(covered, np.where(plants > _LEAST_SHARE * pixels, VEGETATED, OPEN), "")
    covers, names = np.where(stated != "", stated, found), control.fields["name"].tolist()
    return ControlCheck(names, placed, errors, covers, int(np.count_nonzero(stated)), unit)


def _values_around(tiff: rasterio.DatasetReader, xy: np.ndarray, reach: float) -> np.ndarray:
    (row, column), count = tiff.index(*xy), round(reach / tiff.res[0])
    rows, columns = ((max(at - count, 0), max(at + count + 1, 1)) for at in (row, column))
    return tiff.read(1, window=(rows, columns), masked=True).compressed()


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


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
