"""What a survey delivers: classified points with their heights, rasters, and their accuracy.

The names here make the same products of a cloud in memory.
"""

from kpconv.products.clouds import Rasters, heights_above_ground, make_rasters

__all__ = ["Rasters", "heights_above_ground", "make_rasters"]
