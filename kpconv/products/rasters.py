"""A survey's rasters as GeoTIFF."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from kpconv.crs import as_written, horizontal_part, unit_name
from kpconv.products.facts import Facts
from kpconv.products.scene import Scene
from kpconv.products.sums import name_of
from kpconv.runtime import in_parallel

NO_DATA = -999999.0
SOFTWARE = {"TIFFTAG_SOFTWARE": "kpconv"}


@contextlib.contextmanager
def open_raster(path: Path) -> Iterator[rasterio.DatasetReader]:
    """Through a stream, since GDAL takes only names that are UTF-8."""
    with path.open("rb") as stream, rasterio.open(stream) as tiff:
        yield tiff


def render_rasters(scene: Scene, facts: Facts) -> tuple[list[bytes], Facts]:
    """A tile's file for each of `Surfaces`; and its facts, with what they were made from."""
    side, (low, high), parts = facts.side, np.array(facts.window), scene.parts(facts)
    width, height = high - low
    shared = {"driver": "GTiff", "width": width, "height": height, "count": 1}
    shared |= {"transform": rasterio.Affine(side, 0, low[0] * side, 0, -side, high[1] * side)}
    shared |= {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    heights = {"dtype": "float32", "nodata": NO_DATA, "predictor": 3, "crs": as_written(facts.crs)}
    # The canopy is above the ground and not above a datum, so a warp must not shift it.
    flat = {"crs": as_written(horizontal_part(facts.crs))}
    kinds = [heights, heights, heights | flat, {"dtype": "uint8", "nodata": 0} | flat]

    scene.terrain.prepare(part.key for part in parts)
    scene.keep_objects(part.key for part in parts)
    made, marks = in_parallel(lambda part: (scene.surfaces(part), scene.marks(part)), parts), {}
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(rasterio.MemoryFile()) for _ in kinds]
        with contextlib.ExitStack() as writing, rasterio.Env(GDAL_CACHEMAX=64):
            tiffs = [
                writing.enter_context(file.open(**shared, **kind))
                for file, kind in zip(files, kinds, strict=True)
            ]
            for (key, _, (xs, ys)), (surfaces, own_marks) in zip(parts, made, strict=True):
                marks[name_of(key)] = own_marks
                window = Window(xs.start, height - ys.stop, xs.stop - xs.start, ys.stop - ys.start)
                for tiff, values in zip(tiffs, surfaces, strict=True):
                    tiff.write(np.nan_to_num(values.T[::-1], nan=NO_DATA), 1, window=window)
            for tiff in tiffs:
                tiff.update_tags(**SOFTWARE)
            for tiff in tiffs[:3]:
                tiff.units = [unit_name(facts.scales[1])]
            writing.close()
        contents = [bytes(file.getbuffer()) for file in files]
    return contents, facts.but(marks=marks, blunders=scene.blunders(parts, facts))
