"""Coordinate systems, made to agree with the units that coordinates are read in.

A file may name a system in metres and give its coordinates in feet. Programs then differ on which
to believe, and a GeoTIFF keeps only the name. So every output states a system from `in_units`.
"""

import contextlib
import functools
import math
import re
from typing import Any

import pyproj
from pyproj.database import query_crs_info

from kpconv.specs import METRES_IN_UNIT

Units = tuple[float, float, float]  # the metres in a unit of x, y and z; NaN for degrees
_Definition = dict[str, Any]  # PROJJSON

_EPSG_UNITS = {
    "metre": ("metre", 9001),
    "foot": ("foot", 9002),
    "us_survey_foot": ("US survey foot", 9003),
    "centimetre": ("centimetre", 1033),
    "millimetre": ("millimetre", 1025),
}
_UNKNOWN_HEIGHTS = 'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'


@functools.lru_cache(16)
def parse(crs: str | None) -> pyproj.CRS | None:
    try:
        return pyproj.CRS(crs) if crs else None
    except pyproj.exceptions.CRSError:
        return None


def units_of(crs: str | None) -> Units | None:
    """A height with no unit takes the horizontal one, or metres beside degrees."""
    if (system := parse(crs)) is None or len(system.axis_info) < 2:
        return None
    factors = [axis.unit_conversion_factor for axis in system.axis_info]
    across = math.nan if system.is_geographic else factors[0]
    return across, across, factors[2] if len(factors) > 2 else across


def unit_name(metres: float) -> str:
    names = (name for key, (name, _) in _EPSG_UNITS.items() if _same(METRES_IN_UNIT[key], metres))
    return next(names, f"{metres:g} m")


@functools.lru_cache(16)
def horizontal_part(crs: str | None) -> str | None:
    return None if (system := parse(crs)) is None else _parts(system)[0].to_wkt()


@functools.lru_cache(16)
def horizontal_system(crs: str | None) -> int | str | None:
    """The same for two spellings of one system."""
    system = parse(crs)
    return None if system is None else system.to_2d().to_epsg() or system.to_2d().name


@functools.lru_cache(16)
def in_units(crs: str | None, units: Units | None) -> str | None:
    """The same system with its axes in `units`, under an EPSG code only if that code means it.

    None if it cannot have such units: the coordinates are then not in that system.
    """
    system = parse(crs)
    if system is None or units is None or system.is_geocentric or len(system.axis_info) < 2:
        return crs
    across, _, up = units
    if system.is_geographic != math.isnan(across):
        return None
    horizontal, vertical = before = _parts(system)
    if not system.is_geographic:
        horizontal = _with_unit(horizontal, across)
    is_implied = math.isnan(up) or _same(up, 1 if system.is_geographic else across)
    if vertical is not None and vertical.datum is not None and vertical.datum.name == "unknown":
        vertical = None  # It only gave the unit.
    if vertical is not None or not is_implied:
        vertical = _with_unit(vertical or pyproj.CRS(_UNKNOWN_HEIGHTS), 1 if math.isnan(up) else up)
    has_own_heights = len(system.axis_info) > 2 and not system.is_compound
    if has_own_heights and _same(system.axis_info[2].unit_conversion_factor, up):
        vertical = None
    if horizontal is before[0] and vertical is before[1]:
        return crs
    if vertical is None:
        return horizontal.to_wkt()
    name = f"{horizontal.name} + {vertical.name}"
    return pyproj.crs.CompoundCRS(name, [horizontal, vertical]).to_wkt()


@functools.lru_cache(16)
def as_written(crs: str | None) -> str | None:
    """WKT in its first version, which LAS asks for, if that can state the system.

    GDAL writes heights into a GeoTIFF as metres on no datum, unless both have their EPSG codes.
    """
    if (system := parse(crs)) is None:
        return None
    try:
        wkt = system.to_wkt("WKT1_GDAL")
    except pyproj.exceptions.CRSError:
        return system.to_wkt()

    def coded(found: re.Match[str]) -> str:
        codes = dict(_EPSG_UNITS.values())
        if found[1] == "VERT_DATUM":
            with contextlib.suppress(pyproj.exceptions.CRSError, KeyError):
                datum = pyproj.crs.Datum.from_name(found[2], "EPSG").to_json_dict()
                codes = {datum["name"]: datum["id"]["code"]}
        authority = f',AUTHORITY["EPSG","{codes[found[2]]}"]' if found[2] in codes else ""
        return f"{found[0][:-1]}{authority}]"

    front, tag, heights = wkt.partition("VERT_CS[")
    return front + tag + re.sub(r'(VERT_DATUM|UNIT)\["([^"]*)",[\d.]+\]', coded, heights)


def _parts(system: pyproj.CRS) -> tuple[pyproj.CRS, pyproj.CRS | None]:
    if system.is_compound and len(parts := system.sub_crs_list) > 1:
        return parts[0], parts[1]
    return (system.to_2d() if len(system.axis_info) > 2 else system), None


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-7)  # The two feet differ by 2e-6.


def _with_unit(system: pyproj.CRS, metres: float) -> pyproj.CRS:
    """Of a horizontal or a vertical system. It is returned itself if it is right already."""
    whole = system.to_json_dict()
    definition = whole.get("source_crs", whole)  # A system with a datum shift wraps the plain one.
    has_unit = _same(system.axis_info[0].unit_conversion_factor, metres)
    if has_unit and not _contradicts_its_code(definition):
        return system
    unit = {"type": "LinearUnit", "name": unit_name(metres), "conversion_factor": metres}
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = unit
    for part in (definition, definition["coordinate_system"]):
        part.pop("id", None)
        part.pop("ids", None)
    definition["name"] += f" in {unit['name']}"  # GDAL finds a code by its name, too.
    return _registered(pyproj.CRS(definition)) or pyproj.CRS(whole)


def _contradicts_its_code(definition: _Definition) -> bool:
    code = definition.get("id", {})
    named = parse(f"{code['authority']}:{code['code']}") if code else None
    return named is not None and not _is_alike(pyproj.CRS(definition), named)


def _is_alike(system: pyproj.CRS, named: pyproj.CRS) -> bool:
    """Whether a place has the same coordinates in both. Their names and axis order may differ."""
    if not _same(*(each.axis_info[0].unit_conversion_factor for each in (system, named))):
        return False
    if not (system.is_projected and named.is_projected and named.area_of_use):
        return True
    west, south, east, north = named.area_of_use.bounds
    try:
        gaps = [
            math.dist(pyproj.Proj(system)(*corner), pyproj.Proj(named)(*corner))
            for corner in ((west, south), (east, north))
        ]
    except pyproj.exceptions.ProjError:
        return True
    return not max(gaps) > 0.05


@functools.cache
def _vertical_systems() -> list[pyproj.CRS]:
    entries = query_crs_info("EPSG", pyproj.enums.PJType.VERTICAL_CRS)
    return [pyproj.CRS.from_epsg(entry.code) for entry in entries]


def _registered(system: pyproj.CRS) -> pyproj.CRS | None:
    """EPSG's own entry for a system, which many have in both metres and feet."""
    if system.is_projected:
        matches = system.list_authority("EPSG", min_confidence=50)
        candidates = [pyproj.CRS.from_epsg(match.code) for match in matches]
    else:
        candidates = _vertical_systems() if system.is_vertical else []
    for named in candidates:
        is_same_datum = named.datum is not None and named.datum == system.datum
        is_same_way_up = not system.is_vertical or _direction(named) == _direction(system)
        if is_same_datum and is_same_way_up and _is_alike(system, named):
            return named
    return None


def _direction(system: pyproj.CRS) -> str:
    return system.axis_info[0].direction
