"""Arrays that may be larger than memory."""

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from kpconv.errors import DataError

_MOST_BYTES_IN_MEMORY = 4 << 20
_ROWS_AT_ONCE = 400_000


@contextlib.contextmanager
def _naming_the_folder() -> Iterator[None]:
    """A temporary file has no name, so its failure would be blamed on the output's disk."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot use the temporary folder {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to one with room for about 200 bytes a point, and 100 MB more."
        ) from None


class GrowingArray:
    """Rows are appended in memory at first, then in a temporary file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self.rows = 0
        self._failure: OSError | None = None

    def append(self, rows: np.ndarray) -> None:
        self._dtype, self._row_shape = rows.dtype, rows.shape[1:]
        with self._using_the_file():
            self._file.write(np.ascontiguousarray(rows).data if rows.nbytes else b"")
        self.rows += len(rows)

    def finish(self) -> np.ndarray:
        """All the rows. `append` must have been called, if only with none, to set their type."""
        with self._using_the_file(), self._file as file:
            size = file.tell()
            file.seek(0)  # Also flushes.
            in_memory = size <= _MOST_BYTES_IN_MEMORY
            buffer = bytearray(file.read()) if in_memory else mmap.mmap(file.fileno(), size)
        return np.ndarray((self.rows, *self._row_shape), self._dtype, buffer)

    @contextlib.contextmanager
    def _using_the_file(self) -> Iterator[None]:
        """A write that failed may have left part of its rows, which would shift all later ones."""
        with _naming_the_folder():
            if self._failure:
                raise self._failure
            try:
                yield
            except OSError as error:
                self._failure = error
                with contextlib.suppress(OSError):
                    self._file.close()
                raise


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    # The space is really taken, so that a full disk is an error now and not a crash later.
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MOST_BYTES_IN_MEMORY and hasattr(os, "posix_fallocate"):
        with _naming_the_folder(), tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, size)
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))
    array = GrowingArray()
    for rows in row_slices(shape[0]):
        array.append(np.zeros((rows.stop - rows.start, *shape[1:]), dtype))
    return array.finish()


def release(*arrays: np.ndarray) -> None:
    """Give back the pages of mapped arrays. Their values stay, and are read again on use."""
    for array in arrays:
        while isinstance(array.base, np.ndarray):
            array = array.base
        if isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A copy of some rows. The system maps whole megabytes around each, so they go back at once."""
    values = array.take(rows, axis=0)
    release(array)
    return values


def row_slices(rows: int) -> Iterator[slice]:
    """At least one slice, and together all rows."""
    for first in range(0, max(rows, 1), _ROWS_AT_ONCE):
        yield slice(first, min(first + _ROWS_AT_ONCE, rows))
