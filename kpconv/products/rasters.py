"""A survey's rasters as GeoTIFF."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from kpconv.crs import as_written, horizontal_part, unit_name
from kpconv.io.ownership import Opener
from kpconv.products.pixels import BLOCK, overlaps
from kpconv.products.surfaces import Surfaces, Terrain
from kpconv.runtime import in_parallel

NO_DATA = -999999.0
SOFTWARE = {"TIFFTAG_SOFTWARE": "kpconv"}


@contextlib.contextmanager
def open_raster(path: Path) -> Iterator[rasterio.DatasetReader]:
    """Through a stream, since GDAL takes only names that are UTF-8."""
    with path.open("rb") as stream, rasterio.open(stream) as tiff:
        yield tiff


def write_rasters(
    paths: Sequence[Path],
    opener: Opener,
    terrain: Terrain,
    low: np.ndarray,
    high: np.ndarray,
    crs: str | None,
    metres_in_z: float,
) -> list[tuple[float, float, float]]:
    """A file for each of `Surfaces`. Returns the x, y and height of spikes and pits."""
    side, (width, height), bumps = terrain.pixels.side, high - low, []
    shared = {"driver": "GTiff", "width": width, "height": height, "count": 1}
    shared |= {"transform": rasterio.Affine(side, 0, low[0] * side, 0, -side, high[1] * side)}
    shared |= {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    heights = {"dtype": "float32", "nodata": NO_DATA, "predictor": 3, "crs": as_written(crs)}
    # The canopy is above the ground and not above a datum, so a warp must not shift it.
    flat = {"crs": as_written(horizontal_part(crs))}
    kinds = [heights, heights, heights | flat, {"dtype": "uint8", "nodata": 0} | flat]
    blocks = terrain.pixels.blocks
    around = {(i + di, j + dj) for i, j in blocks for di in (-1, 0, 1) for dj in (-1, 0, 1)}
    parts = [part for part in overlaps(low, high) if part[0] in around]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(rasterio.MemoryFile()) for _ in paths]
        with contextlib.ExitStack() as writing, rasterio.Env(GDAL_CACHEMAX=64):
            tiffs = [
                writing.enter_context(file.open(**shared, **kind))
                for file, kind in zip(files, kinds, strict=True)
            ]
            surfaces = in_parallel(lambda part: terrain.surfaces(part[0]), parts)
            for (key, in_block, (xs, ys)), rasters in zip(parts, surfaces, strict=True):
                window = Window(xs.start, height - ys.stop, xs.stop - xs.start, ys.stop - ys.start)
                for tiff, values in zip(tiffs, rasters, strict=True):
                    north_up = np.nan_to_num(values[in_block].T[::-1], nan=NO_DATA)
                    tiff.write(north_up, 1, window=window)
                corner = np.multiply(key, BLOCK) + [axis.start for axis in in_block]
                bumps += _bumps(rasters, in_block, corner, side)
            for tiff in tiffs:
                tiff.update_tags(**SOFTWARE)
            for tiff in tiffs[:3]:
                tiff.units = [unit_name(metres_in_z)]
            writing.close()
        for path, file in zip(paths, files, strict=True):
            with opener(path) as stream:
                stream.write(file.getbuffer())
    return bumps


def _bumps(
    surfaces: Surfaces, part: tuple, corner: np.ndarray, side: float
) -> list[tuple[float, float, float]]:
    """The pixel that stands highest above all those two pixels away, and the one deepest below."""
    z, found = surfaces.dtm[part], []
    if min(z.shape) < 5:
        return []
    ring = [z[i : len(z) - 4 + i, j : z.shape[1] - 4 + j] for i in (0, 2, 4) for j in (0, 2, 4)]
    middle = ring.pop(4)
    for sign, bound in ((1, np.max(ring, axis=0)), (-1, np.min(ring, axis=0))):
        excess = np.nan_to_num(sign * (middle - bound))
        if excess.max() > 0:
            x, y = (corner + np.unravel_index(excess.argmax(), excess.shape) + 2.5) * side
            found.append((float(x), float(y), sign * float(excess.max())))
    return found
