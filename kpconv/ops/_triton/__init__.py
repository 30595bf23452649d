"""The fused GPU back end: Triton kernels, and torch's matrix product."""

from kpconv.ops._triton.convolution import convolve, convolve_backward, nearest_to_kernel
from kpconv.ops._triton.pooling import max_pool, send_back, upsample

__all__ = [
    "convolve",
    "convolve_backward",
    "max_pool",
    "nearest_to_kernel",
    "send_back",
    "upsample",
]
