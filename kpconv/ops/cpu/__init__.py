"""The fused CPU back end: numba kernels, on torch's threads."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# glibc hands a step's memory back to the system, and faulting it in again takes a sixth of the next
# step. So it is told to keep 1 GB, unless the user has tuned it already.
_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
if platform.libc_ver()[0] == "glibc" and not _tuned:
    _libc = ctypes.CDLL(None)
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as high as glibc would raise it itself
    _libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
