"""The grid of a survey's rasters, and writing them as GeoTIFF."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.frame import frame_of
from kpconv.errors import DataError, KPConvError
from kpconv.io.files import write_atomically
from kpconv.io.formats import read_extent
from kpconv.products.pixels import BLOCK, Pixels, overlaps
from kpconv.products.surfaces import Surfaces, Terrain
from kpconv.runtime import in_parallel

NO_DATA = -999999.0
SOFTWARE = {"TIFFTAG_SOFTWARE": "kpconv"}
_RESOLUTIONS = np.array([0.1, 0.25, 0.5, 1, 2, 5])
_POINTS_IN_A_PIXEL = 3
_MOST_PIXELS_ALONG, _WIDEST_SEAM = 100_000, 10  # pixels


def propose_resolution(density: float) -> float:
    """In metres, from the points on a square metre."""
    ideal = (_POINTS_IN_A_PIXEL / max(density, 1e-9)) ** 0.5
    return float(_RESOLUTIONS[np.abs(np.log(_RESOLUTIONS / ideal)).argmin()])


def map_scales(cloud: Cloud, config: Config) -> tuple[float, float]:
    """The metres in a unit of the map, and in a unit of height."""
    frame = frame_of(cloud, config)
    if frame.globe or frame.up != "z":
        raise DataError(
            f"{cloud.name} is not on a map with z up, which rasters need. "
            "Reproject it to a system in metres or feet, such as its UTM zone."
        )
    return frame.scales[0], frame.scales[2]


@dataclass(frozen=True)
class Layout:
    """Where a survey's files lie. Every process and every attempt finds the same."""

    boxes: np.ndarray  # (files, 2, 2): the lowest and highest x and y, in the files' units
    density: float  # of the typical point's file

    @classmethod
    def of(cls, paths: Sequence[Path], config: Config) -> "Layout":
        boxes, densities, sizes = [], [], []
        for path in paths:
            with contextlib.suppress(KPConvError, OSError):  # It is reported in its own turn.
                for trust_header in (True, False):
                    cloud, corners, points = read_extent(path, config.columns, trust_header)
                    area = np.prod(np.diff(corners[:, :2] * map_scales(cloud, config)[0], axis=0))
                    if points > area / 10:  # Otherwise a stray point may have set the box.
                        break
                if area > 0:
                    boxes.append(corners[:, :2])
                    densities.append(points / area)
                    sizes.append(points)
        typical = np.quantile(densities or 1, 0.5, weights=sizes or None, method="inverted_cdf")
        return cls(np.reshape(boxes, (-1, 2, 2)), float(typical))

    def window(self, box: np.ndarray, pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
        """The pixels of a file's box, and of the seam up to the next file's."""
        (low, high), others = (np.floor(pixels.places(b)).astype(int) for b in (box, self.boxes))
        high += 1
        for axis in (0, 1):
            beside = (others[:, 0, 1 - axis] < high[1 - axis]) & (
                others[:, 1, 1 - axis] >= low[1 - axis]
            )
            seams = others[beside, 0, axis] - high[axis]
            high[axis] += seams[(seams >= 0) & (seams <= _WIDEST_SEAM)].max(initial=0)
        if (high - low).max() > _MOST_PIXELS_ALONG:
            raise DataError(
                f"The rasters would be {(high - low).max():,} pixels long; the limit is "
                f"{_MOST_PIXELS_ALONG:,}. Remove stray points, or give a larger --resolution."
            )
        return low, high


def write_rasters(
    paths: Sequence[Path], terrain: Terrain, low: np.ndarray, high: np.ndarray, crs: str | None
) -> list[tuple[float, float, float]]:
    """A file for each of `Surfaces`. Returns the x, y and height of spikes and pits."""
    side, (width, height), bumps = terrain.pixels.side, high - low, []
    shared = {"driver": "GTiff", "width": width, "height": height, "count": 1, "crs": crs}
    shared |= {"transform": rasterio.Affine(side, 0, low[0] * side, 0, -side, high[1] * side)}
    shared |= {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    kinds = [{"dtype": "float32", "nodata": NO_DATA, "predictor": 3}] * 3
    kinds += [{"dtype": "uint8", "nodata": 0}]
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
            writing.close()
        for path, file in zip(paths, files, strict=True):
            with write_atomically(path) as stream:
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


def is_our_raster(path: Path) -> bool:
    try:
        with rasterio.open(path) as tiff:
            return SOFTWARE.items() <= tiff.tags().items()
    except rasterio.errors.RasterioError:
        return False
