"""Gathers classified points into pixels that lie on one grid for the whole survey.

Pixel (i, j) covers x from i to i + 1 times its side, and y likewise. Sums are integers, so the
order in which the points come changes nothing.
"""

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from kpconv.data.blocks import group
from kpconv.data.labels import LAS_VEGETATION, is_among
from kpconv.io.disk import release, zeros
from kpconv.products.codes import TERRAIN

BLOCK = 256  # pixels along a block. Only blocks that hold points exist.
_STEPS = 1024  # in a pixel's side, and in a unit of height
_EDGE = 1e-6  # of a pixel. Rounding must not move a point that lies on an edge.
_LIFT = 1 << 50  # makes every height positive, so that zero can mean no point
_SUMS = {"count": np.int32, "x": np.int32, "y": np.int32, "z": np.int64}
_LAYERS = np.dtype(
    [(n, t, (BLOCK, BLOCK)) for n, t in (_SUMS | {"top": np.int64, "canopy": np.int64}).items()]
)
_BLOCKS_IN_A_FILE = 16


class Pixels:
    def __init__(self, side: float, metres: float) -> None:
        """A pixel's side in the unit of the points, and in metres."""
        self.side, self.metres = side, metres
        self.blocks: dict[tuple[int, int], np.ndarray] = {}
        self._files: list[np.ndarray] = []  # The blocks of a large survey would not fit in memory.
        self._lock = threading.Lock()  # Several threads may add.

    def places(self, xy: np.ndarray) -> np.ndarray:
        """(N, 2) in pixels, with fractions."""
        return xy / self.side + _EDGE

    def add(self, xyz: np.ndarray, codes: np.ndarray, is_ground: np.ndarray | None = None) -> None:
        """Noise must have been left out. By default, the codes say which points are terrain."""
        x, y = (np.floor(self.places(xyz[:, axis]) * _STEPS).astype(np.int64) for axis in (0, 1))
        z = np.rint(xyz[:, 2] * _STEPS).astype(np.int64)
        is_ground = is_among(codes, TERRAIN) if is_ground is None else is_ground
        is_plant = is_among(codes, LAS_VEGETATION)
        for key, rows in by_block(x // _STEPS, y // _STEPS):
            bx, by, bz = x.take(rows), y.take(rows), z.take(rows)
            pixel = (bx // _STEPS - key[0] * BLOCK) * BLOCK + by // _STEPS - key[1] * BLOCK
            # The code rides in the last byte, so the highest point brings its own along.
            tops = (bz + _LIFT) * 256 + codes.take(rows)
            plants, ground = np.flatnonzero(is_plant[rows]), np.flatnonzero(is_ground[rows])
            within = (values.take(ground) & (_STEPS - 1) for values in (bx, by))
            terms = np.ones(len(ground)), *within, bz.take(ground)
            with self._lock:
                block, ground = self._block(key), pixel.take(ground)
                np.maximum.at(block["top"].ravel(), pixel, tops)
                np.maximum.at(block["canopy"].ravel(), pixel[plants], (bz[plants] + _LIFT) * 256)
                for (name, dtype), values in zip(_SUMS.items(), terms, strict=True):
                    np.add.at(block[name].ravel(), ground, values.astype(dtype))
        release(*self._files)

    def _block(self, key: tuple[int, int]) -> np.ndarray:
        if key not in self.blocks:
            if (place := len(self.blocks) % _BLOCKS_IN_A_FILE) == 0:
                self._files.append(zeros((_BLOCKS_IN_A_FILE,), _LAYERS))
            self.blocks[key] = self._files[-1][place, ...]
        return self.blocks[key]

    def ground(self, low: np.ndarray, high: np.ndarray, step: int = 1) -> np.ndarray:
        """(3, X, Y): the mean x, y and z of the ground in squares of `step` pixels, or NaN.

        The window runs from pixel `low` up to `high`. x and y count squares from its corner.
        """
        count = self._window("count", low, high).astype(np.int64)
        x, y, z = (self._window(name, low, high) / _STEPS for name in "xyz")
        if step > 1:
            x += count * (np.arange(len(x)) % step)[:, None]
            y += count * (np.arange(y.shape[1]) % step)
            count, x, y, z = (
                np.add.reduceat(
                    np.add.reduceat(a, np.arange(0, len(a), step)),
                    np.arange(0, a.shape[1], step),
                    1,
                )
                for a in (count, x / step, y / step, z)
            )
        means = np.array([x, y, z]) / np.where(count > 0, count, np.nan)
        means[:2] += np.indices(count.shape)
        return means

    def highest(
        self, name: str, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the "top" or the "canopy": each pixel's greatest z, or NaN, and that point's code."""
        packed = self._window(name, low, high)
        return np.where(packed, ((packed >> 8) - _LIFT) / _STEPS, np.nan), packed.astype(np.uint8)

    def _window(self, name: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        window = np.zeros(high - low, _LAYERS[name].base)
        for key, in_block, in_window in overlaps(low, high):
            if key in self.blocks:
                window[in_window] = self.blocks[key][name][in_block]
        if len(self._files) > 4:
            release(*self._files)
        return window


def by_block(i: np.ndarray, j: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Each block that holds some of these pixels, and which."""
    order, keys, bounds = group(np.array([i // BLOCK, j // BLOCK]).T)
    for (x, y), (start, end) in zip(keys.tolist(), bounds, strict=True):
        yield (x, y), order[start:end]


def overlaps(low: np.ndarray, high: np.ndarray) -> Iterator[tuple[tuple, tuple, tuple]]:
    """Each block that a window meets, and their common part as slices of the one and the other."""
    for key in itertools.product(*map(range, low // BLOCK, (high - 1) // BLOCK + 1)):
        corner = np.array(key) * BLOCK
        first, end = np.maximum(low, corner), np.minimum(high, corner + BLOCK)
        in_block, in_window = (tuple(map(slice, first - at, end - at)) for at in (corner, low))
        yield key, in_block, in_window
