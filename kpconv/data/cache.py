"""The subsampled clouds of a split, kept between runs in the user's cache folder.

An entry is one file: arrays, then a JSON index, then the index's length and a checksum. It is
written by rename, so processes can share the folder, and it is rebuilt if it is damaged.
"""

import functools
import hashlib
import json
import logging
import mmap
import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from kpconv.batch import IGNORED
from kpconv.config import CELLS, READING, Config, Shapes, has_context, settings_that_shape
from kpconv.data.blocks import Arrays
from kpconv.data.cells import CellCounts, refuse_own_labels, subsample_source
from kpconv.data.crops import Cells
from kpconv.data.disk import release, row_slices
from kpconv.data.source import Source
from kpconv.errors import DataError
from kpconv.io.files import write_atomically
from kpconv.progress import progress

_log = logging.getLogger(__name__)

_VERSION = 12  # Raise it whenever the code changes what an entry holds.
_SUFFIX = ".kpcache"
_ALIGNMENT = 64
_TRAILER = struct.Struct("<QI")


def cache_folder() -> Path:
    return Path(os.environ.get("KPCONV_CACHE") or platformdirs.user_cache_dir("kpconv"))


def cache_files() -> list[Path]:
    """The entries and the remains of unfinished ones; nothing else that the folder may hold."""
    return [*cache_folder().glob(f"*{_SUFFIX}"), *cache_folder().glob(f".*{_SUFFIX}.*.partial")]


def describe_cache() -> str:
    sizes = [file.stat().st_size for file in cache_files()]
    return f"{cache_folder()}: {len(sizes):,} entries, {sum(sizes) / 1e6:,.1f} MB"


def entry_path(source: Source, config: Config, shaped_by: Shapes) -> Path:
    if not (source.files or source.variant):
        raise ValueError(f"{source.name} is in no file, so it cannot be cached")
    files = []
    for file in source.files:
        status = file.stat()
        files.append([str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    settings = config.model_dump(mode="json", include=settings_that_shape(shaped_by))
    key = json.dumps(
        [_VERSION, files, source.variant, settings, CELLS in shaped_by and has_context(config)]
    )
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


_OPEN_AT_ONCE = 16


class CloudSet:
    """The clouds of a split, subsampled once and opened from the cache on demand."""

    def __init__(self, sources: Sequence[Source], config: Config) -> None:
        self.sources, self._config = sources, config
        self._paths = [entry_path(source, config, READING | CELLS) for source in sources]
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

    def _build(self, source: Source) -> tuple[dict, Arrays]:
        cells, counts = subsample_source(source, self._config, labelled=True)
        if missing := [name for name in self._config.batch_fields if name not in cells.fields]:
            raise DataError(
                f"{source.name} lacks the field {missing[0]!r}, which batch_fields names. "
                f"It has: {', '.join(next(iter(source.read())).fields) or 'none'}."
            )
        return asdict(counts), cells.arrays() if source.cached else {}

    def _load(self, cloud: int) -> Cells:
        source, path = self.sources[cloud], self._paths[cloud]
        if not source.cached:
            return subsample_source(source, self._config, labelled=True)[0]
        if not path.exists():  # The cache was cleared during the run.
            ensure_entry(path, functools.partial(self._build, source))
        return Cells.of(open_entry(path)[1])


def report_unlisted(unlisted: Counter[int], where: str) -> None:
    if unlisted := Counter({code: n for code, n in unlisted.items() if code != IGNORED}):
        counts = ", ".join(f"{code} ({count:,} points)" for code, count in sorted(unlisted.items()))
        _log.info("Ignored in the %s, since no class lists them: codes %s.", where, counts)
