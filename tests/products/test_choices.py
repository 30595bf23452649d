"""A delivery remembers its options, and labels nothing again because one was left out."""

import shutil

import numpy as np
import pyproj
import pytest
from helpers import ROOT
from test_delivered_objects import save
from test_remaking import a_strip, products_in
from viewing import write_strokes

from kpconv import read_cloud, write_cloud


@pytest.fixture
def deliver(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ac":
        cloud = a_strip()[name][:1500]
        cloud.fields["classification"][:200] = 6  # which no model would say
        write_cloud(f"in/{name}.laz", cloud)
    return lambda *more, tiles="in", **how: cli("deliver", tiles, "--out", "out", *more, **how)


def codes_of(name):
    return read_cloud(f"out/laz/{name}.laz").fields["classification"]


def test_options_that_are_left_out_stay_as_they_were(deliver, tmp_path):
    deliver("--keep", "all", "--resolution", 2)
    before = products_in(tmp_path / "out")
    assert "2 already done" in deliver().out
    shutil.rmtree("out/.kpconv")
    assert "--keep all --resolution 2" in deliver().err
    assert products_in(tmp_path / "out") == before
    assert "2 delivered" in deliver("--model", "asprs").out
    assert (codes_of("a")[:200] != 6).any()


@pytest.mark.parametrize("options", [["--ground", "supplied"], ["--model", "aerial"]])
def test_edits_label_no_tile_again(deliver, tmp_path, options):
    deliver(*options)
    before = codes_of("c")
    strokes = [("shed", np.arange(9))]
    edits = write_strokes(tmp_path / "e.json", read_cloud("in/a.laz"), strokes, {"shed": [23]})
    assert "0 delivered" in deliver("--edits", edits).out
    assert (codes_of("a")[:9] == 23).all() and np.array_equal(codes_of("c"), before)
    assert "label it again" not in deliver("--edits", edits).err


def test_tiles_of_calls_with_other_options_keep_their_classes(deliver, tmp_path):
    deliver("--keep", "all", tiles="in/a.laz")
    deliver("--ground", "model", tiles="in/c.laz")
    before = products_in(tmp_path / "out")
    assert "To label it again, give --keep" in deliver().err
    assert products_in(tmp_path / "out") == before


def test_the_model_and_the_settings_are_remembered(deliver, tmp_path):
    deliver("--model", "aerial", "--set", "z_unit=foot")
    before = products_in(tmp_path / "out")
    (tmp_path / "out/laz/c.laz").unlink()
    said = deliver()
    assert "--model aerial --set z_unit=foot" in said.err and "1 delivered, 1 already" in said.out
    assert products_in(tmp_path / "out") == before


@pytest.mark.slow
def test_without_its_model_a_folder_keeps_its_classes_and_labels_no_more(deliver, tmp_path):
    shutil.copy(ROOT / "tests/stored/version_3/run/checkpoints/best_chkp.tar", "mine.tar")
    deliver("--model", "mine.tar", tiles="in/a.laz")
    assert str(tmp_path) not in (tmp_path / "out/.kpconv-manifest.jsonl").read_text()
    before = products_in(tmp_path / "out")
    assert "1 already done" in deliver(tiles=tmp_path / "in/a.laz").out
    (tmp_path / "mine.tar").rename("moved.tar")
    assert "Give --model" in deliver(status=2).err
    assert products_in(tmp_path / "out") == before
    deliver("--model", "moved.tar")
    assert len(codes_of("c")) == 1500


def test_a_remembered_unit_beats_only_the_system_that_it_was_given_for(deliver, tmp_path):
    for name, crs in {"a": "EPSG:32631", "b": "EPSG:32631", "c": "EPSG:25832"}.items():
        save(tmp_path / f"tagged/{name}.laz", a_strip()[name][:1500], crs=crs)
    deliver("--keep", "all", "--set", "unit=foot", tiles="tagged/a.laz")
    assert "c.laz states other units" in deliver(tiles="tagged", status=2).err
    assert sorted(file.stem for file in tmp_path.glob("out/laz/*.laz")) == ["a", "b"]
    deliver("--set", "default", tiles="tagged/c.laz")
    assert pyproj.CRS(read_cloud("out/laz/c.laz").crs).to_epsg() == 25832


def test_pixels_are_proposed_again_when_the_unit_is_corrected(cli, deliver, tmp_path):
    deliver("--keep", "all")
    deliver("--set", "unit=foot")
    cli("deliver", "in", "--out", "fresh", "--keep", "all", "--set", "unit=foot")
    assert products_in(tmp_path / "out") == products_in(tmp_path / "fresh")


def test_archiving_an_input_leaves_its_neighbour_as_it_was(deliver, tmp_path):
    write_cloud("in/b.laz", a_strip()["b"][:1500])
    deliver()
    before = products_in(tmp_path / "out")
    (tmp_path / "in/b.laz").unlink()
    assert "2 already done" in deliver().out
    assert products_in(tmp_path / "out") == before
    (tmp_path / "out/laz/b.laz").unlink()
    assert "2 delivered" in deliver().out
