"""A terrain whose pieces are kept on disk, so that an edit makes only its own piece again.

They are a cache. Each is named after what it was made from, so none can be out of date.
"""

import contextlib
import functools
import zlib
from pathlib import Path

import numpy as np

from kpconv.io.files import write_atomically
from kpconv.products.kept_results import SUFFIX
from kpconv.products.pixels import Key, Pixels
from kpconv.products.sums import digest_arrays
from kpconv.products.surfaces import RIM, Terrain, bounds_of


class KeptTerrain(Terrain):
    def __init__(self, pixels: Pixels, metres_in_z: float, folder: Path) -> None:
        super().__init__(pixels, metres_in_z)
        self._folder = folder
        self.mark = functools.cache(lambda piece: digest_arrays(self.inputs(piece)))

    def _interpolate(self, piece: Key) -> np.ndarray:
        path, (low, high) = self._folder / f"{self.mark(piece)}{SUFFIX}", bounds_of(piece, RIM)
        # The first bytes of all the heights come first, and so on, which compresses far better.
        with contextlib.suppress(OSError, ValueError, zlib.error):
            planes = np.frombuffer(zlib.decompress(path.read_bytes()), np.uint8)
            return planes.reshape(4, -1).T.copy().view("<f4").reshape(high - low)
        heights = super()._interpolate(piece)
        planes = heights.astype("<f4", order="C").view(np.uint8).reshape(-1, 4).T
        with write_atomically(path) as stream:
            stream.write(zlib.compress(planes.tobytes(), 1))
        return heights
