"""The coordinate system that a LAS file states, and the units of its axes."""

import contextlib
import functools
import math
import struct
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyproj

from kpconv.io.las.container import Container, Record
from kpconv.progress import warn_once

Units = tuple[float, float, float]

_PROJECTION, _WKT_NUMBERS = b"LASF_Projection", (2112, 4224)
_KEYS, _DOUBLES, _TEXT = 34735, 34736, 34737
_USES_WKT = 0x10  # a bit of the header's encoding
_MODEL_KEY, _GEOGRAPHIC_KEY, _PROJECTED_KEY, _UNIT_KEY = 1024, 2048, 3072, 3076
_VERTICAL_KEY, _VERTICAL_UNIT_KEY = 4096, 4099
_METRES_IN_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG code


def read_crs(container: Container, path: Path) -> tuple[str | None, Units | None]:
    """The CRS as WKT, and the metres in a unit of each axis, as `Cloud` holds them."""
    found = {r.number: r.content for r in container.records[::-1] if _is_crs(r)}
    wkts = [found[n].strip(b"\0 \n").decode(errors="replace") for n in _WKT_NUMBERS if n in found]
    geotiff = [found.get(number, b"") for number in (_KEYS, _DOUBLES, _TEXT)]
    crs, units = _understand(next(filter(None, wkts), ""), *geotiff)
    if units is None and (any(wkts) or len(geotiff[0]) > 8):
        warn_once(f"{path}: its coordinate system cannot be understood, and gives no unit.")
    return crs, units


def _is_crs(record: Record) -> bool:
    return record.kind[0] in (_PROJECTION, b"liblas")


@functools.lru_cache(16)  # A folder's files have one system, and parsing it is slow.
def _understand(
    wkt: str, directory: bytes, doubles: bytes, text: bytes
) -> tuple[str | None, Units | None]:
    table = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:]
    table = table[table[:, 0] != 0]  # Writers pad it with empty keys.
    keys, crs = {key: value for key, place, _, value in table.tolist() if place == 0}, None
    with contextlib.suppress(pyproj.exceptions.CRSError):
        crs = pyproj.CRS.from_wkt(wkt)
    horizontal = _METRES_IN_UNIT.get(keys.get(_UNIT_KEY, 0))
    vertical = _METRES_IN_UNIT.get(keys.get(_VERTICAL_UNIT_KEY, 0))
    if crs is None and len(table):
        crs = _from_geotiff(table, keys, doubles, text)
    for axis in crs.axis_info if crs else []:
        if axis.direction == "up":
            vertical = axis.unit_conversion_factor if wkt or not vertical else vertical
        elif crs and crs.is_geographic:
            horizontal = math.nan
        else:
            horizontal = axis.unit_conversion_factor if wkt or not horizontal else horizontal
    units = None if horizontal is None else (horizontal, horizontal, vertical or horizontal)
    return crs.to_wkt() if crs else None, units


def _from_geotiff(
    table: np.ndarray, keys: dict[int, int], doubles: bytes, text: bytes
) -> pyproj.CRS | None:
    """A plain EPSG code is looked up. GDAL reads the rest, from a TIFF of one pixel."""
    with contextlib.suppress(pyproj.exceptions.CRSError):
        code = keys.get(_GEOGRAPHIC_KEY if keys.get(_MODEL_KEY) == 2 else _PROJECTED_KEY, 0)
        crs = pyproj.CRS.from_epsg(code)
        own = crs.axis_info[0].unit_conversion_factor
        units = [_METRES_IN_UNIT.get(keys.get(k, 0), own) for k in (_UNIT_KEY, _VERTICAL_UNIT_KEY)]
        if _VERTICAL_KEY not in keys and np.allclose(units, own, rtol=1e-9):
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
    header["encoding"] |= _USES_WKT
    if crs is None:
        return replace(container, header=header)
    vlrs, evlrs = (
        [r for r in part if not _is_crs(r)] for part in (container.vlrs, container.evlrs)
    )
    system = pyproj.CRS(crs)
    try:
        wkt = system.to_wkt("WKT1_GDAL")
    except pyproj.exceptions.CRSError:  # Only the second can state it.
        wkt = system.to_wkt()
    record = Record(_PROJECTION, _WKT_NUMBERS[0], b"OGC WKT", wkt.encode() + b"\0")
    return replace(container, header=header, vlrs=[*vlrs, record], evlrs=evlrs)
