"""Grid subsampling, neighbour search and the stacked pyramid.

Each function takes NumPy arrays, or tensors on any device, and answers in kind. Several clouds
("items") can be stacked end to end with their `lengths`; items never mix. Results do not depend
on the number of threads, and carry no gradient.
"""

from kpconv.geometry.arguments import lengths_from_batch
from kpconv.geometry.kernels import kernel_points
from kpconv.geometry.neighbors import nearest_neighbors, radius_neighbors
from kpconv.geometry.pyramid import Pyramid, build_pyramid
from kpconv.geometry.sampling import Subsampled, farthest_points, grid_subsample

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
