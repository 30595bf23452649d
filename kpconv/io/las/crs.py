"""The coordinate system that a LAS header states, and the units of its axes."""

import logging
import math

import laspy
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr

_log = logging.getLogger(__name__)

_MODEL_TYPE_KEY, _HORIZONTAL_UNIT_KEY, _VERTICAL_CRS_KEY, _VERTICAL_UNIT_KEY = (
    1024,
    3076,
    4096,
    4099,
)
_PROJECTED = 1
_METRES_IN_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG code


def read_crs(
    header: laspy.LasHeader, name: str
) -> tuple[str | None, tuple[float, float, float] | None]:
    """The CRS as WKT, and the metres in a unit of each axis, as `Cloud` holds them."""
    try:
        crs = header.parse_crs()
    except pyproj.exceptions.CRSError:
        _log.warning("%s: its coordinate system cannot be understood, and gives no unit.", name)
        crs = None
    keys = {
        key.id: key.value_offset
        for record in header.vlrs
        if isinstance(record, GeoKeyDirectoryVlr)
        for key in record.geo_keys
    }
    if crs is not None and crs.is_geographic and keys.get(_MODEL_TYPE_KEY) == _PROJECTED:
        crs = None  # A projection with no EPSG code: laspy gives the system that it is based on.

    horizontal = _METRES_IN_UNIT.get(keys.get(_HORIZONTAL_UNIT_KEY, 0))
    vertical = _METRES_IN_UNIT.get(keys.get(_VERTICAL_UNIT_KEY, 0)) or _vertical_unit(keys)
    for axis in crs.axis_info if crs else []:
        if axis.direction == "up":
            vertical = axis.unit_conversion_factor
        else:
            horizontal = math.nan if crs.is_geographic else axis.unit_conversion_factor
    wkt = crs.to_wkt() if crs else None
    return wkt, None if horizontal is None else (horizontal, horizontal, vertical or horizontal)


def _vertical_unit(keys: dict[int, int]) -> float | None:
    if _VERTICAL_CRS_KEY not in keys:
        return None
    try:
        crs = pyproj.CRS.from_epsg(keys[_VERTICAL_CRS_KEY])
    except pyproj.exceptions.CRSError:
        return None
    return crs.axis_info[0].unit_conversion_factor if crs.is_vertical else None
