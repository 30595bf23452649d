"""Heights and rasters of a classified cloud in memory, as `deliver --keep all` makes them."""

from dataclasses import dataclass, replace

import numpy as np
from rasterio import Affine

from kpconv.cloud import Cloud
from kpconv.data.frame import crs_for
from kpconv.data.labels import is_among
from kpconv.errors import DataError
from kpconv.io.disk import row_slices
from kpconv.products.codes import TERRAIN
from kpconv.products.layout import Layout, choose_grid, map_scales, window_of
from kpconv.products.pixels import is_near_any, overlaps
from kpconv.products.points import as_classified, gather
from kpconv.products.shores import find_shores
from kpconv.products.surfaces import Terrain, piece_of
from kpconv.products.water import find_water
from kpconv.settings import Reading


@dataclass(frozen=True, eq=False)
class Rasters:
    """The rasters of a cloud, in its own units. Each is (rows, columns) float32, north up.

    Args:
        dtm: The terrain, with level lakes. NaN stands for no data, in all three.
        dsm: The surface: the highest point in each pixel.
        chm: The height of the highest vegetation above the terrain, and 0 where there is none.
            Its pits are filled.
        transform: From a column and a row to x and y, as rasterio takes it.
        crs: The coordinate system as WKT, if it is known.
    """

    dtm: np.ndarray
    dsm: np.ndarray
    chm: np.ndarray
    transform: Affine
    crs: str | None


def heights_above_ground(
    cloud: Cloud, classes: np.ndarray | None = None, resolution: float | None = None
) -> np.ndarray:
    """Give each point its height above the terrain.

    Args:
        cloud: On a map, with z up. It is taken to be in metres unless it has `units` or a `crs`.
        classes: (N,) LAS codes, such as a prediction's `labels`. By default, the field
            `classification`. Ground (2), water (9), roads (11) and a bed (40) make the terrain.
        resolution: The side of the terrain's pixels, in metres. By default, from the density.

    Returns:
        (N,) float32, in the cloud's unit of height. NaN where no ground is within reach.

    Raises:
        DataError: The cloud has no classes or no ground, or is not on a map.
        SettingsError: The resolution does not suit the points.
    """
    terrain, _ = _terrain_of(cloud, classes, resolution)
    return terrain.heights_above(cloud.xyz)


def make_rasters(
    cloud: Cloud, classes: np.ndarray | None = None, resolution: float | None = None
) -> Rasters:
    """Make the terrain, the surface and the canopy. Noise and withheld points touch none of them.

    Args:
        cloud: As for `heights_above_ground`.
        classes: As for `heights_above_ground`. The codes 3, 4 and 5 make the canopy.
        resolution: The side of a pixel, in metres. By default, from the density.

    Returns:
        The three rasters, on the grid that a delivery's have.

    Raises:
        DataError: As for `heights_above_ground`, or a stray point makes the rasters too large.
        SettingsError: The resolution does not suit the points.
    """
    terrain, box = _terrain_of(cloud, classes, resolution)
    low, high = np.array(window_of(box, np.empty((0, 2, 2)), terrain.pixels))
    rasters = np.full((3, *(high - low)), np.nan, np.float32)
    for key, in_block, in_window in overlaps(low, high):
        if is_near_any(key, terrain.pixels.blocks) or terrain.has_water(key):
            rasters[:, *in_window] = [values[in_block] for values in terrain.surfaces(key)[:3]]
    dtm, dsm, chm = np.ascontiguousarray(rasters.transpose(0, 2, 1)[:, ::-1])
    side = terrain.pixels.side
    transform = Affine(side, 0, low[0] * side, 0, -side, high[1] * side)
    return Rasters(dtm, dsm, chm, transform, crs_for(cloud, Reading()))


def _terrain_of(
    cloud: Cloud, classes: np.ndarray | None, resolution: float | None
) -> tuple[Terrain, np.ndarray]:
    """And the box of the points that are not noise."""
    if classes is not None:
        if np.shape(classes) != (len(cloud),):
            raise DataError(
                f"classes must hold a code for each of the {len(cloud):,} points of {cloud.name}, "
                f"but has the shape {np.shape(classes)}."
            )
        cloud = replace(cloud, fields=cloud.fields | {"classification": np.asarray(classes)})
    points = as_classified(cloud)
    if not (is_among(points["code"], TERRAIN) & points["is_real"]).any():
        raise DataError(
            f"{cloud.name} has no point classified as ground (code 2). Give its classes, as in "
            'classes=kpconv.Predictor("asprs").predict(cloud).labels.'
        )
    layout = Layout.of_cloud(cloud)
    across, up = map_scales(cloud, Reading())
    pixels = choose_grid(resolution, layout).pixels(across)
    box = gather((points[rows] for rows in row_slices(len(points))), pixels, len(points))
    terrain = Terrain(pixels, up)
    shores = {piece: find_shores(pixels, piece, up) for piece in set(map(piece_of, pixels.blocks))}
    terrain.waters = find_water(shores, pixels)
    terrain.prepare()
    return terrain, box
