"""Holds a LAS header's counts against the size of its file, before a library believes them.

laspy would make empty records for as long as a count says, and lazrs ends the whole process when
it cannot allocate what a damaged table asks for.
"""

import struct
from pathlib import Path

import laspy
import lazrs

from kpconv.errors import DataError

_VLR_HEADER_SIZE, _EVLR_HEADER_SIZE = 54, 60
_MOST_POINTS_IN_A_PARALLEL_CHUNK = 5_000_000
_UNCHUNKED_COMPRESSOR = 1


def check_record_counts(path: Path) -> None:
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


def check_point_count(path: Path, header: laspy.LasHeader) -> bool:
    """Returns whether the points can be decompressed in parallel, a whole chunk to a thread."""
    if header.are_points_compressed:
        chunks = _chunk_sizes(path, header) if header.point_count else None
        if chunks is None:
            return False
        room = sum(chunks)
    else:
        chunks = []
        room = (path.stat().st_size - header.offset_to_point_data) // header.point_format.size
    if header.point_count > room:
        raise DataError(
            f"{path} is cut short: its header promises {header.point_count:,} points, "
            f"but it has room for {room:,}."
        )
    return max(chunks, default=0) <= _MOST_POINTS_IN_A_PARALLEL_CHUNK


def _chunk_sizes(path: Path, header: laspy.LasHeader) -> list[int] | None:
    """The most points in each chunk; None for the oldest LAZ, which has no table of them."""
    record = header.vlrs[header.vlrs.index("LasZipVlr")].record_data
    layout, size = lazrs.LazVlr(record), path.stat().st_size
    damaged = DataError(f"{path} is damaged or cut short: its table of chunks does not fit it.")
    if layout.item_size() != header.point_format.size:
        raise damaged
    if struct.unpack_from("<H", record)[0] == _UNCHUNKED_COMPRESSOR:
        return None
    with path.open("rb") as stream:
        stream.seek(header.offset_to_point_data)
        (table,) = struct.unpack("<q", stream.read(8))
        if table <= header.offset_to_point_data:  # Written to a stream: the place is at the end.
            stream.seek(size - 8)
            (table,) = struct.unpack("<q", stream.read(8))
        if not header.offset_to_point_data < table <= size - 8:
            raise damaged
        stream.seek(table)
        if struct.unpack("<II", stream.read(8))[1] > size // 8:
            raise damaged
        stream.seek(header.offset_to_point_data)
        chunks = lazrs.read_chunk_table(stream, layout)
    if sum(length for _, length in chunks) > size:
        raise damaged
    return [points for points, _ in chunks]
