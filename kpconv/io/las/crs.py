"""The coordinate system that a LAS file states, and the units of its axes."""

import contextlib
import functools
import struct
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyproj

from kpconv.crs import Units, as_written, horizontal_system, in_units, parse, units_of
from kpconv.io.las.container import Container, Record
from kpconv.progress import warn_once

_PROJECTION, _WKT_NUMBERS = b"LASF_Projection", (2112, 4224)
_KEYS, _DOUBLES, _TEXT = 34735, 34736, 34737
USES_WKT = 0x10  # a bit of the header's encoding
_MODEL_KEY, _GEOGRAPHIC_KEY, _PROJECTED_KEY, _UNIT_KEY = 1024, 2048, 3072, 3076
_PROJECTION_METHOD_KEY, _VERTICAL_KEY, _VERTICAL_UNIT_KEY = 3075, 4096, 4099
_METRES_IN_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG code


class StatedCrs(NamedTuple):
    """As `Cloud` holds them."""

    crs: str | None = None  # as WKT
    units: Units | None = None
    height_unit: float | None = None  # if that is all that is stated


def read_crs(container: Container, path: Path) -> StatedCrs:
    """A file may have both WKT and GeoTIFF keys. A bit of its header says which of them holds."""
    found = {r.number: r.content for r in container.records[::-1] if _is_crs(r)}
    wkts = [found[n].strip(b"\0 \n").decode(errors="replace") for n in _WKT_NUMBERS if n in found]
    geotiff = [found.get(number, b"") for number in (_KEYS, _DOUBLES, _TEXT)]
    by_wkt, by_keys = _from_wkt(next(filter(None, wkts), "")), _from_keys(*geotiff)
    uses_wkt = bool(container["encoding"] & USES_WKT)
    chosen, other = (by_wkt, by_keys) if uses_wkt else (by_keys, by_wkt)
    if chosen.crs is None and (other.crs or not any(chosen)):
        chosen = other
    elif other.crs and horizontal_system(other.crs) != horizontal_system(chosen.crs):
        warn_once(
            f"{path}: its WKT and its GeoTIFF keys disagree on the coordinate system. As its "
            f"header asks, {'the WKT is' if uses_wkt else 'the keys are'} used."
        )
    elif other.crs and _states_heights(other) and not _states_heights(chosen):
        chosen = other  # They agree, and it says more.
    if not any(chosen) and (any(wkts) or len(geotiff[0]) > 8):
        warn_once(f"{path}: its coordinate system cannot be understood, and gives no unit.")
    return chosen


def _is_crs(record: Record) -> bool:
    return record.kind[0] in (_PROJECTION, b"liblas")


def _states_heights(stated: StatedCrs) -> bool:
    return (system := parse(stated.crs)) is not None and len(system.axis_info) > 2


@functools.lru_cache(16)  # A folder's files have one system, and parsing it is slow.
def _from_wkt(wkt: str) -> StatedCrs:
    try:
        system = pyproj.CRS.from_wkt(wkt)
    except pyproj.exceptions.CRSError:
        return StatedCrs()
    if (units := units_of(wkt)) is None:
        return StatedCrs(
            height_unit=next((a.unit_conversion_factor for a in system.axis_info), None)
        )
    return StatedCrs(in_units(system.to_wkt(), units), units)


@functools.lru_cache(16)
def _from_keys(directory: bytes, doubles: bytes, text: bytes) -> StatedCrs:
    """A key that gives a unit beats the unit of an EPSG code."""
    table = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:]
    table = table[table[:, 0] != 0]  # Writers pad it with empty keys.
    keys = {key: value for key, place, _, value in table.tolist() if place == 0}
    across = _METRES_IN_UNIT.get(keys.get(_UNIT_KEY, 0))
    up = _METRES_IN_UNIT.get(keys.get(_VERTICAL_UNIT_KEY, 0))
    system = _from_geotiff(table, keys, doubles, text) if len(table) else None
    crs = system.to_wkt() if system else None
    if system and (own := units_of(crs)):
        across = own[0] if system.is_geographic else across or own[0]
        up = up or (own[2] if len(system.axis_info) > 2 else None)
    if across is None:
        return StatedCrs(height_unit=up)
    units = across, across, up or across
    return StatedCrs(in_units(crs, units), units)


def _from_geotiff(
    table: np.ndarray, keys: dict[int, int], doubles: bytes, text: bytes
) -> pyproj.CRS | None:
    """A plain EPSG code is looked up. GDAL reads the rest, from a TIFF of one pixel."""
    with contextlib.suppress(pyproj.exceptions.CRSError):
        code = keys.get(_GEOGRAPHIC_KEY if keys.get(_MODEL_KEY) == 2 else _PROJECTED_KEY, 0)
        crs = pyproj.CRS.from_epsg(code)
        own = crs.axis_info[0].unit_conversion_factor
        units = [_METRES_IN_UNIT.get(keys.get(k, 0), own) for k in (_UNIT_KEY, _VERTICAL_UNIT_KEY)]
        is_plain = _VERTICAL_KEY not in keys and _PROJECTION_METHOD_KEY not in keys
        if is_plain and np.allclose(units, own, rtol=1e-9):
            return crs
    import rasterio

    directory = np.vstack([[1, 1, 0, len(table)], table]).astype("<u2").tobytes()
    # Each tag has its number, its type, the size of a value, and its values.
    tags = [(n, 3, 2, struct.pack("<H", v)) for n, v in ((256, 1), (257, 1), (258, 8), (273, 0))]
    tags += [(279, 3, 2, b"\1\0"), (_KEYS, 3, 2, directory), (_DOUBLES, 12, 8, doubles)]
    tags += [(_TEXT, 2, 1, text.replace(b"\0", b"|") + b"\0")]
    tags = [tag for tag in tags if len(tag[3]) >= tag[2]]
    front, values = b"II*\0" + struct.pack("<IH", 8, len(tags)), b""
    for number, kind, size, content in tags:
        place = struct.pack("<I", 14 + 12 * len(tags) + len(values))
        front += struct.pack(
            "<HHI4s", number, kind, len(content) // size, (content, place)[len(content) > 4]
        )
        values += content
    with (
        contextlib.suppress(rasterio.errors.RasterioError, ValueError, pyproj.exceptions.CRSError),
        warnings.catch_warnings(action="ignore"),
        rasterio.Env(GTIFF_REPORT_COMPD_CS=True),
        rasterio.MemoryFile(front + bytes(4) + values) as file,
        file.open() as tiff,
    ):
        return pyproj.CRS.from_wkt(tiff.crs.to_wkt()) if tiff.crs else None
    return None


def with_wkt(container: Container, crs: str | None) -> Container:
    """A copy whose one statement of its CRS is WKT, in the first version, as LAS 1.4 asks."""
    header = container.header.copy()
    header["encoding"] |= USES_WKT
    vlrs, evlrs = (
        [r for r in part if not _is_crs(r)] for part in (container.vlrs, container.evlrs)
    )
    if (wkt := as_written(crs)) is None:
        return replace(container, header=header, vlrs=vlrs, evlrs=evlrs)
    record = Record(_PROJECTION, _WKT_NUMBERS[0], b"OGC WKT", wkt.encode() + b"\0")
    return replace(container, header=header, vlrs=[*vlrs, record], evlrs=evlrs)
