"""Keeps the memory of one step for the next."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands a step's memory back to the system, and faulting it in again takes a sixth of
    the next step. This lets it keep 1 GB, unless the user has tuned it already.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as high as glibc would raise it itself
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
