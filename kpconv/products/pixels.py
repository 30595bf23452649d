"""Gathers classified points into pixels that lie on one grid for the whole survey.

Pixel (i, j) covers x from i to i + 1 times its side, and y likewise. Sums are integers, so the
order in which the points come changes nothing.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np

from kpconv.data.blocks import group
from kpconv.data.labels import LAS_UNCLASSIFIED, LAS_VEGETATION, LAS_WATER, is_among
from kpconv.io.disk import release, zeros
from kpconv.products.codes import LAS_BED, LAS_BUILDING, TERRAIN

BLOCK = 256  # pixels along a block. Only blocks that hold points exist.
_STEPS = 1024  # in a pixel's side, and in a unit of height
_EDGE = 1e-6  # of a pixel. Rounding must not move a point that lies on an edge.
_LIFT = 1 << 50  # makes every height positive, so that zero can mean no point
_SUMS = {"count": np.int32, "x": np.int32, "y": np.int32, "z": np.int64}
_HIGHEST = ("top", "canopy", "roof")
_LAYERS = {
    **_SUMS,
    **{f"water_{name}": dtype for name, dtype in _SUMS.items()},
    **dict.fromkeys(_HIGHEST, np.int64),
    "bed": np.int32,
    "roof_count": np.int32,
}
_LAYERS_IN_A_FILE = 8, 128  # the fewest and the most
_BED_SQUARE = 4  # metres. In such a square, a measured bed takes the place of the water.
_LAND_SQUARE = 8  # metres. Such a square counts as surveyed if it holds any point.

Key = tuple[int, int]  # of a block


class Pixels:
    def __init__(self, side: float, metres: float) -> None:
        """A pixel's side in the unit of the points, and in metres."""
        self.side, self.metres = side, metres
        self.blocks: dict[Key, dict[str, np.ndarray]] = {}  # A layer of zeros may be missing.
        self._files: list[np.ndarray] = []  # The blocks of a large survey would not fit in memory.
        self._spare_layers = defaultdict[type, list[np.ndarray]](list)
        self._coarse = defaultdict[Key, dict[int, np.ndarray]](dict)  # by the side of a square
        self._lock = threading.Lock()  # Several threads may add.

    def places(self, xy: np.ndarray) -> np.ndarray:
        """(N, 2) in pixels, with fractions."""
        return xy / self.side + _EDGE

    def add(self, xyz: np.ndarray, codes: np.ndarray, is_ground: np.ndarray | None = None) -> None:
        """Noise must have been left out. By default, the codes say which points are terrain."""
        x, y = (np.floor(self.places(xyz[:, axis]) * _STEPS).astype(np.int64) for axis in (0, 1))
        z = np.rint(xyz[:, 2] * _STEPS).astype(np.int64)
        is_ground = is_among(codes, TERRAIN) if is_ground is None else is_ground
        is_water = is_ground & (codes == LAS_WATER)
        # Plants are one class here, since their bands wait for the terrain.
        is_plant = is_among(codes, LAS_VEGETATION)
        codes = np.where(is_plant, np.uint8(LAS_VEGETATION[-1]), codes.clip(min=LAS_UNCLASSIFIED))
        for key, rows in by_block(x // _STEPS, y // _STEPS):
            bx, by, bz, own_codes = x.take(rows), y.take(rows), z.take(rows), codes.take(rows)
            pixel = (bx // _STEPS - key[0] * BLOCK) * BLOCK + by // _STEPS - key[1] * BLOCK
            plants, bed = np.flatnonzero(is_plant[rows]), np.flatnonzero(own_codes == LAS_BED)
            roofs = np.flatnonzero(own_codes == LAS_BUILDING)
            terms = {
                # The code rides in the last byte, so the highest point brings its own along.
                "top": (pixel, (bz + _LIFT) * 256 + own_codes),
                "canopy": (pixel[plants], (bz[plants] + _LIFT) * 256),
                "bed": (pixel[bed], np.ones(len(bed))),
                "roof": (pixel[roofs], (bz[roofs] + _LIFT) * 256),
                "roof_count": (pixel[roofs], np.ones(len(roofs))),
            }
            for prefix, mask in (
                ("", is_ground[rows] & ~is_water[rows]),
                ("water_", is_water[rows]),
            ):
                some = np.flatnonzero(mask)
                within = (values.take(some) & (_STEPS - 1) for values in (bx, by))
                sums, at = (np.ones(len(some)), *within, bz.take(some)), pixel.take(some)
                terms |= {prefix + name: (at, s) for name, s in zip(_SUMS, sums, strict=True)}
            with self._lock:
                for name, (at, values) in terms.items():
                    if len(at):
                        layer = self._layer(key, name).ravel()
                        _joining(name).at(layer, at, values.astype(layer.dtype, copy=False))
        self.release()

    def merge(self, key: Key, name: str, corner: Sequence[int], values: np.ndarray) -> None:
        """Take in a part of a layer of other points, as if these had been added."""
        part = tuple(map(slice, corner, np.add(corner, values.shape)))
        with self._lock:
            own = self._layer(key, name)[part]
            _joining(name)(own, values.astype(own.dtype, copy=False), out=own)

    def absorb(self, other: "Pixels") -> None:
        for key in other.blocks:
            for part in other.used_parts(key):
                self.merge(key, *part)
            self.release()

    def used_parts(self, key: Key) -> Iterator[tuple[str, tuple[int, int], np.ndarray]]:
        """Each layer of a block: its name, and the corner and values of the part with points."""
        block = self.blocks[key]
        rows, columns = (np.flatnonzero(block["top"].any(axis=axis)) for axis in (1, 0))
        for name in sorted(block):
            values = block[name][rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            yield name, (int(rows[0]), int(columns[0])), values
        self.release()

    def release(self) -> None:
        """Give the memory back. The values stay."""
        release(*self._files)

    def _layer(self, key: Key, name: str) -> np.ndarray:
        """To be written to."""
        block, spare = self.blocks.setdefault(key, {}), self._spare_layers[_LAYERS[name]]
        if name not in block:
            if not spare:
                count = int(np.clip(sum(map(len, self._files)), *_LAYERS_IN_A_FILE))
                self._files.append(zeros((count, BLOCK, BLOCK), _LAYERS[name]))
                spare += list(self._files[-1])
            block[name] = spare.pop()
        self._coarse.pop(key, None)
        return block[name]

    def ground(self, low: np.ndarray, high: np.ndarray, step: int = 1) -> np.ndarray:
        """(3, X, Y): the mean x, y and z of the ground in squares of `step` pixels, or NaN.

        The window runs from pixel `low` up to `high`, which are multiples of `step`, as a block's
        side is. x and y count squares from its corner.
        """
        sums = np.zeros((len(_SUMS), *(high - low) // step))
        for key, in_block, in_window in overlaps(low // step, high // step, BLOCK // step):
            if key in self.blocks:
                layers = self._ground_sums(key) if step == 1 else self._coarse_sums(key, step)
                for total, layer in zip(sums, layers, strict=True):
                    total[in_window] = layer[in_block]
        self._release_if_large()
        means = sums[1:] / _STEPS / np.where(sums[0] > 0, sums[0], np.nan)
        means[:2] = means[:2] / step + np.indices(sums[0].shape)
        return means

    def _ground_sums(self, key: Key) -> list[np.ndarray]:
        """Water is terrain only where no bed was measured."""
        block = self.blocks[key]
        sums = [block.get(name, _NOTHING) for name in _SUMS]
        if "water_count" not in block:
            return sums
        side = self.square(_BED_SQUARE)
        is_open = _in_squares(block.get("bed", _NOTHING), side) == 0
        is_open = is_open.repeat(side, axis=0).repeat(side, axis=1)
        waters = [block.get(f"water_{name}", _NOTHING) * is_open for name in _SUMS]
        return [land + water for land, water in zip(sums, waters, strict=True)]

    def _coarse_sums(self, key: Key, step: int) -> np.ndarray:
        if step not in self._coarse[key]:
            count, x, y, z = self._ground_sums(key)
            within = np.arange(BLOCK) % step * _STEPS
            layers = count, x + count * within[:, None], y + count * within, z
            self._coarse[key][step] = np.array([_in_squares(layer, step) for layer in layers])
        return self._coarse[key][step]

    def highest(
        self, name: str, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of "top", "canopy" or "roof": each pixel's greatest z, or NaN, and that point's code."""
        packed = self.window(name, low, high)
        return np.where(packed, ((packed >> 8) - _LIFT) / _STEPS, np.nan), packed.astype(np.uint8)

    def mean_heights(self, prefix: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Of the ground, or with the `prefix` "water_" of the water. 0 where there is none."""
        count, total = (self.window(prefix + name, low, high) for name in ("count", "z"))
        return total / _STEPS / np.maximum(count, 1)

    def window(self, name: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """A layer as it is stored, from pixel `low` up to `high`."""
        window = np.zeros(high - low, _LAYERS[name])
        for key, in_block, in_window in overlaps(low, high):
            if name in self.blocks.get(key, ()):
                window[in_window] = self.blocks[key][name][in_block]
        self._release_if_large()
        return window

    def bounds(self, name: str, low: np.ndarray, high: np.ndarray, step: int = 1) -> np.ndarray:
        """(2, 2): the part of a window that has a layer's points, on multiples of `step`."""
        is_used = self.window(name, low, high) != 0
        used = [np.flatnonzero(is_used.any(axis=axis)) for axis in (1, 0)]
        if not len(used[0]):
            return np.array([low, low])
        first, last = low + np.transpose([(each[0], each[-1]) for each in used])
        return np.array([first // step, last // step + 1]) * step

    def area(self) -> float:
        """The square metres of the land that has points."""
        side = self.square(_LAND_SQUARE)
        squares = (_in_squares(block["top"] > 0, side) for block in self.blocks.values())
        return sum(map(np.count_nonzero, squares)) * (side * self.metres) ** 2

    def square(self, metres: float) -> int:
        """The side in pixels that is nearest to that length, of those that divide a block."""
        return int(np.clip(2 ** np.rint(np.log2(metres / self.metres)), 1, BLOCK))

    def _release_if_large(self) -> None:
        if len(self.blocks) > 64:
            self.release()


_NOTHING = np.zeros((BLOCK, BLOCK), np.int32)


def _joining(layer: str) -> np.ufunc:
    return np.maximum if layer in _HIGHEST else np.add


def _in_squares(layer: np.ndarray, side: int) -> np.ndarray:
    """The sums over squares of `side` pixels."""
    rows = layer.reshape(-1, side, BLOCK).sum(axis=1, dtype=np.int64)
    return rows.reshape(len(rows), -1, side).sum(axis=2)


def is_near_any(key: Key, keys: Container[Key]) -> bool:
    """Whether a block, or one that touches it, is among those."""
    return any(near in keys for near in itertools.product(*(range(k - 1, k + 2) for k in key)))


def by_block(i: np.ndarray, j: np.ndarray) -> Iterator[tuple[Key, np.ndarray]]:
    """Each block that holds some of these pixels, and which."""
    order, keys, bounds = group(np.array([i // BLOCK, j // BLOCK]).T)
    for (x, y), (start, end) in zip(keys.tolist(), bounds, strict=True):
        yield (x, y), order[start:end]


def overlaps(
    low: np.ndarray, high: np.ndarray, side: int = BLOCK
) -> Iterator[tuple[tuple, tuple, tuple]]:
    """Each block that a window meets, and their common part as slices of the one and the other."""
    for key in itertools.product(*map(range, low // side, (high - 1) // side + 1)):
        corner = np.array(key) * side
        first, end = np.maximum(low, corner), np.minimum(high, corner + side)
        in_block, in_window = (tuple(map(slice, first - at, end - at)) for at in (corner, low))
        yield key, in_block, in_window
