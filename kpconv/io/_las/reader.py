"""Reads LAS points a chunk at a time."""

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import laspy
import lazrs
import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.io._added import decode_classes
from kpconv.io._las.crs import read_crs
from kpconv.io._las.extra_bytes import as_bytes, extra_fields

OUR_RECORDS = "kpconv"  # the user id of the record that names the predicted classes
_CHUNK_POINTS = 1_000_000
_VLR_HEADER_SIZE, _EVLR_HEADER_SIZE = 54, 60
_IMPORTING_PROCESS = os.getpid()


def laz_backend() -> laspy.LazBackend:
    """The parallel one hangs in a forked child, which has lost its threads."""
    forked = os.getpid() != _IMPORTING_PROCESS
    return laspy.LazBackend.Lazrs if forked else laspy.LazBackend.LazrsParallel


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (laspy.LaspyException, lazrs.LazrsError, ValueError, struct.error) as error:
        raise DataError(f"{path} is damaged, cut short or not a LAS file: {error}.") from None


def open_las(path: Path) -> laspy.LasReader:
    with _explained(path):
        _check_record_counts(path)
        reader = laspy.open(path, laz_backend=(laz_backend(), laspy.LazBackend.Lazrs))
    header = reader.header
    room = (path.stat().st_size - header.offset_to_point_data) // header.point_format.size
    if not header.are_points_compressed and header.point_count > room:
        reader.close()
        raise DataError(
            f"{path} is cut short: its header promises {header.point_count:,} points, "
            f"but it has room for {max(room, 0):,}."
        )
    return reader


def _check_record_counts(path: Path) -> None:
    """laspy would go on making empty records for as long as a damaged count says."""
    with path.open("rb") as stream:
        start, size = stream.read(247), path.stat().st_size
    if not start.startswith(b"LASF"):
        raise DataError(f"{path} is not a LAS file: it does not begin with 'LASF'.")
    points_start, vlrs = struct.unpack_from("<II", start, 96)
    evlrs_start, evlrs = struct.unpack_from("<QI", start, 235) if start[25] >= 4 else (0, 0)
    if not vlrs * _VLR_HEADER_SIZE <= points_start <= size or (
        evlrs and evlrs_start + evlrs * _EVLR_HEADER_SIZE > size
    ):
        raise DataError(f"{path} is cut short: its header promises more records than it holds.")


def point_chunks(reader: laspy.LasReader, path: Path) -> Iterator[laspy.ScaleAwarePointRecord]:
    promised = reader.header.point_count
    for first in range(0, max(promised, 1), _CHUNK_POINTS):
        wanted = min(_CHUNK_POINTS, promised - first)
        with _explained(path):
            points = reader.read_points(wanted)
        if len(points) < wanted:
            raise DataError(f"{path} is cut short: its header promises {promised:,} points.")
        yield points


def corners(path: Path) -> Cloud:
    with open_las(path) as reader:
        units = read_crs(reader.header, str(path))[1]
        return Cloud(np.array([reader.header.mins, reader.header.maxs]), units=units)


def read(path: Path, columns: Sequence[str]) -> Iterator[Cloud]:
    with open_las(path) as reader:
        header = reader.header
        crs, units = read_crs(header, str(path))
        standard = list(header.point_format.standard_dimension_names)[3:]
        extras = extra_fields(header)
        notes = [record.record_data for record in header.vlrs if record.user_id == OUR_RECORDS]
        for points in point_chunks(reader, path):
            fields = {name: np.array(points[name]) for name in standard}
            fields |= {extra.name: extra.values_in(as_bytes(points.array)) for extra in extras}
            xyz = np.stack([points.array[axis] for axis in "XYZ"], axis=1) * header.scales
            xyz += header.offsets
            yield Cloud(
                xyz,
                fields,
                name=str(path),
                crs=crs,
                units=units,
                las_codes=True,
                predicted_fields=tuple(extra.name for extra in extras if extra.is_ours),
                predicted_classes=decode_classes(b"".join(notes)),
            )
