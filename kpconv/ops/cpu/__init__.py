"""The fused CPU back end: numba kernels, on torch's threads."""
