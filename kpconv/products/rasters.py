"""A survey's rasters as GeoTIFF."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import rasterio

from kpconv.crs import as_written, horizontal_part, unit_name
from kpconv.products.facts import Facts
from kpconv.products.pixels import BLOCK, Key, overlaps
from kpconv.products.scene import Part, Scene
from kpconv.products.sums import name_of
from kpconv.products.surfaces import Surfaces
from kpconv.runtime import in_parallel

NO_DATA = -999999.0
SOFTWARE = {"TIFFTAG_SOFTWARE": "kpconv"}
_BLANKS = np.float32(np.nan), np.float32(np.nan), np.float32(np.nan), np.uint8(0)  # of `Surfaces`
_GDAL_CACHE = 64  # bytes, so that each block is compressed as soon as it is written


@contextlib.contextmanager
def open_raster(path: Path) -> Iterator[rasterio.DatasetReader]:
    """Through a stream, since GDAL takes only names that are UTF-8."""
    with path.open("rb") as stream, rasterio.open(stream) as tiff:
        yield tiff


def render_rasters(scene: Scene, facts: Facts) -> tuple[list[bytes], Facts]:
    """A tile's file for each of `Surfaces`; and its facts, with what they were made from."""
    parts, marks = scene.parts(facts), {}
    scene.terrain.prepare(part.key for part in parts)
    scene.keep_objects(part.key for part in parts)

    def made() -> Iterator[tuple[Part, Surfaces]]:
        results = in_parallel(lambda part: (scene.surfaces(part), scene.marks(part)), parts)
        for part, (surfaces, own_marks) in zip(parts, results, strict=True):
            marks[name_of(part.key)] = own_marks
            yield part, surfaces

    contents = _encode(made(), facts)
    return contents, facts.but(marks=marks, blunders=scene.blunders(parts, facts))


def _encode(made: Iterable[tuple[Part, Surfaces]], facts: Facts) -> list[bytes]:
    side, (low, high) = facts.side, np.array(facts.window)
    width, height = high - low
    shared = {"driver": "GTiff", "width": width, "height": height, "count": 1}
    shared |= {"transform": rasterio.Affine(side, 0, low[0] * side, 0, -side, high[1] * side)}
    shared |= {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK}
    shared |= {"compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    heights = {"dtype": "float32", "nodata": NO_DATA, "predictor": 3, "crs": as_written(facts.crs)}
    # The canopy is above the ground and not above a datum, so a warp must not shift it.
    flat = {"crs": as_written(horizontal_part(facts.crs))}
    kinds = [heights, heights, heights | flat, {"dtype": "uint8", "nodata": 0} | flat]

    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(rasterio.MemoryFile()) for _ in kinds]
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE), contextlib.ExitStack() as writing:
            tiffs = [
                writing.enter_context(file.open(**shared, **kind))
                for file, kind in zip(files, kinds, strict=True)
            ]
            for tiff in tiffs:
                tiff.update_tags(**SOFTWARE)
            for tiff in tiffs[:3]:
                tiff.units = [unit_name(facts.scales[1])]
            for (column, row), layers in _as_tiff_blocks(made, height):
                for tiff, values in zip(tiffs, layers, strict=True):
                    window = tiff.block_window(1, row, column)
                    pixels = values.T[: window.height, : window.width]
                    tiff.write(np.nan_to_num(pixels, nan=NO_DATA), 1, window=window)
        return [bytes(file.getbuffer()) for file in files]


def _as_tiff_blocks(
    made: Iterable[tuple[Part, Surfaces]], height: int
) -> Iterator[tuple[Key, list[np.ndarray]]]:
    """Parts, from west to east, cut anew into the blocks that start at a file's top left corner.

    Each must be written once and whole: a TIFF keeps every earlier state of one as dead weight.
    """
    waiting = dict[Key, list[np.ndarray]]()
    for part, surfaces in made:
        xs, ys = part.in_window
        for key in [key for key in waiting if key[0] < xs.start // BLOCK]:
            yield key, waiting.pop(key)
        low, high = np.array([[xs.start, height - ys.stop], [xs.stop, height - ys.start]])
        for key, in_block, in_part in overlaps(low, high):
            if key not in waiting:
                waiting[key] = [np.full((BLOCK, BLOCK), blank) for blank in _BLANKS]
            for block, values in zip(waiting[key], surfaces, strict=True):
                block[in_block] = values[:, ::-1][in_part]
    yield from waiting.items()
