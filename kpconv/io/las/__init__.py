"""LAS 1.0 to 1.4, LAZ and COPC."""

from kpconv.io.las.reader import extent, read, read_only
from kpconv.io.las.writer import check_into, companions, copy, write

__all__ = ["check_into", "companions", "copy", "extent", "read", "read_only", "write"]
