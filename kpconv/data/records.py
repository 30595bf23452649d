"""Points as records, which wait on disk until their block's turn comes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kpconv.geometry.extension import extension
from kpconv.io.disk import GrowingArray, release
from kpconv.specs import BUCKET_IN_CELLS

BLOCK_IN_BUCKETS = 32
HALO = -1  # the index that marks a point as borrowed from an adjoining file
# For a network with a context, positions are rounded to these. A point on a cell's edge is then in
# one cell whatever its file's offset, and a cell's mean is the same in any order of its points.
STEPS_IN_A_METRE = 1e6


class Points(NamedTuple):
    """Usable points, with a row in each array."""

    xyz: np.ndarray  # float64, in metres
    channels: np.ndarray  # float32
    indices: np.ndarray  # int32: among all that were read, or HALO
    labels: np.ndarray  # int16
    fields: np.ndarray  # records, for `Batch.fields`

    def take(self, rows: np.ndarray) -> "Points":
        return Points(*(column.take(rows, axis=0) for column in self))


class Records(NamedTuple):
    """Points in the order of their blocks."""

    rows: np.ndarray  # with a field for each of `Points`, and for the number of their file
    blocks: np.ndarray  # (B, 4): x, y, first row, last row + 1

    @classmethod
    def of(cls, points: Points, file: int, cell_size: float) -> "Records":
        files = np.broadcast_to(np.int32(file), len(points.xyz))
        columns = points._asdict() | {"file": files}
        layout = np.dtype([(name, v.dtype, v.shape[1:]) for name, v in columns.items()])
        rows, blocks = extension().rows_by_square(
            points.xyz, list(columns.values()), cell_size, BLOCK_IN_BUCKETS * BUCKET_IN_CELLS
        )
        return cls(rows.view(layout).ravel(), blocks)


class PointsByBlock:
    """Records on disk in order of arrival, and which runs of them are in each block."""

    def __init__(self) -> None:
        self._records = GrowingArray()
        self._runs: dict[tuple, list[np.ndarray]] = defaultdict(list)
        self._pending: list[tuple[tuple, np.ndarray]] = []

    def add(self, records: Records) -> None:
        places, runs = records.blocks[:, :2].tolist(), records.blocks[:, 2:] + self._records.rows
        self._pending += zip(map(tuple, places), runs, strict=True)
        self._records.append(records.rows)

    @contextlib.contextmanager
    def whole_or_nothing(self) -> Iterator[None]:
        """Points are added within this, and count only if it ends without an error."""
        self._pending = []
        yield
        for block, run in self._pending:
            self._runs[block].append(run)

    def blocks(self) -> Iterator[np.ndarray]:
        """The points of each block in turn. With no points at all, there is one empty block."""
        records = self._records.finish()
        # As plain bytes, which NumPy copies much faster than it does fields.
        plain = records.view(f"V{records.itemsize}")
        for runs in [self._runs[block] for block in sorted(self._runs)] or [[np.zeros(2, int)]]:
            yield np.concatenate([plain[start:end] for start, end in runs]).view(records.dtype)
            release(records)
