"""Keeps the decoded points of compressed files on disk, for a job that reads them again."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Set
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from kpconv.io.disk import GrowingArray, release

_OTHER_BYTES_FOR_A_POINT = 300  # that labelling may need in the temporary folder, and a margin


class Decoded:
    """The rows of several files, end to end. It takes no more once any is read back."""

    def __init__(self, points: int) -> None:
        self._reserve = _OTHER_BYTES_FOR_A_POINT * points
        self._growing, self._bytes = GrowingArray(), np.empty(0, np.uint8)
        self._places: dict[tuple, slice] = {}

    def has(self, path: Path) -> bool:
        return _version(path) in self._places

    def has_room_for(self, points: int, point_size: int) -> bool:
        needed = points * point_size + max(self._reserve, _OTHER_BYTES_FOR_A_POINT * points)
        return not len(self._bytes) and shutil.disk_usage(tempfile.gettempdir()).free > needed

    def keep(self, path: Path, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Pass the chunks on. They count only if all of them come."""
        version, start = _version(path), self._growing.rows
        for points in chunks:
            self._growing.append(points.ravel())
            yield points
        self._places[version] = slice(start, self._growing.rows)

    def read(self, path: Path, point_size: int, step: int) -> Iterator[np.ndarray]:
        if not len(self._bytes):
            self._bytes = self._growing.finish()
        points = self._bytes[self._places[_version(path)]].reshape(-1, point_size)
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
    token = _job.set((paths, Decoded(points)))
    try:
        yield
    finally:
        _job.reset(token)


def _version(path: Path) -> tuple:
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns
