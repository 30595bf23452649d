"""Work kept between runs, in the user's cache folder.

An entry is one file: arrays, then a JSON index, then the index's length and a checksum. It is
written by rename, so processes can share the folder, and it is rebuilt if it is damaged.
"""

import hashlib
import json
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from kpconv.data._disk import release, row_slices
from kpconv.data._source import Source
from kpconv.errors import DataError
from kpconv.io._atomic import write_atomically

_VERSION = 2  # Raise it when the same source and settings would give another entry.
_SUFFIX = ".kpcache"
_ALIGNMENT = 64
_TRAILER = struct.Struct("<QI")

Arrays = dict[str, np.ndarray]


def cache_folder() -> Path:
    return Path(os.environ.get("KPCONV_CACHE") or platformdirs.user_cache_dir("kpconv"))


def cache_files() -> list[Path]:
    """The entries and the remains of unfinished ones; nothing else that the folder may hold."""
    return [*cache_folder().glob(f"*{_SUFFIX}"), *cache_folder().glob(f".*{_SUFFIX}.*.partial")]


def describe_cache() -> str:
    sizes = [file.stat().st_size for file in cache_files()]
    return f"{cache_folder()}: {len(sizes):,} entries, {sum(sizes) / 1e6:,.1f} MB"


def entry_path(source: Source, settings: Any) -> Path:
    if not source.files:
        raise ValueError(f"{source.name} is in no file, so nothing would tell when it changes")
    files = []
    for file in source.files:
        status = file.stat()
        files.append([str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    key = json.dumps([_VERSION, files, source.variant, settings])
    return cache_folder() / (hashlib.sha256(key.encode()).hexdigest()[:32] + _SUFFIX)


def ensure_entry(path: Path, build: Callable[[], tuple[Any, Arrays]]) -> Any:
    """The entry's facts, which are plain JSON values, after building it if need be."""
    if not _is_whole(path):
        facts, arrays = build()
        try:
            _write(path, facts, arrays)
        except OSError as error:
            raise DataError(
                f"Cannot write to the cache in {path.parent}: {error.strerror}. "
                "Set KPCONV_CACHE to another folder."
            ) from None
    return open_entry(path)[0]


def open_entry(path: Path) -> tuple[Any, Arrays]:
    with path.open("rb") as stream:
        buffer = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    index_size, _ = _TRAILER.unpack(buffer[-_TRAILER.size :])
    facts, layout = json.loads(buffer[-_TRAILER.size - index_size : -_TRAILER.size])
    return facts, {
        name: np.ndarray(shape, dtype, buffer, offset) for name, dtype, shape, offset in layout
    }


def _write(path: Path, facts: Any, arrays: Arrays) -> None:
    layout, checksum = [], 0
    with write_atomically(path) as stream:

        def put(content: bytes) -> None:
            nonlocal checksum
            checksum = zlib.crc32(content, checksum)
            stream.write(content)

        for name, array in arrays.items():
            put(bytes(-stream.tell() % _ALIGNMENT))
            layout.append([name, array.dtype.str, array.shape, stream.tell()])
            for rows in row_slices(len(array)):
                put(array[rows].tobytes())
                release(array)
        index = json.dumps([facts, layout]).encode()
        put(index)
        put(struct.pack("<Q", len(index)))
        stream.write(struct.pack("<I", checksum))


def _is_whole(path: Path) -> bool:
    def pieces(size: int) -> Iterator[bytes]:
        for start in range(0, size, 1 << 22):
            yield stream.read(min(1 << 22, size - start))

    if not path.is_file() or path.stat().st_size < _TRAILER.size:
        return False
    with path.open("rb") as stream:
        checksum = 0
        for piece in pieces(os.fstat(stream.fileno()).st_size - 4):
            checksum = zlib.crc32(piece, checksum)
        return stream.read() == struct.pack("<I", checksum)
