"""From raw tiles to a classified LAZ, rasters and a report."""

import re
from dataclasses import replace

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from helpers import files_in
from rasterio.merge import merge

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.products.layout import propose_resolution
from kpconv.products.pixels import Pixels
from kpconv.products.surfaces import Terrain

KINDS, US_FOOT = ("dtm", "dsm", "chm"), 1200 / 3937


def save_las(path, cloud, version="1.4", point_format=6, crs="EPSG:32631", unit=1.0):
    """As another program would, with nothing classified."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.offsets, header.scales = np.floor(cloud.xyz.min(axis=0) / unit), [0.01] * 3
    if crs:
        header.add_crs(pyproj.CRS(crs))
    las = laspy.LasData(header)
    las.xyz = cloud.xyz / unit
    for name in cloud.fields.keys() - {"classification"}:
        las[name] = cloud.fields[name]
    path.parent.mkdir(exist_ok=True)
    las.write(path)
    return las


def read_raster(path):
    with rasterio.open(path) as tiff:
        return tiff.read(1, masked=True), tiff.transform


@pytest.fixture(scope="module")
def land():
    cloud = simulate_survey(4, size=70, density=5)
    return replace(cloud, xyz=cloud.xyz.round(2))


@pytest.fixture(scope="module")
def delivery(cli, land, tmp_path_factory):
    folder = tmp_path_factory.mktemp("delivery")
    save_las(folder / "in/<b>whole.laz", land)
    ground = land.xyz[land.fields["classification"] == 2][::400]
    rows = "".join(f"CP{n},{x},{y},{z - 0.25}\n" for n, (x, y, z) in enumerate(ground))
    (folder / "in/control.csv").write_text(f"name,x,y,z\n{rows}far,1,1,1\n")
    options = ["--out", folder / "out", "--resolution", 0.5, "--control", folder / "in/control.csv"]
    return folder / "out", cli("deliver", folder / "in", *options)


def test_the_points_have_classes_heights_and_bands(delivery, land):
    out = read_cloud(delivery[0] / "laz/<b>whole.laz")
    codes, heights = out.fields["classification"], out.fields["HeightAboveGround"]
    np.testing.assert_allclose(out.xyz, land.xyz, rtol=0, atol=1e-6)
    assert codes.all()
    assert (
        np.where(np.isin(codes, [3, 4]), 5, codes) == land.fields["classification"]
    ).mean() > 0.9
    assert np.abs(heights[codes == 2]).mean() < 0.05
    assert heights[codes == 3].max(initial=0) < 0.5 <= heights[codes == 4].min()
    assert heights[codes == 4].max() < 2 <= heights[codes == 5].min()


def test_the_rasters_show_ground_roofs_and_trees(delivery, land):
    (dtm, grid), (dsm, _), (chm, _) = (
        read_raster(delivery[0] / f"{k}/<b>whole.tif") for k in KINDS
    )
    assert (grid.a, grid.e, grid.c % 0.5, grid.f % 0.5) == (0.5, -0.5, 0, 0)
    assert dtm.mask.mean() < 0.02 and (dsm >= dtm).all() and chm.min() == 0
    at = rasterio.transform.rowcol(grid, *(land.xyz[:, :2] + 1e-4).T)
    z, codes = land.xyz[:, 2], land.fields["classification"]
    assert np.sqrt(np.mean((dtm[at] - z)[codes == 2] ** 2)) < 0.1
    assert (dsm[at] >= z - 1e-3).mean() > 0.999
    assert (
        np.ma.median((dsm - dtm)[at][codes == 6]) > 2.5 and np.ma.median(chm[at][codes == 6]) == 0
    )
    assert np.ma.median(chm[at][codes == 5]) > 3


def test_the_report_has_maps_counts_and_the_control_points(delivery, land):
    page = (delivery[0] / "report.html").read_text()
    assert page.count("<img") == 2 and "<b>" not in page and "&lt;b&gt;whole" in page
    assert f"{len(land):,}" in page and "The model is unsure of" in page
    covered, listed, rmse = re.search(r"At (\d+) of (\d+) .* RMSE of ([\d.]+)", page).groups()
    assert int(covered) == int(listed) - 1
    assert float(rmse) == pytest.approx(0.25, abs=0.03)
    assert rmse in delivery[1].out


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_four_tiles_give_the_rasters_of_their_union(cli, delivery, land, tmp_path, shards):
    quarter = (land.xyz[:, :2] > land.xyz[:, :2].mean(axis=0)) @ [1, 2]
    for number in range(4):
        save_las(tmp_path / f"in/{number}.laz", land[quarter == number])
    command = ["deliver", tmp_path / "in", "--out", tmp_path / "out", "--resolution", 0.5]
    for shard in range(shards):
        cli(*command, "--shard", f"{shard}/{shards}")
    for kind in KINDS:
        joined, grid = merge(sorted((tmp_path / "out" / kind).iterdir()))
        whole, whole_grid = read_raster(delivery[0] / f"{kind}/<b>whole.tif")
        assert grid == whole_grid
        np.testing.assert_array_equal(joined[0], whole.data)
    assert "4 of 4 tiles" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "out/chm/2.tif").unlink()
    assert "1 delivered, 3 already done" in cli(*command).out


@pytest.mark.slow
@pytest.mark.parametrize(("version", "point_format"), [("1.2", 1), ("1.4", 6)])
@pytest.mark.parametrize(("code", "unit"), [(32631, 1), (2263, US_FOOT)])
def test_pdal_and_gdal_open_every_output(
    cli, tool, tile, tmp_path, version, point_format, code, unit
):
    before = save_las(tmp_path / "a.las", tile, version, point_format, f"EPSG:{code}", unit)
    cli("deliver", tmp_path / "a.las", "--out", tmp_path / "out", "--resolution", 1)

    found = tool("pdal", "info", "--all", tmp_path / "out/laz/a.laz")
    facts = found["metadata"]
    assert (facts["minor_version"], facts["dataformat_id"], facts["count"]) == (4, 6, len(tile))
    assert pyproj.CRS(facts["srs"]["wkt"]).to_epsg() == code
    heights = next(s for s in found["stats"]["statistic"] if s["name"] == "HeightAboveGround")
    assert heights["maximum"] * unit == pytest.approx(np.ptp(tile.xyz[:, 2]), rel=0.4)
    after = laspy.read(tmp_path / "out/laz/a.laz")
    for name in ("X", "Y", "Z", "intensity", "gps_time", "return_number", "number_of_returns"):
        np.testing.assert_array_equal(after[name], before[name])
    for kind in KINDS:
        tiff = tool("gdalinfo", "-json", tmp_path / f"out/{kind}/a.tif")
        (band,) = tiff["bands"]
        assert pyproj.CRS(tiff["coordinateSystem"]["wkt"]).to_epsg() == code
        assert (band["type"], band["noDataValue"], band["block"]) == (
            "Float32",
            -999999,
            [256, 256],
        )
        assert tiff["geoTransform"][1] * unit == pytest.approx(1)
        assert tiff["metadata"]["IMAGE_STRUCTURE"]["COMPRESSION"] == "DEFLATE"


def test_noise_touches_no_raster_and_a_suppliers_codes_can_stay(cli, tile, tmp_path):
    noisy = tile[np.r_[0:40:1, 0 : len(tile)]]
    noisy.xyz[:40, :2] = tile.xyz[:: len(tile) // 40][:40, :2]
    noisy.xyz[:40, 2] += np.resize([-60, 150], 40) * np.linspace(1, 2, 40)
    noisy.fields["classification"][:] = 0
    noisy.fields["classification"][[0, 1, 50, 51]] = 7, 18, 6, 9
    write_cloud(tmp_path / "a.laz", noisy)
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--keep", "6,9")
    codes = read_cloud(tmp_path / "out/laz/a.laz").fields["classification"]
    assert codes[:40].tolist() == [7, 18] * 20 and codes[50:52].tolist() == [6, 9]
    for kind in KINDS[:2]:
        z = read_raster(tmp_path / f"out/{kind}/a.tif")[0]
        assert tile.xyz[:, 2].min() - 1 < z.min() < z.max() < tile.xyz[:, 2].max() + 0.01


def test_odd_tiles_do_not_stop_the_rest(cli, tile, tmp_path):
    write_cloud(tmp_path / "in/three.laz", Cloud(tile.xyz[:3] + 9000))
    write_cloud(tmp_path / "in/no_crs.ply", Cloud(tile.xyz - tile.xyz[0]))
    write_cloud(tmp_path / "in/none.laz", tile[:0])
    roofs = replace(tile, xyz=tile.xyz + 5000, fields={"classification": np.full(len(tile), 6)})
    write_cloud(tmp_path / "in/no_ground.laz", roofs)
    (tmp_path / "in/broken.laz").write_bytes(b"LASF")
    said = cli("deliver", tmp_path / "in", "--out", tmp_path / "out", "--keep", 6, status=2)
    assert "no_ground.laz has no ground" in said.err and "no_crs.ply states no coord" in said.err
    delivered = files_in(tmp_path / "out/laz")
    assert delivered[:2] == ["no_crs.laz", "no_ground.laz"]
    for name in ("three.laz", "none.laz", "broken.laz"):
        assert (name in delivered) != (f"\n  {tmp_path / 'in' / name} " in said.err)
    assert read_raster(tmp_path / "out/dtm/no_ground.tif")[0].mask.all()
    assert "broken.laz" in (tmp_path / "out/report.html").read_text()


def test_a_users_raster_is_never_replaced(cli, tile, tmp_path):
    write_cloud(tmp_path / "a.laz", tile)
    (tmp_path / "out/dtm").mkdir(parents=True)
    (tmp_path / "out/dtm/a.tif").write_text("mine")
    said = cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", status=2)
    assert "no record of it" in said.err
    assert (tmp_path / "out/dtm/a.tif").read_text() == "mine"


@pytest.mark.slow
def test_the_terrain_spans_a_large_roof_and_a_canal_but_not_a_wide_gap():
    xy = np.random.default_rng(0).uniform(0, [600, 300], (200_000, 2))
    xy = xy[~((np.abs(xy[:, 0] - 420) < 10) | (np.abs(xy[:, 0] - 520) < 40))]
    on_roof = (np.abs(xy - [240, 150]) < 100).all(axis=1)
    pixels = Pixels(0.5, 0.5)
    pixels.add(
        np.c_[xy, xy @ [0.5, 0.1] + 9 * on_roof], np.uint8(np.where(on_roof, 6, 2)), ~on_roof
    )
    dtm = np.vstack([Terrain(pixels).surfaces((i, 1)).dtm for i in range(5)])
    expected = (
        (np.indices(dtm.shape).T + np.array([0.5, 256.5])).T.transpose(1, 2, 0) / 2 @ [0.5, 0.1]
    )
    errors = np.abs(dtm - expected)[6:950]
    assert errors.mean() < 0.01 and errors.max() < 0.15
    assert np.isnan(dtm[970:1110]).all()


def test_the_resolution_follows_the_density():
    assert [propose_resolution(density) for density in (0.2, 1, 4, 13, 60)] == [5, 2, 1, 0.5, 0.25]


def test_test_scores_each_file_in_the_classes_given(cli, tile, land, tmp_path):
    for name, cloud in (("a", tile), ("b", replace(land, xyz=land.xyz + 4000))):
        codes = np.where(cloud.fields["classification"] == 2, 2, 40)
        write_cloud(tmp_path / f"{name}.laz", replace(cloud, fields={"classification": codes}))
    classes = ["--class", "ground=2,9", "--class", "rest=40,1,5,6,17"]
    scores = cli("test", "asprs", tmp_path, *classes, "--json").json
    assert [file["path"] for file in scores["files"]] == [
        str(tmp_path / n) for n in ("a.laz", "b.laz")
    ]
    assert min(scores["iou"]["ground"], scores["iou"]["rest"]) > 0.9
    assert scores["ground_error"] == np.mean([file["ground_error"] for file in scores["files"]])
    assert 0 < scores["ground_error"] < 0.03 and 0 < scores["terrain_rmse"] < 0.2
    assert "b.laz" in cli("test", "asprs", tmp_path, *classes).out


def test_a_raster_of_many_blocks_has_each_once_and_in_its_place(cli, tmp_path):
    xy = np.random.default_rng(0).uniform([100, 170], [700, 740], (300_000, 2))
    xyz = np.c_[xy, xy @ [0.1, 0.03]] + [500_000, 5_400_000, 0]
    write_cloud(tmp_path / "a.laz", Cloud(xyz, {"classification": np.full(len(xyz), 2, "u1")}))
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--keep=all", "--resolution=1")
    with rasterio.open(path := tmp_path / "out/dtm/a.tif") as tiff:
        in_blocks = sum(tiff.block_size(1, *place) for place, _ in tiff.block_windows())
        assert path.stat().st_size < 1.02 * in_blocks
        x, y = np.reshape(tiff.xy(*np.indices(tiff.shape)), (2, *tiff.shape))
        errors = tiff.read(1) - (0.1 * (x - 500_000) + 0.03 * (y - 5_400_000))
    assert np.abs(errors[5:-5, 5:-5]).max() < 0.05
