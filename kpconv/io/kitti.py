"""A KITTI scan: float32 x, y, z and remission, with no header."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError

_POINT_SIZE = 16


def read(path: Path, columns: Sequence[str]) -> Iterator[Cloud]:
    with path.open("rb") as stream:
        if stream.read(3) == b"CCB":
            raise DataError(f"{path} is a CloudCompare project. Save the cloud as LAS or PLY.")
    if path.stat().st_size % _POINT_SIZE:
        raise DataError(
            f"{path} is cut short or is not a KITTI scan: its size is not a multiple of "
            f"{_POINT_SIZE} bytes."
        )
    rows = np.fromfile(path, "<f4").reshape(-1, 4)
    yield Cloud(rows[:, :3], {"remission": rows[:, 3]}, name=str(path))
