"""Grid subsampling, neighbour search and the stacked pyramid.

Each function takes NumPy arrays, or tensors on any device, and answers in kind. Several clouds
("items") can be stacked end to end with their `lengths`; items never mix. Results do not depend
on the number of threads, and carry no gradient.
"""

from kpconv.geometry._arguments import lengths_from_batch
from kpconv.geometry._farthest import farthest_points
from kpconv.geometry._kernel_points import kernel_points
from kpconv.geometry._neighbors import nearest_neighbors, radius_neighbors
from kpconv.geometry._pyramid import Pyramid, build_pyramid
from kpconv.geometry._subsample import Subsampled, grid_subsample

__all__ = [
    "Pyramid",
    "Subsampled",
    "build_pyramid",
    "farthest_points",
    "grid_subsample",
    "kernel_points",
    "lengths_from_batch",
    "nearest_neighbors",
    "radius_neighbors",
]
