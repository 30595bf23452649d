"""The fused CPU back end: numba kernels, on torch's threads."""

from kpconv.runtime import tune_allocator

# glibc hands a step's memory back to the system, and faulting it in again takes a sixth of the next
# step. So it is told to keep 1 GB, in blocks as large as it would come to keep by itself.
tune_allocator(mmap_threshold=32 << 20, trim_threshold=1 << 30)
