"""A LAS file as bytes: its header, and the records before and after its points.

They are kept as they were read, so that an output differs from its input only where it must.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import laspy
import numpy as np

from kpconv.errors import DataError
from kpconv.progress import warn_once

# Version 1.4's fields. Older headers stop sooner.
HEADER = np.dtype(
    [
        *[("signature", "S4"), ("source_id", "<u2"), ("encoding", "<u2"), ("project", "V16")],
        *[("major", "u1"), ("minor", "u1"), ("system", "S32"), ("software", "S32")],
        *[("day", "<u2"), ("year", "<u2"), ("size", "<u2"), ("points_start", "<u4")],
        *[("vlrs", "<u4"), ("format", "u1"), ("point_size", "<u2")],
        *[("legacy_count", "<u4"), ("legacy_by_return", "<u4", 5)],
        *[("scales", "<f8", 3), ("offsets", "<f8", 3), ("box", "<f8", (3, 2))],  # highest, lowest
        *[("waveforms_start", "<u8"), ("evlrs_start", "<u8"), ("evlrs", "<u4")],
        *[("count", "<u8"), ("by_return", "<u8", 15)],
    ]
)
COMPRESSED = 0x80  # a bit of the format
STANDARD_TIME = 1  # a bit of the encoding; without it, GPS times count from the start of the week
_HEADER_SIZES = (227, 227, 227, 235, 375)  # by minor version
_VLR, _EVLR = struct.Struct("<H16sHH32s"), struct.Struct("<H16sHQ32s")
LONGEST_VLR, _BYTES_AT_ONCE = 65535, 16 << 20


class Record(NamedTuple):
    """A variable-length record, before the points or after them."""

    user: bytes
    number: int
    description: bytes
    content: bytes
    reserved: int = 0
    # Waveforms can outweigh the points, so are not read: their file, their start and their length.
    left_in: tuple[Path, int, int] | None = None

    @property
    def kind(self) -> tuple[bytes, int]:
        return self.user.partition(b"\0")[0], self.number

    def packed(self, extended: bool) -> bytes:
        length = self.left_in[2] if self.left_in else len(self.content)
        fields = self.reserved, self.user, self.number, length, self.description
        return (_EVLR if extended else _VLR).pack(*fields) + self.content

    def write_extended(self, stream: BinaryIO) -> None:
        stream.write(self.packed(extended=True))
        if self.left_in:
            path, start, length = self.left_in
            with path.open("rb") as source:
                source.seek(start)
                for done in range(0, length, _BYTES_AT_ONCE):
                    stream.write(source.read(min(_BYTES_AT_ONCE, length - done)))


@dataclass(frozen=True)
class Container:
    header: np.ndarray  # of no dimension, and of the type HEADER
    vlrs: list[Record]
    evlrs: list[Record]
    after_header: bytes = b""
    after_vlrs: bytes = b""

    def __getitem__(self, field: str) -> int:
        return int(self.header[field])

    @property
    def records(self) -> list[Record]:
        return self.vlrs + self.evlrs

    @property
    def point_format(self) -> laspy.PointFormat:
        """Of the standard fields alone."""
        return laspy.PointFormat(self["format"] & 0x3F)

    @property
    def header_size(self) -> int:
        return _HEADER_SIZES[min(self["minor"], 4)]

    def standard_fields(self, points: np.ndarray) -> laspy.PackedPointRecord:
        """A view by name into (N, point_size) bytes, through which they can be changed too."""
        dtype = self.point_format.dtype()
        view = np.ndarray(len(points), dtype, points, strides=points.shape[1:])
        return laspy.PackedPointRecord(view, self.point_format)

    def positions(self, points: np.ndarray) -> np.ndarray:
        xyz = np.empty((len(points), 3))
        for axis, column in enumerate(points[:, :12].view("<i4").T):
            xyz[:, axis] = column * self.header["scales"][axis] + self.header["offsets"][axis]
        return xyz


def read_container(stream: BinaryIO, path: Path) -> Container:
    """Every length is held against the file's size before it is believed."""
    start, size = stream.read(HEADER.itemsize), path.stat().st_size
    if not start.startswith(b"LASF"):
        raise DataError(f"{path} is not a LAS file: it does not begin with 'LASF'.")
    known = _HEADER_SIZES[min(start[25], 4)] if len(start) > 25 else HEADER.itemsize
    header = np.frombuffer(start[:known].ljust(HEADER.itemsize, b"\0"), HEADER).reshape(()).copy()
    stated = Container(header, [], [])
    if not known <= stated["size"] <= stated["points_start"] <= size:
        raise DataError(f"{path} is damaged or cut short: its header does not fit it.")
    if stated["format"] & 0x3F > 10 or stated["point_size"] < stated.point_format.size:
        raise DataError(f"{path} is damaged: its header names no point format that LAS has.")
    if not (
        (np.abs([header["scales"], header["offsets"]]) < 1e20).all() and header["scales"].all()
    ):
        raise DataError(f"{path} is damaged: a scale is zero, or a scale or offset is absurd.")

    stream.seek(known)
    after_header = stream.read(stated["size"] - known)
    vlrs = list(_read_records(stream, _VLR, stated["vlrs"], stated["points_start"], path))
    after_vlrs = stream.read(stated["points_start"] - stream.tell())
    if stated["evlrs"] and stated["evlrs_start"] < stated["points_start"]:
        warn_once(f"{path}: its header counts extended records but gives no place for them.")
        header["evlrs"] = header["evlrs_start"] = 0
    stream.seek(min(stated["evlrs_start"], size))
    evlrs = list(_read_records(stream, _EVLR, stated["evlrs"], size, path))
    if stated["waveforms_start"] and not any(record.left_in for record in evlrs):
        stream.seek(place := min(stated["waveforms_start"], size))  # LAS 1.3 has no list of them.
        if _holds_waveforms(*_EVLR.unpack(stream.read(_EVLR.size).ljust(_EVLR.size))[1:3]):
            stream.seek(place)
            evlrs += _read_records(stream, _EVLR, 1, size, path)
    return Container(header, vlrs, evlrs, after_header, after_vlrs)


def _holds_waveforms(user: bytes, number: int) -> bool:
    return user.startswith((b"LASF_Spec", b"LAS_Spec")) and number == 65535  # Some drop the F.


def _read_records(
    stream: BinaryIO, layout: struct.Struct, count: int, end: int, path: Path
) -> Iterator[Record]:
    cut_short = DataError(f"{path} is cut short: its header promises more records than it holds.")
    if count and stream.tell() + count * layout.size > end:
        raise cut_short
    for _ in range(count):
        if stream.tell() + layout.size > end:
            raise cut_short
        reserved, user, number, length, description = layout.unpack(stream.read(layout.size))
        if (following := stream.tell() + length) > end:
            raise cut_short
        record = Record(user, number, description, b"", reserved)
        if _holds_waveforms(user, number) and layout is _EVLR:
            yield record._replace(left_in=(path, stream.tell(), length))
        else:
            yield record._replace(content=stream.read(length))
        stream.seek(following)


def write_front(stream: BinaryIO, container: Container) -> None:
    """All that comes before the points. It fills in the header's sizes."""
    header, vlrs = container.header, b"".join(r.packed(False) for r in container.vlrs)
    header["size"] = container.header_size + len(container.after_header)
    header["points_start"] = container["size"] + len(vlrs) + len(container.after_vlrs)
    header["vlrs"], header["evlrs"] = len(container.vlrs), len(container.evlrs)
    stream.seek(0)
    stream.write(header.tobytes()[: container.header_size] + container.after_header)
    stream.write(vlrs + container.after_vlrs)
