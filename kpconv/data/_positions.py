"""A file's coordinates as metres."""

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.errors import DataError

_METRES = {
    "metre": 1.0,
    "foot": 0.3048,
    "us_survey_foot": 1200 / 3937,
    "centimetre": 0.01,
    "millimetre": 0.001,
}
_FARTHEST = 1e9  # Past the Moon: a larger value is damage, or a marker for "no data".


def in_metres(cloud: Cloud, config: Config) -> np.ndarray:
    units = np.array(cloud.units or [_METRES[config.unit]] * 3)
    if np.isnan(units).any():
        raise DataError(
            f"{cloud.name} has its coordinates in degrees. Reproject it to a system in metres or "
            "feet, such as its UTM zone."
        )
    xyz = cloud.xyz if (units == 1).all() else cloud.xyz * units
    if not max(xyz.max(initial=0), -xyz.min(initial=0)) < _FARTHEST:
        bad = ~(np.abs(xyz) < _FARTHEST)
        axes = ", ".join(axis for axis, column in zip("xyz", bad.T, strict=True) if column.any())
        raise DataError(
            f"{cloud.name}: {bad.any(axis=1).sum():,} points have a coordinate ({axes}) that is "
            f"not finite or is beyond {_FARTHEST:g} m. Remove those points."
        )
    return xyz
