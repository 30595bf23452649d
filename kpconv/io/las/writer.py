"""Writes LAS: a copy of a user's file with fields added, or a new file from a cloud."""

import copy as copying
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
import pyproj

from kpconv.cloud import Cloud, match_field
from kpconv.errors import DataError
from kpconv.io.additions import Additions, encode_classes
from kpconv.io.columns import flat_fields
from kpconv.io.las.extra_bytes import (
    ExtraField,
    as_bytes,
    extra_fields,
    set_extra_fields,
    standard_size,
)
from kpconv.io.las.reader import OUR_RECORDS, laz_backend, open_las, point_chunks

_log = logging.getLogger(__name__)

_WAVEFORM_DATA = ("LASF_Spec", 65535)
_LONGEST_RECORD = 65535
_FINEST_SCALE = 1e-7


def check_into(source: Path, field: str, codes: np.ndarray) -> None:
    """A code must never wrap around in a field that is too small for it."""
    with open_las(source) as reader:
        header = reader.header
    dimensions = {
        dimension.name: dimension for dimension in header.point_format.standard_dimensions
    }
    name = match_field(field, dimensions)
    if name is not None and not _fits(codes, dimensions[name]):
        raise DataError(
            f"{source} has point format {header.point_format.id}, whose {name} holds "
            f"{dimensions[name].min} to {dimensions[name].max}, but the model's codes run from "
            f"{codes.min()} to {codes.max()}. Convert it to LAS 1.4, or do without --into."
        )
    if name is None and match_field(field, [extra.name for extra in extra_fields(header)]):
        raise DataError(
            f"{source}: --into takes a standard LAS field or a new name, not {field!r}."
        )


def copy(
    source: Path, columns: Sequence[str], stream: BinaryIO, additions: Additions, suffix: str
) -> None:
    with open_las(source) as reader:
        kept = [field for field in extra_fields(reader.header) if not field.is_ours]
        standard = list(reader.header.point_format.standard_dimension_names)
        names = additions.names_beside([*standard, *(field.name for field in kept)], str(source))
        into = match_field(additions.into, standard) if additions.into else None
        added = additions.changes({into: np.empty(0, np.uint8)} if into else {}, names, slice(0, 0))
        added.pop(into or "", None)
        header = _plain_header(reader.header, source)
        set_extra_fields(
            header, kept + [ExtraField.new(n, v.dtype, True) for n, v in added.items()]
        )

        with _open_writer(stream, header, suffix, additions.classes) as writer:
            rows = slice(0, 0)
            for points in point_chunks(reader, source):
                rows = slice(rows.stop, rows.stop + len(points))
                changes = additions.changes(
                    {into: np.array(points[into])} if into else {}, names, rows
                )
                if into is not None:
                    points[into] = changes.pop(into)
                records = as_bytes(points.array)
                parts = [records[:, : standard_size(header)], *(f.bytes_in(records) for f in kept)]
                writer.write_points(_joined([*parts, *map(as_bytes, changes.values())], header))
            if header.evlrs:
                writer.write_evlrs(header.evlrs)


def write(stream: BinaryIO, cloud: Cloud, suffix: str) -> None:
    if not np.isfinite(cloud.xyz).all():
        raise DataError(f"{cloud.name} has coordinates that are not finite; LAS cannot hold them.")
    header = _new_header(cloud)
    points = laspy.PackedPointRecord.zeros(len(cloud), header.point_format)
    for axis, name in enumerate("XYZ"):
        points[name] = np.round((cloud.xyz[:, axis] - header.offsets[axis]) / header.scales[axis])
    points["return_number"] = points["number_of_returns"] = np.ones(len(cloud), np.uint8)

    extras = flat_fields(cloud)
    for dimension in list(header.point_format.standard_dimensions)[3:]:
        found = match_field(dimension.name, extras)
        if found is None:
            continue
        if _fits(extras[found], dimension):
            points[dimension.name] = extras.pop(found).astype(
                np.asarray(points[dimension.name]).dtype
            )
        elif found == dimension.name:
            _log.warning(
                "The values of %r do not fit LAS's field; they are in %r.", found, found + "_"
            )
            extras[found + "_"] = extras.pop(found)
    set_extra_fields(
        header,
        [ExtraField.new(n, v.dtype, n in cloud.predicted_fields) for n, v in extras.items()],
    )
    with _open_writer(stream, header, suffix, cloud.predicted_classes) as writer:
        writer.write_points(_joined(list(map(as_bytes, [points.array, *extras.values()])), header))


def _open_writer(
    stream: BinaryIO, header: laspy.LasHeader, suffix: str, classes: dict[str, list[int]]
) -> laspy.LasWriter:
    note = encode_classes(classes).encode() if classes else b""
    for start in range(0, len(note), _LONGEST_RECORD):
        piece = note[start : start + _LONGEST_RECORD]
        header.vlrs.append(laspy.VLR(OUR_RECORDS, 1, "Classes of preds, as JSON", piece))
    return laspy.LasWriter(
        stream, header, suffix == ".laz", laz_backend(), closefd=False, encoding_errors="replace"
    )


def _joined(parts: list[np.ndarray], header: laspy.LasHeader) -> laspy.PackedPointRecord:
    records = np.concatenate(parts, axis=1).reshape(-1).view(header.point_format.dtype())
    return laspy.PackedPointRecord(records, header.point_format)


def _plain_header(original: laspy.LasHeader, source: Path) -> laspy.LasHeader:
    """A copy without what points at byte positions, which change: COPC's index and waveforms."""
    header = copying.deepcopy(original)
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [
            record
            for record in records
            if record.user_id not in ("copc", OUR_RECORDS)
            and (record.user_id, record.record_id) != _WAVEFORM_DATA
        ]
    encoding = header.global_encoding
    if (
        header.start_of_waveform_data_packet_record
        or encoding.waveform_data_packets_internal
        or encoding.waveform_data_packets_external
    ):
        _log.warning("%s has waveform packets, which the output does not carry.", source)
        header.start_of_waveform_data_packet_record = 0
        encoding.waveform_data_packets_internal = encoding.waveform_data_packets_external = False
    if header.version.minor == 0:
        header.version = laspy.header.Version(1, 1)  # The same layout; laspy cannot write 1.0.
    return header


def _new_header(cloud: Cloud) -> laspy.LasHeader:
    header = laspy.LasHeader(version="1.4", point_format=6 if cloud.find("red") is None else 7)
    header.generating_software = "kpconv"
    header.global_encoding.wkt = True
    if cloud.crs is not None:
        header.add_crs(pyproj.CRS(cloud.crs))
    if len(cloud):
        header.offsets = np.floor(cloud.xyz.min(axis=0))
        span = max((cloud.xyz.max(axis=0) - header.offsets).max(), 1)
        header.scales = np.full(3, max(10.0 ** math.ceil(math.log10(span / 2e9)), _FINEST_SCALE))
    return header


def _fits(values: np.ndarray, dimension: laspy.DimensionInfo) -> bool:
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return True
    whole = values == np.round(values)
    return bool((whole & (values >= dimension.min) & (values <= dimension.max)).all())
