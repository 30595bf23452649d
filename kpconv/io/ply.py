"""PLY, in text or in binary of either byte order."""

import codecs
import functools
import io
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import plyfile

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.io.additions import MARK, Additions, decode_classes, encode_classes
from kpconv.io.columns import cloud_from_columns, flat_fields
from kpconv.io.files import explaining_damage
from kpconv.progress import warn_once

_LONGEST_HEADER = 1 << 20
_POINTS_AT_ONCE = 1_000_000
_END = b"end_header\n"
_VERTICES = rb"element vertex (\d{1,9})\n((?:property \w+ \w+\n)+)"
_CLASSES, _OVERWRITTEN = "kpconv classes ", "kpconv overwrote "


def read(path: Path, given_columns: Sequence[str]) -> Iterator[Cloud]:
    if (rows := _small_and_plain(path)) is not None:
        yield cloud_from_columns(path, {name: rows[name] for name in rows.dtype.names or ()})
        return
    ply = _open(path)
    vertices = _vertices(ply, path).data
    classes = [text.removeprefix(_CLASSES) for text in ply.comments if text.startswith(_CLASSES)]
    for first in range(0, max(len(vertices), 1), _POINTS_AT_ONCE):
        part = vertices[first : first + _POINTS_AT_ONCE]
        if isinstance(vertices, np.memmap) and vertices.filename and len(part):
            # The pages of a map would stay in memory for as long as the map does.
            offset = vertices.offset + first * vertices.itemsize
            part = np.fromfile(path, vertices.dtype, len(part), offset=offset)
        columns = {_unescaped(name): part[name] for name in part.dtype.names or ()}
        yield replace(
            cloud_from_columns(path, columns),
            predicted_fields=tuple(
                name for name in map(_unescaped, _marked(ply, MARK)) if name in columns
            ),
            predicted_classes=decode_classes("".join(classes)),
            _overwritten=_marked(ply, _OVERWRITTEN),
        )


def _small_and_plain(path: Path) -> np.ndarray | None:
    """The rows of a small binary file of points alone. Its header would take most of the time."""
    with path.open("rb", buffering=0) as stream:
        if os.fstat(stream.fileno()).st_size > _LONGEST_HEADER:
            return None
        header, end, body = stream.read().partition(_END)
    parts = re.fullmatch(
        rb"(ply\nformat binary.*\n)(?:comment (?!.*kpconv).*\n)*" + _VERTICES, header
    )
    dtype = _row_type(parts[1], parts[3]) if parts and end else None
    if parts is None or dtype is None or len(body) != int(parts[2]) * dtype.itemsize:
        return None
    return np.frombuffer(body, dtype)


@functools.lru_cache(16)
def _row_type(start: bytes, properties: bytes) -> np.dtype | None:
    try:
        empty = plyfile.PlyData.read(io.BytesIO(start + b"element vertex 0\n" + properties + _END))
    except (plyfile.PlyParseError, ValueError):  # The full reader explains it.
        return None
    return empty["vertex"].dtype(empty.byte_order)


def read_whole_rows(path: Path) -> Iterator[Cloud]:
    """Of a binary file of points alone, which is known to have been published cut short."""
    with path.open("rb") as stream:
        header, end, _ = stream.read(_LONGEST_HEADER).partition(b"end_header\n")
    count = re.search(rb"element vertex (\d+)", header)
    if count is None or not end or b"format binary" not in header or header.count(b"element ") > 1:
        yield from read(path, ())
        return
    with explaining_damage(path, "PLY"):
        empty = plyfile.PlyData.read(
            io.BytesIO(header.replace(count[0], b"element vertex 0") + end)
        )
    dtype, start = empty["vertex"].dtype(empty.byte_order), len(header + end)
    rows = min((path.stat().st_size - start) // dtype.itemsize, int(count[1]))
    if rows < int(count[1]):
        warn_once(f"{path} is cut short: {rows:,} of its {int(count[1]):,} points are read.")
    for first in range(0, max(rows, 1), _POINTS_AT_ONCE):
        size = min(_POINTS_AT_ONCE, rows - first)
        part = np.fromfile(path, dtype, size, offset=start + first * dtype.itemsize)
        yield cloud_from_columns(path, {name: part[name] for name in dtype.names})


def write(stream: BinaryIO, cloud: Cloud, suffix: str) -> None:
    write_parts(stream, [cloud], len(cloud))


def write_parts(stream: BinaryIO, parts: Iterable[Cloud], points: int) -> None:
    """Every part has the fields and the types of the first."""
    for number, cloud in enumerate(parts):
        columns = dict(zip("xyz", cloud.xyz.T, strict=True))
        for name, values in flat_fields(cloud).items():
            columns[_property_name(name, columns)] = _storable(values, name, cloud.name)
        records = _records({n: v.astype(v.dtype.newbyteorder("=")) for n, v in columns.items()})
        if number == 0:
            ours = [_property_name(name, {}) for name in cloud.predicted_fields]
            marks = _marks(ours, cloud.predicted_classes)
            marks += [_OVERWRITTEN + _property_name(name, {}) for name in cloud._overwritten]
            properties = plyfile.PlyElement.describe(records, "vertex").properties
            vertices = plyfile.PlyElement("vertex", properties, points)
            stream.write(f"{plyfile.PlyData([vertices], comments=marks).header}\n".encode("ascii"))
        stream.write(records.tobytes())


def copy(
    source: Path, given_columns: Sequence[str], stream: BinaryIO, additions: Additions, suffix: str
) -> None:
    ply = _open(source)
    old, replaced = _vertices(ply, source), _marked(ply, MARK)
    kept = [prop for prop in old.properties if prop.name not in replaced]
    columns = {prop.name: old.data[prop.name] for prop in kept}
    names = additions.names_beside(columns, str(source))
    columns |= additions.changes(columns, names, slice(0, old.count))

    lists = [prop for prop in kept if isinstance(prop, plyfile.PlyListProperty)]
    new = plyfile.PlyElement.describe(
        _records(columns),
        old.name,
        len_types={prop.name: prop.len_dtype for prop in lists},
        val_types={prop.name: prop.val_dtype for prop in lists},
        comments=old.comments,
    )
    ply.elements = [new if element is old else element for element in ply.elements]
    overwritten = additions.overwritten(columns, _marked(ply, _OVERWRITTEN))
    ply.comments = [
        *(text for text in ply.comments if not text.startswith((MARK, _CLASSES, _OVERWRITTEN))),
        *_marks(list(names.values()), additions.classes),
        *(_OVERWRITTEN + name for name in overwritten),
    ]
    # plyfile writes rows that hold lists in the machine's byte order only.
    ply.text, ply.byte_order = False, "="
    ply.write(stream)


def _open(path: Path) -> plyfile.PlyData:
    with path.open("rb") as stream:
        start = stream.read(_LONGEST_HEADER)
        match = re.match(rb"(.*?)end_header[ \t]*(\r\n|\n|\r)", start, re.DOTALL)
        if match is None or not start.removeprefix(codecs.BOM_UTF8).startswith(b"ply"):
            raise DataError(f"{path} is not a PLY file, or its header is cut short.")
        header = _tidy(match[1]) + b"\nend_header\n"
        _check_size(path, header, path.stat().st_size - match.end())
        stream.seek(match.end())
        body = stream.read() if b"format ascii" in header or header != match[0] else None
    if body is not None and b"format ascii" in header:
        body = b"\n".join(line for line in body.splitlines() if line.strip())
    # NumPy remarks on each empty list of a text file.
    with explaining_damage(path, "PLY"), warnings.catch_warnings(action="ignore"):
        if body is None:
            return plyfile.PlyData.read(path)
        # plyfile reads binary rows one by one unless it can map a real file.
        with tempfile.TemporaryFile() as tidied:
            tidied.writelines([header, body])
            tidied.seek(0)
            return plyfile.PlyData.read(tidied)


def _tidy(header: bytes) -> bytes:
    """plyfile takes ASCII lines with nothing around them."""
    text = header.decode("utf-8-sig", "backslashreplace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "\n".join(lines).encode("ascii", "backslashreplace")


def _check_size(path: Path, header: bytes, body_size: int) -> None:
    for name, count in re.findall(rb"^element\s+(\S+)\s+(\d+)", header, re.MULTILINE):
        if int(count) > body_size:
            raise DataError(
                f"{path} is cut short: its header promises {int(count):,} rows of "
                f"{name.decode()!r}, but only {body_size:,} bytes follow."
            )


def _vertices(ply: plyfile.PlyData, path: Path) -> plyfile.PlyElement:
    for element in ply.elements:
        if element.name.lower() in ("vertex", "vertices", "point", "points"):
            return element
    for element in ply.elements:  # DALES calls its points "testing".
        if {"x", "y", "z"} <= {prop.name for prop in element.properties}:
            return element
    raise DataError(f"{path} has no vertex element.")


def _marks(fields: list[str], classes: dict[str, list[int]]) -> list[str]:
    """The comments that say what we added. Some readers choke on a long line."""
    text = encode_classes(classes).replace(" ", "\\u0020") if classes else ""
    pieces = [text[start : start + 200] for start in range(0, len(text), 200)]
    return [f"{MARK} {name}" for name in fields] + [_CLASSES + piece for piece in pieces]


def _marked(ply: plyfile.PlyData, mark: str) -> tuple[str, ...]:
    return tuple(text.removeprefix(mark).strip() for text in ply.comments if text.startswith(mark))


def _unescaped(name: str) -> str:
    """A header is ASCII, so other letters are stored as escapes."""
    escape = r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})"
    return re.sub(escape, lambda found: chr(int(found[1][1:], 16)), name)


def _property_name(name: str, taken: dict[str, np.ndarray]) -> str:
    name = re.sub(r"\s", "_", name).encode("ascii", "backslashreplace").decode()
    while name in taken:
        name += "_"
    return name


def _storable(values: np.ndarray, name: str, source: str) -> np.ndarray:
    """PLY has no 64-bit integers."""
    if values.dtype.kind == "f" or values.itemsize < 8:
        return values
    for dtype in (np.int32, np.float64):
        if np.array_equal(values.astype(dtype).astype(values.dtype), values):
            return values.astype(dtype)
    raise DataError(f"{source}: the field {name!r} holds integers too large for PLY. Write LAS.")


def _records(columns: dict[str, np.ndarray]) -> np.ndarray:
    return np.rec.fromarrays(list(columns.values()), [(n, v.dtype) for n, v in columns.items()])
