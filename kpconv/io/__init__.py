"""Point-cloud files. The file's extension chooses the format."""

from kpconv.io.formats import read_cloud, write_cloud

__all__ = ["read_cloud", "write_cloud"]
