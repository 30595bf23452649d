"""A delivery remembers its options, and labels nothing again because one was left out."""

import shutil

import numpy as np
import pytest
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
