"""Layers of points in a GeoPackage, which every GIS opens. GDAL is loaded on first use."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kpconv.errors import DataError
from kpconv.io.files import explaining_damage

Columns = dict[str, np.ndarray]

_FORMAT_VERSION = 1  # of the fields that kpconv gives a layer
_GEOPACKAGE_VERSION = "1.2"  # Older GIS warn of a later one, and points need none of its changes.


def read_points(path: Path, layer: str) -> tuple[np.ndarray, Columns]:
    """A layer's (N, 2) positions and its fields. Another shape stands for its centre."""
    import shapely
    from pyogrio import raw

    content = path.read_bytes()  # GDAL takes only names that are UTF-8, and may write to a file.
    with explaining_damage(path, f"a GeoPackage with the layer {layer!r}"):
        with warnings.catch_warnings(action="ignore"):
            meta, _, shapes, values = raw.read(content, layer=layer)
        if shapes is None:
            raise DataError(f"The layer {layer!r} of {path} is a table, with no positions.")
        xy = shapely.bounds(shapely.from_wkb(shapes)).reshape(-1, 2, 2).mean(axis=1)
    return xy, dict(zip(meta["fields"].tolist(), values, strict=True))


def write_points(
    stream: BinaryIO, layer: str, xy: np.ndarray, columns: Mapping[str, np.ndarray], crs: str | None
) -> None:
    """A file of one layer. `crs` is WKT."""
    import shapely
    from pyogrio import raw

    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # It warns of points with no stated system.
        raw.write(
            content,
            shapely.to_wkb(shapely.points(np.reshape(xy, (-1, 2)))),
            [c.astype(object) if c.dtype.kind == "U" else c for c in columns.values()],
            list(columns),
            layer=layer,
            driver="GPKG",
            geometry_type="Point",
            crs=crs,
            layer_metadata={"format_version": str(_FORMAT_VERSION)},
            dataset_options={"VERSION": _GEOPACKAGE_VERSION},
        )
    stream.write(content.getbuffer())
