"""Masks of pixels: closing and opening them, filling between pulses, and tracing their outlines."""

import math
import threading

import numpy as np
import shapely
from rasterio import Affine, features
from scipy import ndimage

_SPACING_WINDOWS, _FARTHEST_FILL = (3, 12), 8  # metres
# To trace or paint shapes, rasterio swaps Python's warning filters, which all threads share.
RASTERIO_LOCK = threading.Lock()


def grown(mask: np.ndarray, side: int) -> np.ndarray:
    """By a square with an odd `side`."""
    return ndimage.maximum_filter(mask, side)


def closed(mask: np.ndarray, side: int) -> np.ndarray:
    """With the gaps filled that a square of an odd `side` does not fit in."""
    return ndimage.minimum_filter(grown(mask, side), side)


def opened(mask: np.ndarray, side: int) -> np.ndarray:
    """Only the parts that a square of that `side` fits in."""
    cores = ndimage.minimum_filter(mask, side)
    return ndimage.maximum_filter(cores, side, origin=0 if side % 2 else -1)


def odd_side(length: float, pixel: float, least: int = 3) -> int:
    """The odd number of pixels that is nearest to a length."""
    return max(int(length / pixel) | 1, least)


def transposed_grid(corner: np.ndarray) -> Affine:
    """Tells GDAL that a window's rows run along x, from its first pixel at `corner`."""
    return Affine(0, 1, corner[0], 1, 0, corner[1])


def outlines(regions: np.ndarray, corner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A polygon for each patch of one value other than 0, and that value.

    The polygons count pixels from the world's origin, so those of adjoining windows join exactly.
    `corner` is the window's first pixel.
    """
    rings, ring_counts, values = [], [], []
    if regions.any():
        numbers = regions.astype(np.int32)
        with RASTERIO_LOCK:
            patches = list(features.shapes(numbers, numbers > 0, transform=transposed_grid(corner)))
        for shape, value in patches:
            rings += shape["coordinates"]
            ring_counts.append(len(shape["coordinates"]))
            values.append(value)
    if not rings:
        return np.empty(0, object), np.empty(0, int)
    xy = np.array([point for ring in rings for point in ring])
    ends = [np.cumsum([0, *counts]) for counts in (map(len, rings), ring_counts)]
    return shapely.from_ragged_array(shapely.GeometryType.POLYGON, xy, ends), np.array(values, int)


def polygons_in(shapes: shapely.Geometry | np.ndarray) -> np.ndarray:
    """Without the lines and points that cutting polygons can leave."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return parts[shapely.area(parts) > 0]


def without_small_holes(polygon: shapely.Polygon, least_area: float) -> shapely.Polygon:
    holes = [ring for ring in polygon.interiors if shapely.Polygon(ring).area >= least_area]
    return shapely.Polygon(polygon.exterior, holes)


def nearest_hits(is_hit: np.ndarray, rim: int, metres: float) -> tuple[tuple, np.ndarray]:
    """For each pixel within the `rim`: the nearest that a pulse hit, and whether it is close.

    Close means within the spacing of the points there, so that a sparse scan keeps its roofs in
    fine pixels, and a dense one does not spread its trees over a canal.
    """
    margin = min(max(math.ceil((_FARTHEST_FILL + max(_SPACING_WINDOWS) / 2) / metres), 3), rim)
    cut, own = rim - margin, (slice(margin, -margin),) * 2
    hits = is_hit[cut : is_hit.shape[0] - cut, cut : is_hit.shape[1] - cut]
    distances, places = ndimage.distance_transform_edt(~hits, return_indices=True)
    rows, columns = places[0][own], places[1][own]
    # A small window tells a sparse scan from a dense one beside it, and a large one is steadier.
    shares = [
        ndimage.uniform_filter(hits.astype(np.float32), math.ceil(window / metres) | 1)
        for window in _SPACING_WINDOWS
    ]
    spacing = np.maximum(np.minimum(*shares)[rows, columns], 1e-9) ** -0.5
    reach = np.clip(1.5 * spacing, 2, max(_FARTHEST_FILL / metres, 2))
    return (rows + cut, columns + cut), (distances[own] <= reach) & hits.any()
