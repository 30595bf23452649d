"""LAS 1.1 to 1.4, LAZ and COPC."""

from kpconv.io.las.reader import corners, read
from kpconv.io.las.writer import check_into, copy, write

__all__ = ["check_into", "copy", "corners", "read", "write"]
