"""LAS 1.1 to 1.4, LAZ and COPC."""

from kpconv.io._las.reader import read
from kpconv.io._las.writer import copy, write

__all__ = ["copy", "read", "write"]
