"""Keeps the decoded points of compressed files on disk, for a job that reads them again."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Set
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from kpconv.io.disk import GrowingArray, release

_OTHER_BYTES_FOR_A_POINT = 300  # that labelling may need in the temporary folder, and a margin


class _Store:
    """The points of several files end to end, as a file for each would use up the descriptors."""

    def __init__(self) -> None:
        self.growing: GrowingArray | None = GrowingArray()

    @functools.cached_property
    def bytes(self) -> np.ndarray:
        assert self.growing is not None
        growing, self.growing = self.growing, None
        return growing.finish()


class Decoded:
    def __init__(self, points: int) -> None:
        self._points, self._store = points, _Store()
        self._places: dict[tuple, tuple[_Store, slice]] = {}

    def has(self, path: Path) -> bool:
        return _version(path) in self._places

    def has_room_for(self, points: int, point_size: int) -> bool:
        needed = points * point_size + _OTHER_BYTES_FOR_A_POINT * max(self._points, points)
        return shutil.disk_usage(tempfile.gettempdir()).free > needed

    def keep(self, path: Path, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Pass the chunks on. They count only if all of them come."""
        if self._store.growing is None:  # It has been read from.
            self._store = _Store()
        version, store, growing = _version(path), self._store, self._store.growing
        assert growing is not None
        start = growing.rows
        for points in chunks:
            growing.append(points.ravel())
            yield points
        self._places[version] = store, slice(start, growing.rows)

    def read(self, path: Path, point_size: int, step: int) -> Iterator[np.ndarray]:
        store, place = self._places[_version(path)]
        points = store.bytes[place].reshape(-1, point_size)
        for first in range(0, len(points), step):
            chunk = points[first : first + step].copy()
            release(points)
            yield chunk


# Readers on other threads see it too, since `run_ahead` passes its caller's context on.
_job: ContextVar[tuple[Set[Path], Decoded] | None] = ContextVar("decoded", default=None)


def keeper_of(path: Path) -> Decoded | None:
    job = _job.get()
    return job[1] if job and path in job[0] else None


@contextlib.contextmanager
def decoding_once(paths: Set[Path], points: int) -> Iterator[None]:
    """Within this, each of the files is decoded once, if the disk has room beside `points` more."""
    outer = _job.get()
    token = _job.set(outer if outer and paths <= outer[0] else (paths, Decoded(points)))
    try:
        yield
    finally:
        _job.reset(token)


def _version(path: Path) -> tuple:
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns
