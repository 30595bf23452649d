"""Points or polygons in a GeoPackage, which every GIS opens. GDAL is loaded on first use."""

import contextlib
import io
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kpconv.errors import DataError
from kpconv.io.files import explaining_damage

Columns = dict[str, np.ndarray]

_FORMAT_VERSION = 1  # of the fields that kpconv gives a layer
_GEOPACKAGE_VERSION = "1.2"  # Older GIS warn of a later one, and these need none of its changes.
_ROWS_AT_ONCE = 10_000


def read_points(path: Path, layer: str) -> tuple[np.ndarray, Columns]:
    """A layer's (N, 2) positions and its fields. Another shape stands for its centre."""
    import shapely

    shapes, columns = read_shapes(path, layer)
    return shapely.bounds(shapes).reshape(-1, 2, 2).mean(axis=1), columns


def read_shapes(path: Path, layer: str) -> tuple[np.ndarray, Columns]:
    """A layer's shapes, as shapely's, and its fields."""
    import shapely
    from pyogrio import raw

    content = path.read_bytes()  # GDAL takes only names that are UTF-8, and may write to a file.
    with explaining_damage(path, f"a GeoPackage with the layer {layer!r}"):
        with warnings.catch_warnings(action="ignore"):
            meta, _, shapes, values = raw.read(content, layer=layer)
        if shapes is None:
            raise DataError(f"The layer {layer!r} of {path} is a table, with no positions.")
        return shapely.from_wkb(shapes), dict(zip(meta["fields"].tolist(), values, strict=True))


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


class PolygonLayers(contextlib.AbstractContextManager):
    """Layers that grow in a temporary file, so that a survey's need not fit in memory.

    `fields` has the type of each field of each layer, and `crs` is WKT.
    """

    def __init__(self, fields: Mapping[str, Mapping[str, type]], crs: str | None) -> None:
        self._fields, self._crs = fields, crs
        self._folder = tempfile.TemporaryDirectory(prefix="kpconv-")
        self._path = Path(self._folder.name, "layers.gpkg")
        self._waiting: dict[str, list[tuple[np.ndarray, Columns]]] = {name: [] for name in fields}
        self._begun = set[str]()

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def add(self, layer: str, polygons: np.ndarray, columns: Columns) -> None:
        self._waiting[layer].append((polygons, columns))
        if sum(len(shapes) for shapes, _ in self._waiting[layer]) >= _ROWS_AT_ONCE:
            self._write(layer)

    def save(self, stream: BinaryIO) -> None:
        """Every layer, even one with no rows."""
        for layer in self._fields:
            self._write(layer)
        with self._path.open("rb") as whole:
            shutil.copyfileobj(whole, stream)

    def _write(self, layer: str) -> None:
        import shapely
        from pyogrio import errors, raw

        parts, self._waiting[layer] = self._waiting[layer], []
        polygons = np.concatenate([np.empty(0, object), *(shapes for shapes, _ in parts)])
        columns = [
            np.concatenate([np.empty(0, kind), *(own[name] for _, own in parts)])
            for name, kind in self._fields[layer].items()
        ]
        try:
            with warnings.catch_warnings(action="ignore"):  # It warns if no system is stated.
                raw.write(
                    self._path,
                    shapely.to_wkb(polygons),
                    columns,
                    list(self._fields[layer]),
                    layer=layer,
                    driver="GPKG",
                    geometry_type="Polygon",
                    crs=self._crs,
                    append=layer in self._begun,
                    layer_metadata={"format_version": str(_FORMAT_VERSION)},
                    dataset_options={"VERSION": _GEOPACKAGE_VERSION},
                )
        except (errors.DataSourceError, errors.DataLayerError) as error:
            raise DataError(
                f"Cannot write a GeoPackage in the temporary folder {tempfile.gettempdir()}: "
                f"{error}. Set TMPDIR to one with room."
            ) from None
        self._begun.add(layer)
