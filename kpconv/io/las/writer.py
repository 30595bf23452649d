"""Writes LAS: a copy of a user's file with fields added, or a new file from a cloud."""

import contextlib
import datetime
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.crs import in_units
from kpconv.errors import DataError
from kpconv.io.additions import Additions, encode_classes
from kpconv.io.columns import flat_fields
from kpconv.io.las.container import HEADER, LONGEST_VLR, STANDARD_TIME, Container, Record
from kpconv.io.las.crs import USES_WKT, read_crs, with_wkt
from kpconv.io.las.extra_bytes import (
    ExtraField,
    as_bytes,
    as_fractions,
    extra_fields,
    with_extra_fields,
)
from kpconv.io.las.points import open_las, write_las
from kpconv.io.las.reader import CLASSES, OVERWRITTEN, note
from kpconv.progress import warn_once
from kpconv.runtime import one_ahead

_log = logging.getLogger(__name__)

_EXTERNAL_WAVEFORMS = 0b100  # a bit of the header's encoding
_SECONDS_IN_A_WEEK = 604_800
_NEWER_FORMATS = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
_FINEST_SCALE, _DEGREES_IN_A_STEP = 1e-7, 0.006
_KEY_POINT, _OVERLAP = 8, 12  # codes of the point formats 0 to 5
_COLORS = ("red", "green", "blue")


def check_into(source: Path, field: str, codes: np.ndarray) -> None:
    """A code must never wrap around in a field that is too small for it."""
    container = open_las(source).container
    dimensions = {each.name: each for each in container.point_format.standard_dimensions}
    name = match_field(field, dimensions)
    if name is not None and not _fits(codes, dimensions[name]):
        raise DataError(
            f"{source} has point format {container.point_format.id}, whose {name} holds "
            f"{dimensions[name].min} to {dimensions[name].max}, but the model's codes run from "
            f"{codes.min()} to {codes.max()}. Convert it to LAS 1.4, or do without --into."
        )
    own = [extra.name for extra in extra_fields(container, source) if not extra.is_ours]
    if name is None and match_field(field, own):
        raise DataError(
            f"{source}: --into takes a standard LAS field or a new name, not {field!r}."
        )


def copy(
    source: Path, columns: Sequence[str], stream: BinaryIO, additions: Additions, suffix: str
) -> None:
    file = open_las(source)
    old, new = file.container, _without_places(file.container)
    if additions.as_las_1_4:
        new = _as_version_1_4(new)
        # A system that we cannot understand is passed on as it is.
        new = with_wkt(new, additions.crs) if additions.crs or read_crs(old, source).crs else new
    renewed = additions.fields(slice(0, 0)) if additions.renews else None
    kept = [
        field
        for field in extra_fields(old, source)
        if not (field.is_ours if renewed is None else match_field(field.name, renewed))
    ]
    standard = list(new.point_format.standard_dimension_names)
    names = additions.names_beside([*standard, *(field.name for field in kept)], str(source))
    into = match_field(additions.into, standard) if additions.into else None
    editable = ["withheld", into] if into else ["withheld"]
    empty = dict.fromkeys(editable, np.empty(0, np.uint8))
    added = {
        n: v for n, v in additions.changes(empty, names, slice(0, 0)).items() if n not in empty
    }
    fractions = {names[name] for name in additions.fractions if name in names}
    ours = [
        ExtraField.of_fractions(n) if n in fractions else ExtraField.new(n, v.dtype, True)
        for n, v in added.items()
    ]
    new = with_extra_fields(new, kept + ours)
    overwritten = set(additions.overwritten(standard, note(old, OVERWRITTEN).split()))
    if added and new["minor"] < 4 and into is None:
        warn_once(
            "In a file older than LAS 1.4, PDAL shows the added fields only with its option "
            "use_eb_vlr. To have the classes where every program looks, predict with --into "
            f"classification{', and apply the edits to that file' if additions.by_hand else ''}."
        )

    def chunks() -> Iterator[np.ndarray]:
        rows, is_legacy = slice(0, 0), old.point_format.id in _NEWER_FORMATS
        for points in file.chunks():
            rows, converted = slice(rows.stop, rows.stop + len(points)), _convert(points, old, new)
            fields = new.standard_fields(converted)
            before = {name: np.array(fields[name]) for name in editable}
            changes = additions.changes(before, names, rows)
            for name in before.keys() & changes.keys():
                fields[name] = changes.pop(name)
            if into == "classification":
                is_changed = before[into] != np.asarray(fields[into])
                _flag_old_codes(fields, np.where(is_changed, before[into], 0), is_legacy)
            changes |= {name: as_fractions(changes[name]) for name in fractions}
            own = [converted[:, : new.point_format.size], *(f.bytes_in(points) for f in kept)]
            yield _side_by_side([*own, *map(as_bytes, changes.values())])

    # The next chunk is made while this one is compressed.
    with contextlib.closing(one_ahead(chunks())) as ready:
        write_las(stream, _with_notes(new, additions.classes, overwritten), ready, suffix == ".laz")


def write(stream: BinaryIO, cloud: Cloud, suffix: str) -> None:
    if not np.isfinite(cloud.xyz).all():
        raise DataError(f"{cloud.name} has coordinates that are not finite; LAS cannot hold them.")
    container = _new_container(cloud)
    header, point_format = container.header, container.point_format
    points = laspy.PackedPointRecord.zeros(len(cloud), point_format)
    for name, steps in zip(
        "XYZ", ((cloud.xyz - header["offsets"]) / header["scales"]).T, strict=True
    ):
        points[name] = np.round(steps)
    points["return_number"] = points["number_of_returns"] = np.ones(len(cloud), np.uint8)

    extras, overwritten = flat_fields(cloud), set()
    colors = list(filter(None, (match_field(color, extras) for color in _COLORS)))
    if not cloud.las_codes and all(_fits_a_byte(extras[name]) for name in colors):
        extras |= {name: extras[name].astype(np.uint16) * 256 for name in colors}  # as LAS asks
    for dimension in list(point_format.standard_dimensions)[3:]:
        found = match_field(dimension.name, extras)
        if found is None:
            continue
        if _fits(extras[found], dimension):
            dtype = np.asarray(points[dimension.name]).dtype
            points[dimension.name] = extras.pop(found).astype(dtype)
            overwritten |= {dimension.name} if found in cloud._overwritten else set()
        elif found == dimension.name:
            _log.warning(
                "The values of %r do not fit LAS's field; they are in %r.", found, found + "_"
            )
            extras[found + "_"] = extras.pop(found)
    if (ranks := cloud.find("scan_angle_rank")) is not None and cloud.find("scan_angle") is None:
        points["scan_angle"] = np.rint(
            np.nan_to_num(ranks / _DEGREES_IN_A_STEP).clip(-30_000, 30_000)
        )
        if cloud.las_codes:  # It was read from one of the point formats 0 to 5.
            _flag_old_codes(points, np.asarray(points["classification"]), is_legacy=True)
    fields = [ExtraField.new(n, v.dtype, n in cloud.predicted_fields) for n, v in extras.items()]
    container = _with_notes(
        with_extra_fields(container, fields), cloud.predicted_classes, overwritten
    )
    rows = _side_by_side(list(map(as_bytes, [points.array, *extras.values()])))
    write_las(stream, container, [rows], suffix == ".laz")


def _as_version_1_4(old: Container) -> Container:
    header = old.header.copy()
    header["format"] = _NEWER_FORMATS.get(old.point_format.id, old.point_format.id)
    if old.point_format.id in _NEWER_FORMATS:  # The counts are stated anew as it is written.
        header["minor"], header["count"], header["legacy_count"] = 4, 0, 0
    header["encoding"] |= USES_WKT
    return replace(old, header=header)


def _convert(points: np.ndarray, old: Container, new: Container) -> np.ndarray:
    """Rows of bytes that begin with the standard fields in the new format."""
    if old.point_format.id == new.point_format.id:
        return points
    before = old.standard_fields(points)
    after = laspy.PackedPointRecord.from_point_record(before, new.point_format)
    after["scan_angle"] = np.rint(before["scan_angle_rank"] / _DEGREES_IN_A_STEP)
    _flag_old_codes(after, np.asarray(before["classification"]), is_legacy=True)
    return as_bytes(after.array)


def _flag_old_codes(points: laspy.PackedPointRecord, codes: np.ndarray, is_legacy: bool) -> None:
    """Set the flags that say what the codes 12 and 8 said, so that the class is free to change."""
    if points.point_format.id not in _NEWER_FORMATS:
        points["overlap"] = np.asarray(points["overlap"]) | (codes == _OVERLAP)
    if is_legacy:
        points["key_point"] = np.asarray(points["key_point"]) | (codes == _KEY_POINT)


def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    """As whole runs of bytes, which NumPy copies much faster than single ones."""
    rows, start = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), np.uint8), 0
    for part in parts:
        run, end = f"V{part.shape[1]}", start + part.shape[1]
        rows[:, start:end].view(run)[:], start = part.view(run), end
    return rows


def _with_notes(
    container: Container, classes: dict[str, list[int]], overwritten: set[str]
) -> Container:
    text = encode_classes(classes).encode() if classes else b""
    notes = [
        Record(*CLASSES, b"Classes of preds, as JSON", text[start : start + LONGEST_VLR])
        for start in range(0, len(text), LONGEST_VLR)
    ]
    if overwritten:
        names = " ".join(sorted(overwritten)).encode()
        notes.append(Record(*OVERWRITTEN, b"Fields that hold predictions", names))
    return replace(container, vlrs=container.vlrs + notes)


def _without_places(old: Container) -> Container:
    """A copy without our notes, or COPC's index, which points at byte positions."""
    vlrs, evlrs = (
        [r for r in part if r.kind[0] not in (b"copc", CLASSES[0])]
        for part in (old.vlrs, old.evlrs)
    )
    return replace(old, vlrs=vlrs, evlrs=evlrs)


def companions(source: Path, out: Path) -> dict[Path, Path]:
    """The file of waveforms that goes with `source`, and its name beside `out`."""
    files = (source.with_suffix(suffix) for suffix in (".wdp", ".WDP", ".wdz"))
    is_external = open_las(source).container["encoding"] & _EXTERNAL_WAVEFORMS
    return {file: out.with_suffix(file.suffix) for file in files if is_external and file.is_file()}


def _new_container(cloud: Cloud) -> Container:
    header, today = np.zeros((), HEADER), datetime.date.today().timetuple()
    header["signature"], header["major"], header["minor"] = b"LASF", 1, 4
    header["system"], header["software"] = b"OTHER", b"kpconv"
    header["day"], header["year"] = today.tm_yday, today.tm_year
    header["format"], header["scales"] = 6 if cloud.find("red") is None else 7, 0.01
    if len(cloud):
        header["offsets"] = np.floor(cloud.xyz.min(axis=0))
        span = max((cloud.xyz.max(axis=0) - header["offsets"]).max(), 1)
        header["scales"] = max(10.0 ** math.ceil(math.log10(span / 2e9)), _FINEST_SCALE)
    times, is_standard = cloud.find("gps_time"), cloud._has_standard_time
    if is_standard is None and times is not None and times.dtype.kind in "iuf":
        is_standard = bool(((times < 0) | (times > 2 * _SECONDS_IN_A_WEEK)).any())
    header["encoding"] = STANDARD_TIME if is_standard else 0
    crs = in_units(cloud.crs, cloud.units)
    if crs is None and cloud.units and cloud.units[0] == cloud.units[2] != 1:
        crs = f'LOCAL_CS["unknown",UNIT["unknown",{cloud.units[0]!r}]]'
    return with_wkt(Container(header, [], []), crs)


def _fits_a_byte(values: np.ndarray) -> bool:
    return bool(((values == np.round(values)) & (values >= 0) & (values <= 255)).all())


def _fits(values: np.ndarray, dimension: laspy.DimensionInfo) -> bool:
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return True
    whole = values == np.round(values)
    return bool((whole & (values >= dimension.min) & (values <= dimension.max)).all())
