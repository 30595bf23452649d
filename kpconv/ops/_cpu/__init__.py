"""The fused CPU back end: numba kernels, on torch's threads."""

from kpconv.ops._cpu.allocator import keep_freed_memory
from kpconv.ops._cpu.convolution import convolve, convolve_backward, nearest_to_kernel
from kpconv.ops._cpu.pooling import max_pool, send_back, upsample

__all__ = [
    "convolve",
    "convolve_backward",
    "max_pool",
    "nearest_to_kernel",
    "send_back",
    "upsample",
]

keep_freed_memory()
