"""Convolution and pooling over neighbour tables.

Every table is int32 or int64 and padded with the number of supports. Each function picks the
fastest back end that can serve its arguments; all back ends compute the same thing.
"""

from kpconv.ops import dense  # noqa: F401  (so that the self-check finds every op)
from kpconv.ops.convolution import convolve, nearest_to_kernel
from kpconv.ops.dispatch import use_backend
from kpconv.ops.pool import max_pool, upsample

__all__ = ["convolve", "max_pool", "nearest_to_kernel", "upsample", "use_backend"]
