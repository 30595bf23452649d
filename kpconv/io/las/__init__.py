"""LAS 1.1 to 1.4, LAZ and COPC."""

from kpconv.io.las.reader import extent, read
from kpconv.io.las.writer import check_into, copy, write

__all__ = ["check_into", "copy", "extent", "read", "write"]
