"""Convolution and pooling over neighbour tables.

Every table is int32 or int64 and padded with the number of supports. Each function picks the
fastest back end that can serve its arguments; all back ends compute the same thing.
"""

from kpconv.ops._backend import use_backend
from kpconv.ops._functional import convolve, max_pool, nearest_to_kernel, upsample

__all__ = ["convolve", "max_pool", "nearest_to_kernel", "upsample", "use_backend"]
