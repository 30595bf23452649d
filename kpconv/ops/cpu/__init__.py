"""The fused CPU back end: numba kernels, on torch's threads."""

from kpconv.runtime import keep_freed_memory

keep_freed_memory()
