"""The fused CPU back end: numba kernels, on torch's threads."""

from kpconv.ops._cpu.convolution import convolve, nearest_to_kernel
from kpconv.ops._cpu.dense import linear, normalize, upsampled_linear
from kpconv.ops._cpu.pooling import max_pool, upsample

__all__ = ["convolve", "linear", "max_pool", "nearest_to_kernel", "normalize", "upsample", "upsampled_linear"]
