"""The fused CPU back end: numba kernels and torch's matrix product, registered as torch ops."""

from kpconv.ops._cpu.convolution import convolve, nearest_to_kernel
from kpconv.ops._cpu.pooling import max_pool, upsample

__all__ = ["convolve", "max_pool", "nearest_to_kernel", "upsample"]
