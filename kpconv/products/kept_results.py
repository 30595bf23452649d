"""What was found in a piece of a survey, kept on disk, so that an edit redoes only its own.

The files are a cache. Each is named after what it was made from, so none can be out of date.
"""

import io
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from kpconv.io.files import write_atomically

SUFFIX = ".v1"  # the format's version


class Caches(NamedTuple):
    """Their folders."""

    terrain: Path
    shores: Path
    objects: Path


def save_arrays(folder: Path, mark: str, arrays: Iterable[np.ndarray]) -> None:
    """Each holds numbers or shapes."""
    members = {}
    for number, array in enumerate(arrays):
        if array.dtype == object:
            whole = shapely.GeometryCollection(list(array))
            members[f"shapes {number}"] = np.frombuffer(whole.wkb, np.uint8)
        else:
            members[f"numbers {number}"] = array
    np.savez(content := io.BytesIO(), **members)  # type: ignore[arg-type]
    with write_atomically(folder / f"{mark}{SUFFIX}") as stream:
        stream.write(zlib.compress(content.getbuffer(), 1))


def load_arrays(folder: Path, mark: str) -> list[np.ndarray] | None:
    """None if they are lost or damaged."""
    try:
        members = np.load(io.BytesIO(zlib.decompress((folder / f"{mark}{SUFFIX}").read_bytes())))
        return [
            shapely.get_parts(shapely.from_wkb(array.tobytes())) if "shapes" in name else array
            for name, array in members.items()
        ]
    except (OSError, ValueError, zlib.error, zipfile.BadZipFile):
        return None


def has_arrays(folder: Path, mark: str) -> bool:
    return (folder / f"{mark}{SUFFIX}").exists()


def remove_unused(folder: Path, marks: set[str]) -> None:
    for path in folder.glob(f"*{SUFFIX}"):
        if path.stem not in marks:
            path.unlink(missing_ok=True)
