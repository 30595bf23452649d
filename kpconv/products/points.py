"""A tile's points with the LAS codes that they are delivered under, and their way into pixels."""

from collections.abc import Iterable

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.labels import (
    LAS_GROUND,
    LAS_NOISE,
    LAS_UNCLASSIFIED,
    is_among,
    usable_points,
)
from kpconv.errors import DataError
from kpconv.io.disk import release
from kpconv.products.codes import LAS_KEY_POINT
from kpconv.products.pixels import BLOCK, Pixels
from kpconv.runtime import in_parallel
from kpconv.settings import ClassScheme

HEIGHT = "HeightAboveGround"  # as PDAL names it
_MOST_BLOCKS = 600  # or two pixels for each point, whichever is more
# A point that is not real is noise, withheld, or only in a halo.
POINT = np.dtype([("xyz", "f8", 3), ("code", "u1"), ("is_kept", "?"), ("is_real", "?")])


def own_codes(cloud: Cloud) -> np.ndarray:
    """The file's, as LAS 1.4 has them: there, a key point is ground with a flag."""
    if (codes := cloud.find("classification")) is None:
        return np.zeros(len(cloud), np.uint8)
    if "scan_angle_rank" in cloud.fields:  # point formats 0 to 5
        return np.where(codes == LAS_KEY_POINT, LAS_GROUND, codes).astype(codes.dtype)
    return codes


def as_points(
    cloud: Cloud, codes: np.ndarray, is_kept: np.ndarray | bool, is_usable: np.ndarray
) -> np.ndarray:
    points = np.empty(len(cloud), POINT)
    points["code"] = np.where((codes >= 0) & (codes <= 255), codes, LAS_UNCLASSIFIED)
    points["xyz"], points["is_kept"] = cloud.xyz, is_kept
    points["is_real"] = is_usable & ~is_among(codes, LAS_NOISE)
    return points


def as_classified(cloud: Cloud) -> np.ndarray:
    """With the file's own classes."""
    return as_points(cloud, own_codes(cloud), True, usable_points(cloud, ClassScheme()))


def gather(parts: Iterable[np.ndarray], pixels: Pixels, points: int) -> np.ndarray:
    """Put the real ones among that many points into the pixels. Returns their box, or NaN."""
    most_blocks = max(_MOST_BLOCKS, 2 * points // BLOCK**2)

    def add(part: np.ndarray) -> np.ndarray:
        real = np.flatnonzero(part["is_real"])
        xyz, codes = part["xyz"][real], part["code"][real]
        release(part)
        if len(real) == 0:
            return np.full((2, 2), np.nan)
        pixels.add(xyz, codes)
        if len(pixels.blocks) > most_blocks:
            raise DataError("The rasters need too many pixels. Give a larger --resolution.")
        return np.array([[end(xyz[:, 0]), end(xyz[:, 1])] for end in (np.min, np.max)])

    corners = np.reshape([np.full((2, 2), np.nan), *in_parallel(add, parts)], (-1, 2))
    return np.array([np.fmin.reduce(corners), np.fmax.reduce(corners)])
