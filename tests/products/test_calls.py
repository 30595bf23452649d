"""Tiles of separate calls are labelled together, as if one call had named them all."""

import shutil

import numpy as np
import pytest
from test_remaking import correct, products_in

from kpconv import read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey


@pytest.fixture(scope="module")
def project(cli, tmp_path_factory):
    """Two halves of a town, and the western one delivered alone."""
    folder, town = tmp_path_factory.mktemp("calls"), simulate_survey(4, size=70, density=3)
    is_west = town.xyz[:, 0] < np.median(town.xyz[:, 0])
    write_cloud(folder / "monday/west.laz", town[is_west])
    write_cloud(folder / "tuesday/east.laz", town[~is_west])
    cli("deliver", folder / "monday", "--out", folder / "out", "--resolution", 1)
    cli(
        "deliver", folder / "monday", folder / "tuesday", "--out", folder / "one", "--resolution", 1
    )
    return folder


@pytest.fixture
def here(project, tmp_path):
    """The whole project has moved."""
    return shutil.copytree(project, tmp_path / "moved")


def classes_in(out, name):
    return read_cloud(out / f"laz/{name}.laz").fields["classification"]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_later_call_gives_what_one_call_does(cli, here, shards):
    command = "deliver", here / "tuesday", "--out", here / "out"
    assert (classes_in(here / "out", "west") != classes_in(here / "one", "west")).any()
    for shard in range(shards):
        assert "saw nothing" not in cli(*command, "--shard", f"{shard}/{shards}").err
    assert products_in(here / "out") == products_in(here / "one")
    assert "0 delivered, 1 already done" in cli(*command).out
    assert "0 delivered, 2 already done" in cli(*command, here / "monday").out


def test_a_corrected_tile_lends_its_points_and_keeps_its_classes(cli, here):
    corrected = correct(here / "out/laz/west.laz", 6, lambda xyz: np.arange(len(xyz)) < 50)
    cli("deliver", here / "tuesday", "--out", here / "out")
    np.testing.assert_array_equal(classes_in(here / "out", "west"), corrected)
    is_ground = [classes_in(here / out, "east") == 2 for out in ("out", "one")]
    np.testing.assert_array_equal(*is_ground)


def test_other_options_reach_only_the_tiles_that_are_named(cli, here):
    before = classes_in(here / "out", "west")
    cli("deliver", here / "tuesday", "--out", here / "out", "--bands", "1,9")
    np.testing.assert_array_equal(classes_in(here / "out", "west"), before)


@pytest.mark.parametrize("mishap", ["moved", "changed"])
def test_an_input_that_is_not_at_hand_is_named_and_its_tile_stays(cli, here, mishap):
    before = classes_in(here / "out", "west")
    (here / "monday").rename(here / "archive")
    if mishap == "changed":
        write_cloud(here / "monday/west.laz", read_cloud(here / "archive/west.laz")[::2])
    said = cli("deliver", here / "tuesday", "--out", here / "out").err
    assert "The model saw nothing of the adjoining west, as" in said
    np.testing.assert_array_equal(classes_in(here / "out", "west"), before)
    cli("deliver", here / "archive", "--out", here / "out")
    assert products_in(here / "out") == products_in(here / "one")
