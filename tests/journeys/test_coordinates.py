"""Every output lies where the input's points do, in the unit that they were labelled in."""

import re
import shutil
import struct
from dataclasses import dataclass, replace

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from test_delivery import US_FOOT, save_las

from kpconv import Cloud, Config, Predictor, make_batch, read_cloud, write_cloud
from kpconv.data.frame import frame_of
from kpconv.datasets.simulator import simulate_survey
from kpconv.errors import DataError

UNITS = {9001: 1.0, 9002: 0.3048, 9003: US_FOOT}
UNIT_NAMES = {9001: "metre", 9002: "foot", 9003: "US survey foot"}
# A place in each system. Two of them are in feet, and one has its northing first.
PLACES = {
    26917: (-80.2, 36.1),
    26995: (-91.1, 32.9),
    32140: (-96.4, 29.6),
    2263: (-73.9, 40.7),
    2222: (-110.3, 33.4),
    2154: (1.3, 45.1),
    3006: (16.5, 59.6),
}
_PARAMETER_KEYS = {
    **{"lat_0": 3081, "lon_0": 3080, "x_0": 3082, "y_0": 3083},
    **{"k": 3092, "lat_1": 3078, "lat_2": 3079},
}


@dataclass
class Statement:
    """How a file states its system."""

    code: int
    form: str
    across: int  # the EPSG code of the unit of x and y
    up: int | None  # that of z, if it is stated
    has_datum: bool
    has_stale_record: bool

    @property
    def scales(self):
        return np.array([UNITS[self.across]] * 2 + [UNITS[self.up or self.across]])

    @property
    def origin(self):
        return np.array([*pyproj.Proj(self.code, preserve_units=False)(*PLACES[self.code]), 300])

    def keys(self):
        system = pyproj.CRS(self.code)
        keys, doubles = {1024: 1, 3072: self.code, 3076: self.across}, []
        if self.form == "code" and system.axis_info[0].unit_conversion_factor == UNITS[self.across]:
            del keys[3076]
        if self.form.startswith("spelt"):
            terms = dict(re.findall(r"(\w+)=(\S+)", pyproj.Proj(system).definition))
            if terms["proj"] == "utm":
                terms = {"proj": "tmerc", "lon_0": 6 * int(terms["zone"]) - 183, "k": 0.9996}
                terms |= {"lat_0": 0, "x_0": 500_000, "y_0": 0}
            keys |= {2048: system.geodetic_crs.to_epsg(), 3074: 32767}
            keys |= {3075: {"tmerc": 1, "lcc": 8}[terms["proj"]]}
            keys |= {3072: 32767} if self.form == "spelt alone" else {}
            for name in sorted(terms.keys() & _PARAMETER_KEYS.keys()):
                keys[_PARAMETER_KEYS[name]] = (len(doubles),)
                doubles.append(float(terms[name]) / (self.scales[0] if name[0] in "xy" else 1))
        if self.up:
            keys |= {4099: self.up} | ({4096: 5703} if self.has_datum else {})
        return keys, doubles

    def wkt(self):
        """With its code, even where the unit belies that."""
        system = pyproj.CRS(self.code)
        factor = system.axis_info[0].unit_conversion_factor / UNITS[self.across]
        text = re.sub(
            r'("false_\w+",)([\d.-]+)',
            lambda found: f"{found[1]}{float(found[2]) * factor!r}",
            system.to_wkt("WKT1_GDAL"),
        )
        start = text.rindex("UNIT[")
        unit = f'UNIT["{UNIT_NAMES[self.across]}",{UNITS[self.across]!r}]'
        text = text[:start] + unit + text[text.index("]]", start) + 2 :]
        if not self.up:
            return text
        datum = "North American Vertical Datum 1988" if self.has_datum else "unknown"
        heights = f'VERT_CS["heights",VERT_DATUM["{datum}",2005],'
        heights += f'UNIT["{UNIT_NAMES[self.up]}",{UNITS[self.up]!r}],AXIS["Up",UP]'
        heights += ',AUTHORITY["EPSG","5703"]]' if self.has_datum else "]"
        return f'COMPD_CS["both",{text},{heights}]'

    def save(self, path, cloud):
        is_wkt = self.form == "wkt"
        header = laspy.LasHeader(version="1.4", point_format=1)
        header.global_encoding.wkt = is_wkt
        header.offsets, header.scales = (self.origin / self.scales).round(), [0.001] * 3
        keys, doubles = ({1024: 1, 3072: 32633}, []) if is_wkt else self.keys()
        rows = [(k, 34736, 1, *v) if type(v) is tuple else (k, 0, 1, v) for k, v in keys.items()]
        records = {}
        if not is_wkt or self.has_stale_record:
            records[34735] = np.array([(1, 1, 0, len(rows)), *sorted(rows)], "<u2").tobytes()
            records[34736] = struct.pack(f"<{len(doubles)}d", *doubles)
        if is_wkt or self.has_stale_record:
            text = self.wkt() if is_wkt else pyproj.CRS(32633).to_wkt("WKT1_GDAL")
            records[2112] = text.encode() + b"\0"
        header.vlrs += [laspy.VLR("LASF_Projection", n, "", data) for n, data in records.items()]
        las = laspy.LasData(header)
        las.xyz = (cloud.xyz - cloud.xyz.min(axis=0) + self.origin) / self.scales
        las.write(path)


STATEMENTS = st.builds(
    Statement,
    st.sampled_from(list(PLACES)),
    st.sampled_from(["code", "spelt beside its code", "spelt alone", "wkt"]),
    st.sampled_from(list(UNITS)),
    st.sampled_from([None, *UNITS]),
    st.booleans(),
    st.booleans(),
)
SMALL = simulate_survey(3, size=20, density=3)


def metres_from(place, longitude, latitude):
    return pyproj.Geod(ellps="GRS80").inv(*place, longitude, latitude)[2]


def height_unit(wkt):
    return pyproj.CRS(wkt).axis_info[-1].unit_conversion_factor


@given(STATEMENTS)
def test_a_file_is_read_in_a_system_that_agrees_with_its_units(tmp_path, statement):
    statement.save(tmp_path / "a.las", SMALL)
    write_cloud(tmp_path / "b.las", first := read_cloud(tmp_path / "a.las"))
    for cloud in (first, read_cloud(tmp_path / "b.las")):
        assert cloud.units == pytest.approx(statement.scales, rel=1e-9)
        assert height_unit(cloud.crs) == pytest.approx(statement.scales[2], rel=1e-9)
        place = pyproj.Proj(pyproj.CRS(cloud.crs).to_2d())(*cloud.xyz.min(axis=0)[:2], inverse=True)
        assert metres_from(PLACES[statement.code], *place) < 0.01


@pytest.mark.slow
@settings(phases=[Phase.generate])  # Shrinking a failure would take minutes.
@given(STATEMENTS)
def test_gdal_and_pdal_find_every_output_where_the_points_are(cli, tool, tmp_path, statement):
    shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
    statement.save(tmp_path / "a.las", SMALL)
    said = cli("deliver", tmp_path / "a.las", "--out", out, "--resolution", 0.5)
    assert ("disagree" in said.err) == statement.has_stale_record
    system = pyproj.CRS(statement.code)
    to_wgs84 = pyproj.Transformer.from_crs(system.geodetic_crs, 4326, always_xy=True)
    middle = statement.origin[:2] + np.ptp(SMALL.xyz[:, :2], axis=0) / 2
    middle = to_wgs84.transform(*pyproj.Proj(system, preserve_units=False)(*middle, inverse=True))

    found = tool("pdal", "info", "--all", out / "laz/a.laz")
    box = found["stats"]["bbox"]["EPSG:4326"]["bbox"]
    centre = [(box[f"min{axis}"] + box[f"max{axis}"]) / 2 for axis in "xy"]
    assert metres_from(middle, *centre) < 1.5  # Programs differ by a metre on NAD83.
    unit = pytest.approx(statement.scales[2], rel=1e-9)
    assert height_unit(found["metadata"]["srs"]["compoundwkt"]) == unit
    for kind in ("dtm", "dsm", "chm"):
        tiff = tool("gdalinfo", "-json", out / f"{kind}/a.tif")
        corners = np.array(tiff["wgs84Extent"]["coordinates"][0][:4])
        assert metres_from(middle, *corners.mean(axis=0)) < 1.5
        assert tiff["bands"][0]["unit"] == UNIT_NAMES[statement.up or statement.across]
        stated = tiff["coordinateSystem"]["wkt"]
        assert not pyproj.CRS(stated).is_compound if kind == "chm" else height_unit(stated) == unit


@pytest.mark.parametrize(
    ("name", "changes", "codes"),
    [
        ("feet_by_horizontal_key", [], [2255]),
        ("feet_by_vertical_key", [], [26917, 6360]),
        ("feet_unstated", ["--set", "z_unit=us_survey_foot"], [2154, None]),
    ],
)
def test_surveys_in_feet_get_epsgs_own_systems_and_the_labels_of_metres(
    cli, real_data, tmp_path, name, changes, codes
):
    cli("deliver", real_data / "data/awkward/surveys" / name, "--out", tmp_path, *changes)
    cloud = read_cloud(tmp_path / "laz/a.laz")
    assert cloud.units[2] == pytest.approx(US_FOOT, rel=1e-9)
    assert ((cloud.fields["classification"] == 2) == (cloud.fields["user_data"] == 2)).mean() > 0.95
    with rasterio.open(tmp_path / "dtm/a.tif") as tiff:
        assert tiff.res[0] in (0.5, 1, 2) and tiff.bounds.left % tiff.res[0] == 0
        for system in map(pyproj.CRS, (cloud.crs, tiff.crs.wkt)):
            assert [part.to_epsg() for part in system.sub_crs_list or [system]] == codes


def test_a_unit_that_is_insisted_on_is_the_one_that_outputs_state(cli, tmp_path):
    save_las(tmp_path / "a.laz", SMALL, unit=0.3048)
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--set", "unit=foot")
    assert read_cloud(tmp_path / "out/laz/a.laz").units == (0.3048,) * 3
    with rasterio.open(tmp_path / "out/dtm/a.tif") as tiff:
        place = pyproj.Proj(tiff.crs.wkt)(*tiff.bounds[:2], inverse=True)
    assert metres_from(pyproj.Proj(32631)(*SMALL.xyz.min(axis=0)[:2], inverse=True), *place) < 2


@pytest.mark.parametrize(
    ("header", "scales", "changes", "expected"),
    [
        ("name,Easting,Northing,Elevation (ft)\n", [1, 1, 0.3048], [], "RMSE of 0.2"),
        ("name,E (US ft),N (US ft),Z\n", [US_FOOT] * 3, [], "RMSE of 0.2"),
        ("", [1, 1, 1], ["--set", "columns=name,x,y,z"], "RMSE of 0.2"),
        ("name,x,y,z\n", [1, 1, 0.3048], [], "seem to be in another unit"),
    ],
)
def test_control_points_are_read_in_their_own_units(
    cli, tmp_path, header, scales, changes, expected
):
    save_las(tmp_path / "a.laz", SMALL)
    points = (SMALL.xyz[SMALL.fields["classification"] == 2][::40] - [0, 0, 0.25]) / scales
    rows = "".join(f"CP{n},{x},{y},{z}\n" for n, (x, y, z) in enumerate(points))
    (tmp_path / "control.csv").write_text(header + rows)
    options = ["--out", tmp_path / "out", "--control", tmp_path / "control.csv", *changes]
    assert expected in cli("deliver", tmp_path / "a.laz", *options).out


def test_a_table_that_states_feet_only_for_its_heights_needs_the_other_unit(tmp_path):
    xyz = SMALL.xyz / [1, 1, 0.3048]
    np.savetxt(tmp_path / "a.csv", xyz, delimiter=",", header="x,y,z (ft)", comments="")
    with pytest.raises(DataError, match="none for x and y"):
        Predictor("aerial").predict(read_cloud(tmp_path / "a.csv"))
    labels = Predictor("aerial", settings={"unit": "metre"}).predict(read_cloud(tmp_path / "a.csv"))
    assert ((labels.labels == 2) == (SMALL.fields["classification"] == 2)).mean() > 0.9


def test_a_cloud_on_its_side_is_refused_until_up_is_given(cli, tile, tmp_path):
    write_cloud(tmp_path / "a.ply", replace(tile, xyz=tile.xyz[:, [1, 2, 0]]))
    command = ["predict", "aerial", tmp_path / "a.ply", "--out", tmp_path / "b.ply"]
    assert "--set up=y" in cli(*command, status=2).err and not (tmp_path / "b.ply").exists()
    assert "airborne" in cli(*command, "--set", "up=z", status=2).err  # Its ground is then a wall.
    cli(*command, "--set", "up=z", "--set", "check_airborne=false")
    cli(*command, "--set", "up=y")
    upright = Predictor("aerial").predict(tile).labels
    assert np.array_equal(read_cloud(tmp_path / "b.ply").fields["preds"], upright)


def forest_in_scan_lines(lines, along):
    """Each line is a profile through the trees, so a few of them look like a wall."""
    rng, count = np.random.default_rng(0), lines * along
    heights = rng.uniform(0, 20, count) * (rng.random(count) < 0.8)
    return np.c_[np.arange(lines).repeat(along) * 2.0, rng.uniform(0, 100, count), heights]


def test_a_files_first_scan_lines_do_not_decide_which_way_is_up(cli, tmp_path):
    xyz = forest_in_scan_lines(50, 1000)
    for name, shift in (("a", 0), ("b", 100)):
        write_cloud(tmp_path / f"tiles/{name}.laz", Cloud(xyz + np.array([shift, 0, 0])))
    cli("deliver", tmp_path / "tiles", "--out", tmp_path / "out", "--set", "check_airborne=false")
    assert len(list(tmp_path.glob("out/dtm/*.tif"))) == 2


def test_a_slice_of_a_map_is_upright():
    """As the first chunk of a large file is."""
    xyz, reading = forest_in_scan_lines(1, 2000), Config(crop_shape="cylinder")
    assert frame_of(Cloud(xyz + np.array([6e5, 5e6, 300])), reading).axes == (0, 1, 2)
    high_in_feet = Cloud(xyz + np.array([6e5, 5e6, 12_000]), units=(0.3048,) * 3)
    assert frame_of(high_in_feet, reading).axes == (0, 1, 2)
    with pytest.raises(DataError, match="up=x"):
        frame_of(Cloud(xyz + np.array([300, 6e5, 5e6])), reading)


def test_a_file_that_fails_is_named_once(cli, tile, tmp_path):
    write_cloud(tmp_path / "tiles/aside.laz", Cloud(tile.xyz[:, [1, 2, 0]]))
    said = cli("deliver", tmp_path / "tiles", "--out", tmp_path / "out", status=2).err
    assert "--set up=y" in said and said.splitlines()[-1].count("aside.laz") == 1


def test_normals_turn_with_their_points(tile):
    def features(axes, up):
        normals = np.tile([0.6, 0, 0.8], (len(tile), 1))[:, axes]
        fields = dict(zip(("nx", "ny", "nz"), normals.T, strict=True))
        cloud = replace(tile, xyz=tile.xyz[:, axes], fields=fields)
        return make_batch([cloud], Config(features="normals", cell_size=1, up=up)).features

    np.testing.assert_allclose(features([1, 2, 0], "y"), features([0, 1, 2], "z"))


def test_point_numbers_with_gaps_are_not_taken_for_x(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.c_[[101, 102, 205, 107], SMALL.xyz[:4]], "%.12g", ",")
    with pytest.raises(DataError, match="seems to number the points"):
        read_cloud(tmp_path / "a.csv")
