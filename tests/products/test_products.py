"""What `deliver` makes of surveys as they really come."""

import os
import subprocess
import sys
from dataclasses import replace

import laspy
import numpy as np
import pytest
import rasterio
from helpers import files_in
from scipy.spatial import KDTree
from test_delivery import read_raster, save_las

from kpconv import Config, read_cloud, write_cloud
from kpconv.datasets.registry import recipe_settings
from kpconv.datasets.simulator import simulate_survey
from kpconv.products.codes import las_scheme
from kpconv.products.layout import Layout

SMALL = simulate_survey(5, size=24, density=5)
WEST = SMALL.xyz[:, 0] < SMALL.xyz[:, 0].mean()


@pytest.fixture(scope="module")
def surveys(real_data):
    return real_data / "data/awkward/surveys"


def under(raster, xyz):
    values, grid = read_raster(raster)
    rows, columns = rasterio.transform.rowcol(grid, xyz[:, 0], xyz[:, 1])
    return values[np.clip(rows, 0, len(values) - 1), np.clip(columns, 0, values.shape[1] - 1)]


@pytest.mark.parametrize("shape", ["square", "stray point", "diagonal corridor"])
def test_density_is_that_of_the_land_that_has_points(tmp_path, shape):
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, [400, 10] if shape == "diagonal corridor" else [80, 50], (40_000, 2))
    xy = xy @ np.array([[1, 1], [-1, 1]]) / 2**0.5 if shape == "diagonal corridor" else xy
    xy[0] += 300 * (shape == "stray point")
    write_cloud(tmp_path / "a.laz", replace(SMALL, xyz=np.c_[xy, 0 * xy[:, 0]] + 5e5, fields={}))
    assert Layout([tmp_path / "a.laz"], Config()).density() == pytest.approx(10, rel=0.2)


@pytest.mark.slow
def test_a_sparse_tile_keeps_its_roofs_in_a_dense_neighbours_pixels(cli, surveys, tmp_path):
    cli("deliver", surveys / "mixed_density", "--out", tmp_path)
    plane = read_cloud(tmp_path / "laz/plane.laz")
    roofs = plane.xyz[(plane.fields["user_data"] == 6) & (plane.fields["HeightAboveGround"] > 2.5)]
    between = (roofs + roofs[KDTree(roofs).query(roofs, 2)[1][:, 1]]) / 2
    heights = under(tmp_path / "dsm/plane.tif", between) - under(
        tmp_path / "dtm/plane.tif", between
    )
    assert (heights > 2).mean() > 0.9


@pytest.mark.slow
def test_a_measured_bed_is_the_terrain(cli, surveys, tmp_path):
    cli("deliver", surveys / "river_bed", "--out", tmp_path)
    cloud = read_cloud(tmp_path / "laz/a.laz")
    bed = cloud.xyz[cloud.fields["classification"] == 40]
    assert len(bed) and np.abs(under(tmp_path / "dtm/a.tif", bed) - bed[:, 2]).mean() < 0.15


@pytest.mark.slow
def test_one_place_in_several_files_is_one_scene(cli, surveys, tmp_path):
    cli("deliver", surveys / "ground_in_own_file", "--out", tmp_path)
    assert (read_cloud(tmp_path / "laz/off_ground.laz").fields["classification"] == 2).mean() < 0.1
    assert (read_cloud(tmp_path / "laz/ground.laz").fields["classification"] == 2).mean() > 0.95


def test_ept_is_refused_by_name_and_a_qgis_copy_is_skipped(cli, surveys, tmp_path):
    said = cli("deliver", surveys / "ept_folder", "--out", tmp_path, status=2)
    assert "is an EPT folder" in said.err and "pdal translate" in said.err
    assert "west.copc.laz" in cli("deliver", surveys / "qgis_copy", "--out", tmp_path).err
    assert files_in(tmp_path / "laz") == ["east.laz", "west.laz"]


def test_no_output_claims_to_be_copc(cli, tmp_path):
    write_cloud(tmp_path / "in/a.laz", SMALL)
    command = ["predict", "aerial", tmp_path / "in/a.laz", "--out", tmp_path / "b.copc.laz"]
    assert "--writers.copc.forward=all" in cli(*command, status=2).err
    (tmp_path / "in/a.laz").rename(tmp_path / "in/a.copc.laz")
    cli("deliver", tmp_path / "in", "--out", tmp_path / "out")
    assert files_in(tmp_path / "out/laz") == ["a.laz"]


@pytest.mark.parametrize(
    ("settings", "codes"),
    [
        (recipe_settings("DALES"), [2, 5, 1, 1, 14, 1, 15, 6]),
        (recipe_settings("Toronto3D") | {"classes": ["ground", "Trees", "xyzzy"]}, [2, 5, 1]),
        ({"classes": {"ground": 2, "shed": 23, "car": 64, "building": 6}}, [2, 23, 64, 6]),
    ],
)
def test_classes_get_their_las_codes_by_meaning(settings, codes):
    assert las_scheme(Config(**settings)).codes.tolist() == codes


@pytest.mark.parametrize(("keep", "is_kept"), [(None, True), ("2,9", True), ("none", False)])
def test_found_noise_is_withheld_and_a_suppliers_stays(cli, tmp_path, keep, is_kept):
    cloud = SMALL[np.r_[0, 0 : len(SMALL)]]
    cloud.xyz[0, 2] += 120
    codes = np.zeros(len(cloud), np.uint8)
    codes[marked := np.flatnonzero(cloud.fields["classification"] == 2)[5:15]] = 7
    write_cloud(tmp_path / "a.laz", replace(cloud, fields=cloud.fields | {"classification": codes}))
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", *["--keep", keep] * bool(keep))
    fields = read_cloud(tmp_path / "out/laz/a.laz").fields
    assert (fields["classification"][0], fields["withheld"][0]) == (18, 1)
    assert (fields["classification"][marked] == 7).tolist() == [is_kept] * 10


def test_key_points_and_overlap_become_flags_in_a_delivery(cli, tmp_path):
    las = save_las(tmp_path / "a.las", SMALL, "1.2", 1)
    ground = np.flatnonzero(SMALL.fields["classification"] == 2)
    las.classification[ground[:50]], las.classification[ground[50:90]] = 8, 12
    las.write(tmp_path / "a.las")
    cli("deliver", tmp_path / "a.las", "--out", tmp_path / "out", "--keep", 2)
    out = laspy.read(tmp_path / "out/laz/a.laz")
    assert np.flatnonzero(out.key_point).tolist() == ground[:50].tolist()
    assert np.flatnonzero(out.overlap).tolist() == ground[50:90].tolist()
    assert (out.classification[ground[:50]] == 2).all() and 12 not in out.classification


def test_an_earlier_delivery_within_the_input_is_not_delivered_again(cli, tmp_path):
    write_cloud(tmp_path / "a.laz", SMALL)
    cli("deliver", tmp_path, "--out", tmp_path / "first")
    cli("deliver", tmp_path, "--out", tmp_path / "second")
    assert files_in(tmp_path / "second/laz") == ["a.laz"]


def test_a_tile_is_done_again_once_its_neighbour_can_be_read(cli, tmp_path):
    write_cloud(tmp_path / "in/a.laz", SMALL[WEST])
    write_cloud(neighbour := tmp_path / "in/b.laz", SMALL[~WEST])
    cli("deliver", tmp_path / "in", "--out", tmp_path / "whole")
    content = neighbour.read_bytes()
    neighbour.write_bytes(content[:-200])
    cli("deliver", tmp_path / "in", "--out", out := tmp_path / "out", status=2)
    assert "1 of 2 tiles" in (out / "report.html").read_text()
    neighbour.write_bytes(content)
    assert "2 delivered" in cli("deliver", tmp_path / "in", "--out", out).out
    assert (out / "dtm/a.tif").read_bytes() == (tmp_path / "whole/dtm/a.tif").read_bytes()


def test_the_report_describes_the_folder_whatever_calls_filled_it(cli, tmp_path):
    for name, part in (("a", WEST), ("b", ~WEST)):
        write_cloud(tmp_path / f"{name}.laz", SMALL[part])
        cli("deliver", tmp_path / f"{name}.laz", "--out", out := tmp_path / "out")
    assert f"2 of 2 tiles are delivered, with {len(SMALL):,}" in (out / "report.html").read_text()
    (tmp_path / "b.laz").write_bytes(b"LASF")
    cli("deliver", tmp_path / "b.laz", "--out", out, status=2)
    page = (out / "report.html").read_text()
    assert "1 of 2 tiles" in page and "Failed: b.laz" in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["deliver", "--keep", 999], "run from 0 to 255"),
        (["deliver", "--resolution", 0.01], "far finer than the points"),
        (["predict", "aerial", "--into", "clasification"], "Give --into classification"),
        (["predict", "aerial", "--into", "classification", "--keep", 999], "run from 0 to 255"),
    ],
)
def test_a_slip_is_refused_before_any_work(cli, tmp_path, arguments, cause):
    write_cloud(tmp_path / "a.laz", SMALL)
    assert cause in cli(*arguments, tmp_path / "a.laz", "--out", tmp_path / "out", status=2).err
    assert not (tmp_path / "out/a.laz").exists() and not (tmp_path / "out/laz").exists()


@pytest.mark.slow
def test_names_in_any_encoding_are_delivered_and_printed(tmp_path):
    write_cloud(tmp_path / "in/Łódź.laz", SMALL[WEST])
    write_cloud(tmp_path / "in" / os.fsdecode(b"caf\xe9.laz"), SMALL[~WEST])
    for command in (["deliver", "in", "--out", "Łódź"], ["inspect", "in"]):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        subprocess.run(
            [sys.executable, "-m", "kpconv", *command], cwd=tmp_path, env=environment, check=True
        )
    assert len(files_in(tmp_path / "Łódź/dtm")) == 2
    assert "2 of 2 tiles" in (tmp_path / "Łódź/report.html").read_text()


def test_a_full_temporary_disk_is_named(cli, tmp_path, monkeypatch):
    write_cloud(tmp_path / "a.laz", SMALL)
    monkeypatch.setattr("kpconv.io.disk._MOST_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115, PTH123
    said = cli("predict", "aerial", tmp_path / "a.laz", "--out", tmp_path / "b.laz", status=2)
    assert "No space left" in said.err and "Set TMPDIR" in said.err
