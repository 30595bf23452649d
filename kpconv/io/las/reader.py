"""Reads LAS points a chunk at a time."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import laspy
import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.io.additions import decode_classes
from kpconv.io.files import explaining_damage
from kpconv.io.las.crs import read_crs
from kpconv.io.las.extra_bytes import as_bytes, extra_fields
from kpconv.io.las.integrity import check_point_count, check_record_counts

OUR_RECORDS = "kpconv"  # the user id of the record that names the predicted classes
_CHUNK_POINTS = 1_000_000
_IMPORTING_PROCESS = os.getpid()


def laz_backend() -> laspy.LazBackend:
    """The parallel one hangs in a forked child, which has lost its threads."""
    forked = os.getpid() != _IMPORTING_PROCESS
    return laspy.LazBackend.Lazrs if forked else laspy.LazBackend.LazrsParallel


def open_las(path: Path) -> laspy.LasReader:
    with explaining_damage(path, "LAS"), contextlib.ExitStack() as on_failure:
        check_record_counts(path)
        reader = on_failure.enter_context(laspy.open(path))
        in_parallel = check_point_count(path, reader.header)
        reader.laz_backend = laz_backend() if in_parallel else laspy.LazBackend.Lazrs
        on_failure.pop_all()
    return reader


def point_chunks(reader: laspy.LasReader, path: Path) -> Iterator[laspy.ScaleAwarePointRecord]:
    promised = reader.header.point_count
    for first in range(0, max(promised, 1), _CHUNK_POINTS):
        wanted = min(_CHUNK_POINTS, promised - first)
        with explaining_damage(path, "LAS"):
            points = reader.read_points(wanted)
        if len(points) < wanted:
            raise DataError(f"{path} is cut short: its header promises {promised:,} points.")
        yield points


def extent(path: Path) -> tuple[Cloud, int] | None:
    """None if the writer left the header's box empty."""
    with open_las(path) as reader:
        header = reader.header
    corners = Cloud(np.array([header.mins, header.maxs]), units=read_crs(header, str(path))[1])
    return (corners, header.point_count) if (header.mins < header.maxs)[:2].all() else None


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
