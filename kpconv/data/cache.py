"""The subsampled clouds of a split, kept between runs in the user's cache folder.

An entry is one file: its facts as JSON, then .npy arrays one after another, then a checksum. It is
written by rename, so processes can share the folder, and it is rebuilt if it is damaged.
"""

import functools
import hashlib
import json
import logging
import mmap
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import platformdirs
from numpy.lib import format as npy

from kpconv.batch import IGNORED
from kpconv.data.cells import CellCounts, Cells, refuse_own_labels
from kpconv.data.instances import subsample_with_centres
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.errors import DataError
from kpconv.io.disk import release, row_slices
from kpconv.io.files import write_atomically
from kpconv.progress import progress
from kpconv.settings import CellSettings
from kpconv.settings.base import CELLS, READING, Shapes

_log = logging.getLogger(__name__)

_VERSION = 16  # Raise it whenever the code changes what an entry holds.
_SUFFIX = ".kpcache"
_ALIGNMENT = 64
_CHECKSUM_SIZE = 4


def cache_folder() -> Path:
    return Path(os.environ.get("KPCONV_CACHE") or platformdirs.user_cache_dir("kpconv"))


def cache_files() -> list[Path]:
    """The entries and the remains of unfinished ones; nothing else that the folder may hold."""
    return [*cache_folder().glob(f"*{_SUFFIX}"), *cache_folder().glob(f".*{_SUFFIX}.*.partial")]


def describe_cache() -> str:
    sizes = [file.stat().st_size for file in cache_files()]
    return f"{cache_folder()}: {len(sizes):,} entries, {sum(sizes) / 1e6:,.1f} MB"


def entry_path(
    sources: Sequence[Source], settings: CellSettings, shaped_by: Shapes, content: str
) -> Path:
    """`content` tells apart the kinds of entry that the same sources can have."""
    described, resolved = [], functools.cache(os.path.realpath)
    for source in sources:
        if not (source.files or source.variant):
            raise ValueError(f"{source.name} is in no file, so it cannot be cached")
        described.append([source.variant])
        for file in source.files:
            (folder, name), status = os.path.split(file), file.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            described[-1] += [resolved(folder), name, stamp]
    shaping = settings.model_dump(mode="json", include=settings.that_shape(shaped_by))
    key = json.dumps(
        [_VERSION, content, described, shaping, CELLS in shaped_by and settings.has_context]
    )
    return cache_folder() / (hashlib.sha256(key.encode()).hexdigest()[:32] + _SUFFIX)


def ensure_entry(path: Path, build: Callable[[], tuple[Any, Iterable[np.ndarray]]]) -> Any:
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


def open_entry(path: Path) -> tuple[Any, list[np.ndarray]]:
    with path.open("rb") as stream:
        buffer = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        facts, arrays = json.loads(stream.readline()), []
        while stream.seek(-stream.tell() % _ALIGNMENT, os.SEEK_CUR) < len(buffer) - _CHECKSUM_SIZE:
            npy.read_magic(stream)
            shape, _, dtype = npy.read_array_header_2_0(stream)
            arrays.append(np.ndarray(shape, dtype, buffer, stream.tell()))
            stream.seek(arrays[-1].nbytes, os.SEEK_CUR)
    return facts, arrays


def _write(path: Path, facts: Any, arrays: Iterable[np.ndarray]) -> None:
    with write_atomically(path) as stream:
        stream.write(f"{json.dumps(facts)}\n".encode())
        for array in arrays:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            header = npy.header_data_from_array_1_0(array) | {"fortran_order": False}
            npy.write_array_header_2_0(stream, header)
            for rows in row_slices(len(array)):  # np.save would keep a mapped array in memory.
                stream.write(array[rows].tobytes())
                release(array)
        stream.write(_checksum(stream, stream.tell()))


def _checksum(stream: BinaryIO, size: int) -> bytes:
    checksum = stream.seek(0)
    while piece := stream.read(min(1 << 22, size - stream.tell())):
        checksum = zlib.crc32(piece, checksum)
    return checksum.to_bytes(_CHECKSUM_SIZE)


def _is_whole(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size <= _CHECKSUM_SIZE:
        return False
    with path.open("rb") as stream:
        return (
            _checksum(stream, os.fstat(stream.fileno()).st_size - _CHECKSUM_SIZE) == stream.read()
        )


_OPEN_AT_ONCE = 16


class CloudSet:
    """The clouds of a split, subsampled once and opened from the cache on demand."""

    def __init__(self, sources: Sequence[Source], settings: CellSettings) -> None:
        self.sources, self._settings = sources, settings
        self._paths = [entry_path([s], settings, READING | CELLS, "cells") for s in sources]
        self._open = functools.lru_cache(_OPEN_AT_ONCE)(self._load)
        all_counts = []
        with progress("Subsampling") as report:
            for source, path in zip(sources, self._paths, strict=True):
                all_counts.append(
                    CellCounts(**ensure_entry(path, functools.partial(self._build, source)))
                )
                refuse_own_labels(source, all_counts[-1])
                report(len(all_counts) / len(sources), source.name)

        self.counts = all_counts
        self.sizes = np.array([counts.cells for counts in all_counts])
        self.densities = [counts.density for counts in all_counts if counts.cells]
        self.class_cells = np.array([counts.class_cells for counts in all_counts])  # (clouds, C)
        self.class_points = np.sum([counts.class_points for counts in all_counts], axis=0)  # (C,)
        self.unlisted = sum((Counter(dict(c.unlisted)) for c in all_counts), Counter[int]())

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, cloud: int) -> Cells:
        return self._open(int(cloud))

    def _subsample(self, source: Source) -> tuple[Cells, CellCounts]:
        if self._settings.instances:
            return subsample_with_centres(source, self._settings)
        return subsample_source(source, self._settings, labelled=True)

    def _build(self, source: Source) -> tuple[dict, Iterable[np.ndarray]]:
        cells, counts = self._subsample(source)
        check_batch_fields(source, cells, self._settings)
        return asdict(counts), vars(cells).values() if source.cached else ()

    def _load(self, cloud: int) -> Cells:
        source, path = self.sources[cloud], self._paths[cloud]
        if not source.cached:
            return self._subsample(source)[0]
        if not path.exists():  # The cache was cleared during the run.
            ensure_entry(path, functools.partial(self._build, source))
        return Cells(*open_entry(path)[1])


def check_batch_fields(source: Source, cells: Cells, settings: CellSettings) -> None:
    if missing := [name for name in settings.batch_fields if name not in cells.fields_by_name]:
        raise DataError(
            f"{source.name} lacks the field {missing[0]!r}, which batch_fields names. "
            f"It has: {', '.join(next(iter(source.read())).fields) or 'none'}."
        )


def report_unlisted(unlisted: Counter[int], where: str) -> None:
    if unlisted := Counter({code: n for code, n in unlisted.items() if code != IGNORED}):
        counts = ", ".join(f"{code} ({count:,} points)" for code, count in sorted(unlisted.items()))
        _log.info("Ignored in the %s, since no class lists them: codes %s.", where, counts)
