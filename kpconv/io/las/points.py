"""Reads and writes the points of a LAS or LAZ file as rows of bytes, a chunk at a time.

The header's count is checked against the data in both directions: too high, and lazrs can end the
whole process; too low, and points would be lost.
"""

import contextlib
import errno
import io
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import lazrs
import numpy as np

from kpconv.errors import DataError
from kpconv.io.decoded import keeper_of
from kpconv.io.files import explaining_damage
from kpconv.io.las.container import (
    COMPRESSED,
    Container,
    Record,
    read_container,
    write_front,
)
from kpconv.progress import warn_once
from kpconv.runtime import available_cores

LASZIP = (b"laszip encoded", 22204)
# Whichever is less. LAZ has chunks of its own, usually of 50,000 points, for the cores to share.
_CHUNK_POINTS, _CHUNK_BYTES = min(200_000 * available_cores(), 1_000_000), 64 << 20
_MOST_POINTS_IN_A_PARALLEL_CHUNK = 5_000_000
_UNCHUNKED, _LAYERED = 1, 3  # LASzip's compressors
_NEWEST_COMPRESSION = 3  # that lazrs has
_CODER_SLACK = 8  # bytes at the end of a chunk, which its last point may not need
_IMPORTING_PROCESS = os.getpid()


def _has_threads() -> bool:
    """lazrs would hang in a forked child, which has lost them."""
    return os.getpid() == _IMPORTING_PROCESS


@dataclass(frozen=True)
class LasFile:
    path: Path
    container: Container
    count: int  # the true one
    laszip: bytes | None = None  # how the points are compressed
    in_parallel: bool = False

    def chunks(
        self, most: int | None = None, layers: int = lazrs.SELECTIVE_DECOMPRESS_ALL
    ) -> Iterator[np.ndarray]:
        """(N, point_size) uint8, at least once. Bytes outside `layers` may hold anything."""
        size = self.container["point_size"]
        step = most or min(_CHUNK_POINTS, _CHUNK_BYTES // size)
        keeper = keeper_of(self.path) if self.laszip and self.count and most is None else None
        if keeper and keeper.has(self.path):
            return keeper.read(self.path, size, step)
        if keeper and keeper.has_room_for(self.count, size):
            return keeper.keep(self.path, self._decode(step, lazrs.SELECTIVE_DECOMPRESS_ALL, True))
        return self._decode(step, layers, in_parallel=most is None)

    def _decode(self, step: int, layers: int, in_parallel: bool) -> Iterator[np.ndarray]:
        size = self.container["point_size"]
        with self.path.open("rb") as stream:
            stream.seek(self.container["points_start"])
            fill = stream.readinto
            if self.laszip and self.count:
                parallel = self.in_parallel and _has_threads() and in_parallel
                kind = lazrs.ParLasZipDecompressor if parallel else lazrs.LasZipDecompressor
                with explaining_damage(self.path, "LAS"):
                    fill = kind(
                        stream, self.laszip, lazrs.DecompressionSelection(layers)
                    ).decompress_many
            for first in range(0, max(self.count, 1), step):
                points = np.empty((min(step, self.count - first), size), np.uint8)
                with explaining_damage(self.path, "LAS"):
                    fill(points.ravel().data)
                yield points


def open_las(path: Path) -> LasFile:
    with path.open("rb") as stream, explaining_damage(path, "LAS"):
        container = read_container(stream, path)
        stated = container["count"] or container["legacy_count"]
        check = _check_compressed if container["format"] & COMPRESSED else _check_plain
        file = check(stream, LasFile(path, container, stated))
    if file.count < stated:
        raise DataError(
            f"{path} is cut short: its header promises {stated:,} points, "
            f"but it has room for {file.count:,}."
        )
    if file.count > stated:
        warn_once(f"{path}: its header counts {stated:,} points, but all {file.count:,} are read.")
    return file


def _check_plain(stream: BinaryIO, file: LasFile) -> LasFile:
    container, size = file.container, file.container["point_size"]
    start, later = container["points_start"], [container["waveforms_start"]]
    later += [container["evlrs_start"]] * bool(container.evlrs)
    end = min([file.path.stat().st_size, *(place for place in later if place >= start)])
    room = (end - start) // size
    if room > file.count:
        # Programs pad files, and append indexes of their own. Points lie near other points.
        stream.seek(start + max(file.count - 1, 0) * size)
        rows = np.frombuffer(
            stream.read(min(room - file.count + bool(file.count), 99) * size), "u1"
        )
        rows = rows.reshape(-1, size)
        if not rows[bool(file.count) :].any():
            return file
        if np.median(np.abs(np.diff(container.positions(rows), axis=0, prepend=np.nan))[1:]) > 1e4:
            warn_once(
                f"{file.path}: the bytes after its last point are no points, and are skipped."
            )
            return file
    return replace(file, count=room)


def _check_compressed(stream: BinaryIO, file: LasFile) -> LasFile:
    container, path = file.container, file.path
    start, size = container["points_start"], path.stat().st_size
    damaged = DataError(f"{path} is damaged or cut short: its table of chunks does not fit it.")
    laszip = next((record.content for record in container.vlrs if record.kind == LASZIP), None)
    if laszip is not None and (version := _newest_compression(laszip)) > _NEWEST_COMPRESSION:
        raise DataError(
            f"{path} is compressed with version {version} of LAZ, and kpconv reads up to "
            f"{_NEWEST_COMPRESSION}. Decompress it to LAS first, with the program that wrote it."
        )
    if laszip is None or (layout := lazrs.LazVlr(laszip)).item_size() != container["point_size"]:
        raise DataError(f"{path} is damaged: it does not say how its points are compressed.")
    file, (compressor,) = replace(file, laszip=laszip), struct.unpack_from("<H", laszip)
    if compressor == _UNCHUNKED or (file.count == 0 and size <= start + 8):
        return file
    stream.seek(start)
    (table,) = struct.unpack("<q", stream.read(8))
    if table <= start:  # Written to a stream: the place is at the end.
        stream.seek(size - 8)
        (table,) = struct.unpack("<q", stream.read(8))
    if not start < table <= size - 8:
        raise damaged
    stream.seek(table)
    if struct.unpack("<II", stream.read(8))[1] > size // 8:
        raise damaged
    stream.seek(start)
    chunks = lazrs.read_chunk_table(stream, layout)
    if sum(length for _, length in chunks) > size:
        raise damaged
    if compressor == _LAYERED:
        _check_layers(stream, start + 8, chunks, container, damaged)
    counts = [count for count, length in chunks if length >= container["point_size"]]
    if counts and not layout.uses_variable_size_chunks():
        stream.seek(start + 8 + sum(length for _, length in chunks[: len(counts) - 1]))
        last, left = stream.read(chunks[len(counts) - 1][1]), file.count - sum(counts[:-1])
        if compressor == _LAYERED:  # Such a chunk has a count of its own, after its first point.
            counts[-1] = min(counts[-1], *struct.unpack_from("<I", last, container["point_size"]))
        elif left <= 0 or (left < counts[-1] and _has_more(last, left, laszip)):
            raise DataError(
                f"{path} holds more points than the {file.count:,} that its header counts, and "
                "does not say how many. Repair it with the program that wrote it."
            )
        else:
            counts[-1] = min(counts[-1], left)
    in_parallel = max((count for count, _ in chunks), default=0) <= _MOST_POINTS_IN_A_PARALLEL_CHUNK
    return replace(file, count=sum(counts), in_parallel=in_parallel)


def _newest_compression(laszip: bytes) -> int:
    """After 34 bytes, the record has a type, a size and a version for each part of a point."""
    return max(version for _, _, version in struct.iter_unpack("<HHH", laszip[34:]))


def _check_layers(
    stream: BinaryIO, start: int, chunks: list, container: Container, damaged: DataError
) -> None:
    """lazrs allocates whatever size a layer claims. Each extra byte is a layer."""
    size, standard = container["point_size"], container.point_format
    layers = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}.get(standard.id, 0) + size - standard.size
    for _, length in chunks:
        stream.seek(start + size + 4)
        if length >= size and np.frombuffer(stream.read(4 * layers), "<u4").sum() > length:
            raise damaged
        start += length


def _has_more(chunk: bytes, count: int, laszip: bytes) -> bool:
    """Whether that many points leave bytes of the chunk unread."""
    size, shorter = lazrs.LazVlr(laszip).item_size(), chunk[:-_CODER_SLACK]
    if count > _MOST_POINTS_IN_A_PARALLEL_CHUNK:
        return False
    unchunked = struct.pack("<H", _UNCHUNKED) + laszip[2:]
    try:
        lazrs.LasZipDecompressor(io.BytesIO(shorter), unchunked).decompress_many(
            bytearray(count * size)
        )
    except lazrs.LazrsError:
        return False
    return True


def write_las(
    stream: BinaryIO, container: Container, chunks: Iterable[np.ndarray], compress: bool
) -> None:
    """The header's counts and box are stated anew only if the points contradict them."""
    header, standard = container.header.copy(), container.point_format
    vlrs = [record for record in container.vlrs if record.kind != LASZIP]
    header["format"] = standard.id | COMPRESSED * compress
    if compress:
        layout = lazrs.LazVlr.new_for_compression(
            standard.id, container["point_size"] - standard.size
        )
        vlrs.append(Record(*LASZIP, b"http://laszip.org", layout.record_data()))
    container = replace(container, header=header, vlrs=vlrs)
    write_front(stream, container)

    by_return, corners = np.zeros(16, np.int64), []
    with _naming_the_cause(stream):
        kind = lazrs.ParLasZipCompressor if _has_threads() else lazrs.LasZipCompressor
        compressor = kind(stream, layout) if compress else None
        for points in chunks:
            fields = container.standard_fields(points)
            by_return += np.bincount(np.asarray(fields["return_number"]), minlength=16)
            if len(points):
                columns = [np.ascontiguousarray(fields[axis]) for axis in "XYZ"]
                corners += [[c.min() for c in columns], [c.max() for c in columns]]
            (compressor.compress_many if compressor else stream.write)(points.ravel().data)
        if compressor:
            compressor.done()
    header["evlrs_start"] = stream.seek(0, os.SEEK_END) if container.evlrs else 0
    header["waveforms_start"] = 0
    for record in container.evlrs:
        if record.left_in:  # The points give their waveforms' places from its start.
            header["waveforms_start"] = stream.tell()
        record.write_extended(stream)
    _restate(container, by_return, np.reshape(corners, (-1, 3)))
    write_front(stream, container)


def _restate(container: Container, by_return: np.ndarray, corners: np.ndarray) -> None:
    header, count = container.header, by_return.sum()
    if count != container["count" if container["minor"] >= 4 else "legacy_count"]:
        has_legacy = container["minor"] < 4 or container.point_format.id <= 5
        header["count"], header["by_return"] = count, by_return[1:]
        header["legacy_count"] = count * has_legacy
        header["legacy_by_return"] = by_return[1:6] * has_legacy
    if count:
        xyz = corners * header["scales"] + header["offsets"]
        box = np.column_stack([xyz.max(axis=0), xyz.min(axis=0)])
        if not (np.abs(box - header["box"]) <= np.abs(header["scales"][:, None])).all():
            header["box"] = box


@contextlib.contextmanager
def _naming_the_cause(stream: BinaryIO) -> Iterator[None]:
    """lazrs hides why a write failed, such as a full disk. Writing again brings it out."""
    try:
        yield
    except lazrs.LazrsError as error:
        stream.write(bytes(1 << 20))
        stream.flush()
        raise OSError(errno.EIO, str(error)) from None
