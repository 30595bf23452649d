"""The levels of a pyramid that pools by cell, as a plan takes them: with no padded table."""

from typing import NamedTuple

import numpy as np

_NO_PARENTS = np.empty(0, np.int32)


class Level(NamedTuple):
    xyz: np.ndarray  # (N, 3) float64
    starts: np.ndarray  # (N + 1,) int32: where each point's neighbours begin among the `supports`
    supports: np.ndarray  # int32
    parents: np.ndarray = _NO_PARENTS  # (N,) int32: each point's row in the next level

    @property
    def linked(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.xyz, self.starts, self.supports

    @classmethod
    def of_table(cls, xyz: np.ndarray, neighbors: np.ndarray) -> "Level":
        """From a table (N, H) that is padded with N."""
        is_real, starts = neighbors < len(xyz), np.zeros(len(xyz) + 1, np.int32)
        np.cumsum(np.count_nonzero(is_real, axis=1), out=starts[1:])
        return cls(xyz.astype(np.float64), starts, neighbors[is_real].astype(np.int32, copy=False))
