"""Layers of points, as a GIS reads them."""

import numpy as np
import pyproj
import pytest

from kpconv.errors import DataError
from kpconv.io.geopackage import read_points, write_points

XY = np.array([[500000.125, 6650000.5], [500010.0, 6650020.25]])
COLUMNS = {"rank": np.array([1, 2]), "cost": np.array([9.5, 0.25]), "kind": np.array(["Łódź", "'"])}


def save(path, count=2, crs=None):
    with path.open("wb") as stream:
        write_points(stream, "places", XY[:count], {n: c[:count] for n, c in COLUMNS.items()}, crs)
    return path


@pytest.mark.parametrize("count", [0, 2])
def test_points_and_their_fields_come_back(tmp_path, count):
    xy, columns = read_points(save(tmp_path / "a.gpkg", count), "places")
    np.testing.assert_array_equal(xy, XY[:count])
    assert {name: values.tolist() for name, values in columns.items()} == {
        name: values[:count].tolist() for name, values in COLUMNS.items()
    }


def test_gdal_finds_the_layer_and_its_system(tool, tmp_path):
    path = save(tmp_path / "a.gpkg", crs=pyproj.CRS(2154).to_wkt())
    (layer,) = tool("ogrinfo", "-json", "-so", path)["layers"]
    (geometry,) = layer["geometryFields"]
    assert (layer["name"], layer["featureCount"], geometry["type"]) == ("places", 2, "Point")
    assert pyproj.CRS(geometry["coordinateSystem"]["wkt"]).to_epsg() == 2154


def test_a_damaged_file_or_a_missing_layer_is_named(tmp_path):
    with pytest.raises(DataError, match=r"a\.gpkg .* the layer 'trees'"):
        read_points(save(tmp_path / "a.gpkg"), "trees")
    (tmp_path / "a.gpkg").write_text("mine")
    with pytest.raises(DataError, match=r"a\.gpkg is damaged"):
        read_points(tmp_path / "a.gpkg", "places")
