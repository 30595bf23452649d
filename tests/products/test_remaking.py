"""A delivery's products follow the classes in its LAZ files."""

import os
import shutil
import subprocess
from dataclasses import replace

import laspy
import numpy as np
import pytest
import rasterio
from helpers import ROOT, edits_for, files_in, python
from test_delivery import KINDS, read_raster

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.io.geopackage import read_points

CORNER = np.array([512_000.0, 5_400_000.0, 100])
SHED = CORNER[:2] + np.array([57, 20])  # across the edge of the tiles a and b


def a_strip():
    """Three tiles of a slope, with a shed that was taken for ground. The tile c lies far off."""
    xy = np.random.default_rng(0).uniform(0, [180, 40], (15_000, 2)).round(2)
    tiles = xy[:, 0] // 60
    xy[tiles == 2, 0] += 400
    xyz = CORNER + np.c_[xy, 0.1 * xy[:, 0]]
    xyz[is_on_the_shed(xyz), 2] += 3.8
    cloud = Cloud(xyz.round(2), {"classification": np.full(len(xyz), 2)})
    return {name: cloud[tiles == number] for number, name in enumerate("abc")}


def is_on_the_shed(xyz):
    return (np.abs(xyz[:, :2] - SHED) < 2.95).all(axis=1)


def correct(laz, code=6, pick=is_on_the_shed):
    """As another program would."""
    las = laspy.read(laz)
    las.classification = np.where(pick(las.xyz), code, las.classification)
    las.write(laz)
    return np.array(las.classification)


def products_in(folder):
    names = [name for name in files_in(folder) if name.startswith(("laz", *KINDS))]
    return {name: (folder / name).read_bytes() for name in names}


def assert_as_if_fresh(cli, out, *options):
    fresh = out.with_name(f"fresh_{len(list(out.parent.iterdir()))}")
    cli("deliver", out / "laz", "--out", fresh, "--keep", "all", *options)
    for name, content in products_in(fresh).items():
        if name.endswith(".tif"):
            assert (out / name).read_bytes() == content, name
        else:
            ours, theirs = (read_cloud(folder / name).fields for folder in (out, fresh))
            np.testing.assert_equal(ours, theirs)
    assert blunders_in(out) == blunders_in(fresh)


def blunders_in(out):
    _, places = read_points(out / "review.gpkg", "places")
    return places["description"][places["kind"] != "doubt"].tolist()


@pytest.fixture(scope="module")
def first(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    for name, cloud in a_strip().items():
        write_cloud(folder / f"in/{name}.laz", cloud)
    cli("deliver", folder / "in", "--out", folder / "out", "--keep", "all")
    return folder


@pytest.fixture
def again(cli, first, tmp_path, monkeypatch):
    """Runs the first command again, on a copy of its folders."""
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda *more, **how: cli("deliver", "in", "--out", "out", "--keep", "all", *more, **how)


def test_an_edit_reaches_the_heights_the_rasters_and_the_neighbours_edge(cli, again, tmp_path):
    out = tmp_path / "out"
    (bump,), before = blunders_in(out), products_in(out)
    assert bump.startswith("A bump of 3.8 m")
    (out / "laz/a.copc.laz").write_text("QGIS's index of the old classes")
    codes = correct(out / "laz/a.laz")

    assert "0 delivered, 1 already done, 2 remade" in again().out
    cloud = read_cloud(out / "laz/a.laz")
    assert np.array_equal(cloud.fields["classification"], codes)
    assert cloud.fields["HeightAboveGround"][codes == 6] == pytest.approx(3.8, abs=0.05)
    (out / "laz/a.copc.laz.earlier-1").unlink()
    changed = {name for name, content in products_in(out).items() if content != before[name]}
    assert {"dtm/a.tif", "dtm/b.tif", "laz/b.laz"} <= changed
    assert not {name for name in changed if "/c." in name or name.startswith("chm")}
    assert blunders_in(out) == []
    assert "Corrected since they were labelled: a." in (out / "report.html").read_text()
    assert_as_if_fresh(cli, out)
    assert "0 delivered, 3 already done" in again().out


def test_an_edit_that_changes_no_height_leaves_the_users_file_as_it_is(again, tmp_path):
    correct(laz := tmp_path / "out/laz/c.laz", 11, lambda xyz: xyz[:, 1] < SHED[1])
    content = laz.read_bytes()
    assert "1 remade" in again().out
    assert laz.read_bytes() == content
    assert "road surface" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("lost", ["a.sums", "b.sums", ".terrain", ""])
@pytest.mark.slow
def test_the_hidden_notes_can_be_lost(cli, again, tmp_path, lost):
    note = tmp_path / "out/.kpconv" / lost
    shutil.rmtree(note) if note.is_dir() else note.write_bytes(note.read_bytes()[:-100])
    codes = correct(tmp_path / "out/laz/a.laz")
    again()
    assert np.array_equal(read_cloud("out/laz/a.laz").fields["classification"], codes)
    assert_as_if_fresh(cli, tmp_path / "out")


def test_it_runs_without_the_inputs_and_on_other_pixels(cli, again, tmp_path):
    shutil.rmtree("in")
    correct(tmp_path / "out/laz/a.laz")
    assert "3 remade" in cli("deliver", "out", "--out", "out", "--resolution", 2).out
    assert read_raster("out/dtm/c.tif")[1].a == 2
    assert_as_if_fresh(cli, tmp_path / "out", "--resolution", 2)


@pytest.mark.slow
def test_deleted_points_shrink_the_rasters(cli, again, tmp_path):
    las = laspy.read("out/laz/a.laz")
    las[np.asarray(las.x) > CORNER[0] + 20].write("out/laz/a.laz")
    again()
    assert read_raster("out/dtm/a.tif")[1].c == CORNER[0] + 20
    assert_as_if_fresh(cli, tmp_path / "out")


@pytest.mark.slow
def test_a_tile_that_pdal_has_saved_gets_its_heights_back(cli, again, tool, tmp_path):
    tool("pdal", "info", "out/laz/a.laz")  # It skips the test if PDAL is missing.
    rule = f"--filters.assign.value=Classification=6 WHERE Z > {CORNER[2] + 8}"
    options = ["--writers.las.forward=all", "--writers.las.extra_dims=all"]
    subprocess.run(
        ["pdal", "translate", "out/laz/a.laz", "b.laz", "assign", rule, *options], check=True
    )
    shutil.move("b.laz", "out/laz/a.laz")
    again()
    fields = read_cloud("out/laz/a.laz").fields
    assert [name for name in fields if "Height" in name] == ["HeightAboveGround"]
    assert fields["HeightAboveGround"][fields["classification"] == 6].min() > 3.7
    assert_as_if_fresh(cli, tmp_path / "out")


@pytest.mark.parametrize("harm", ["cut short", "no longer lies where"])
def test_a_tile_that_was_spoilt_fails_alone_until_it_is_restored(again, tmp_path, harm):
    laz, before = tmp_path / "out/laz/a.laz", products_in(tmp_path / "out")
    if harm == "cut short":
        laz.write_bytes(before["laz/a.laz"][:-300])
    else:
        write_cloud(laz, replace(a_strip()["a"], xyz=a_strip()["a"].xyz * 3.28))
    spoilt = laz.read_bytes()
    assert harm in again(status=2).err
    assert products_in(tmp_path / "out") == before | {"laz/a.laz": spoilt}
    assert "Failed: a.laz" in (tmp_path / "out/report.html").read_text()
    laz.write_bytes(before["laz/a.laz"])
    again()
    assert "Failed" not in (tmp_path / "out/report.html").read_text()


def test_an_edited_raster_or_list_of_places_is_never_replaced(again, tmp_path):
    with rasterio.open("out/dtm/a.tif", "r+") as tiff:
        tiff.write(tiff.read() + 1)
    with (tmp_path / "out/review.gpkg").open("ab") as stream:
        stream.write(b"ticked off")
    (tmp_path / "out/review.gpkg-wal").write_text("as QGIS keeps it while the file is open")
    before = products_in(tmp_path / "out")
    correct(tmp_path / "out/laz/a.laz")
    assert "dtm/a.tif may hold edits" in again().err
    after = products_in(tmp_path / "out")
    assert after["dtm/a.tif"] == before["dtm/a.tif"] and after["dtm/b.tif"] != before["dtm/b.tif"]
    assert (tmp_path / "out/review.earlier-1.gpkg").read_bytes().endswith(b"ticked off")
    assert [file.name for file in tmp_path.glob("out/*-wal*")] == ["review.gpkg-wal.earlier-1"]


@pytest.mark.slow
def test_corrections_outlast_other_options_and_refuse_another_input(again, tmp_path):
    codes = correct(tmp_path / "out/laz/a.laz")
    again()
    assert "a.laz holds corrections" in again("--resolution", 2).err
    assert read_raster("out/dtm/a.tif")[1].a == 2
    write_cloud("in/a.laz", a_strip()["a"][:3000])
    said = again(status=2).err
    assert "in/a.laz has changed since it was delivered" in said and "holds corrections" in said
    assert np.array_equal(read_cloud("out/laz/a.laz").fields["classification"], codes)


def test_a_file_of_edits_is_taken_once(cli, again, tmp_path):
    edits = edits_for(tmp_path / "out/laz/a.laz", tmp_path)
    assert "2 remade" in again("--edits", edits).out
    assert (read_cloud("out/laz/a.laz").fields["classification"] == 23).all()
    assert (read_cloud("in/a.laz").fields["classification"] == 2).all()
    assert "pond" in (tmp_path / "out/report.html").read_text()
    codes = correct(tmp_path / "out/laz/a.laz", 2, lambda xyz: xyz[:, 0] < CORNER[0] + 30)
    assert "has the edits of" in again("--edits", edits).err
    assert np.array_equal(read_cloud("out/laz/a.laz").fields["classification"], codes)
    assert_as_if_fresh(cli, tmp_path / "out")


def test_edits_of_another_survey_are_refused(again, tile, tmp_path):
    write_cloud("other.laz", tile)
    before = products_in(tmp_path / "out")
    assert "fits no tile" in again("--edits", edits_for(tmp_path / "other.laz"), status=2).err
    assert products_in(tmp_path / "out") == before


@pytest.mark.slow
def test_tiles_of_several_calls_or_shards_meet_without_a_seam(cli, first, tmp_path):
    for name in "abc":
        cli("deliver", first / f"in/{name}.laz", "--out", tmp_path / "calls", "--keep", "all")
    command = ["deliver", first / "in", "--out", tmp_path / "shards", "--keep", "all", "--shard"]
    for shard in ("0/3", "1/3", "2/3"):
        assert "remade" not in cli(*command, shard).out
    assert products_in(tmp_path / "shards") == products_in(first / "out")
    assert_as_if_fresh(cli, tmp_path / "calls")
    correct(tmp_path / "shards/laz/a.laz")
    for shard in ("1/3", "0/3", "2/3"):
        cli(*command, shard)
    assert_as_if_fresh(cli, tmp_path / "shards")


def test_the_model_is_not_run_again_and_a_corrected_doubt_is_closed(cli, tmp_path, monkeypatch):
    write_cloud(tmp_path / "in/a.laz", simulate_survey(4, size=60, density=3))
    cli(*(command := ["deliver", tmp_path / "in", "--out", out := tmp_path / "out"]))
    xy, places = read_points(out / "review.gpkg", "places")
    doubts = xy[places["kind"] == "doubt"]
    correct(out / "laz/a.laz", 6, lambda xyz: (np.abs(xyz[:, :2] - doubts[0]) < 4).all(axis=1))

    monkeypatch.delattr("kpconv.inference.predictor.load_engine")
    assert "1 remade" in cli(*command).out
    xy, places = read_points(out / "review.gpkg", "places")
    assert len(doubts) > 1 and np.array_equal(xy[places["kind"] == "doubt"], doubts[1:])
    assert_as_if_fresh(cli, out)


@pytest.mark.slow
def test_a_tile_of_release_2_follows_once_its_rasters_are_moved_away(cli, real_data, tmp_path):
    release, out = real_data / "reference/release-2", tmp_path / "out"
    shutil.copytree(release / "delivery", out, copy_function=shutil.copyfile)
    for folder in (out, *filter(lambda path: path.is_dir(), out.rglob("*"))):
        folder.chmod(0o755)
    codes = correct(out / "laz/clean.laz", 2, lambda xyz: xyz[:, 0] < xyz[:, 0].min() + 10)
    assert "Remove the rasters" in cli("deliver", release / "tiles", "--out", out).err
    assert len(read_points(out / "review.gpkg", "places")[0]) == 10
    for kind in KINDS:
        (out / kind / "clean.tif").unlink()
    assert "1 remade" in cli("deliver", release / "tiles", "--out", out).out
    assert "1 already done" in cli("deliver", release / "tiles", "--out", out).out
    assert np.array_equal(read_cloud(out / "laz/clean.laz").fields["classification"], codes)
    assert_as_if_fresh(cli, out)


@pytest.mark.slow
def test_following_an_edit_does_not_load_torch(again, tmp_path):
    """That alone would take a third of its time."""
    again()
    correct(tmp_path / "out/laz/a.laz")
    program = "import sys; sys.modules['torch'] = None; from kpconv.cli import main; main()"
    said = python(
        "-c",
        program,
        "deliver",
        "in",
        "--out",
        "out",
        "--keep",
        "all",
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert "2 remade" in said.stdout
