"""Tiles of separate calls are labelled together, as if one call had named them all."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from test_remaking import correct, products_in

from kpconv import read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.products.choices import Choices, standing_choices
from kpconv.products.folder import DeliveryFolder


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
        assert "other neighbours" not in cli(*command, "--shard", f"{shard}/{shards}").err
    assert products_in(here / "out") == products_in(here / "one")
    assert "0 delivered, 1 already done" in cli(*command).out
    assert "0 delivered, 2 already done" in cli(*command, here / "monday").out


def test_a_corrected_tile_lends_its_points_and_keeps_its_classes(cli, here):
    corrected = correct(here / "out/laz/west.laz", 6, lambda xyz: np.arange(len(xyz)) < 50)
    cli("deliver", here / "tuesday", "--out", here / "out")
    np.testing.assert_array_equal(classes_in(here / "out", "west"), corrected)
    is_ground = [classes_in(here / out, "east") == 2 for out in ("out", "one")]
    np.testing.assert_array_equal(*is_ground)


@pytest.mark.parametrize("option", [("--bands", "1,9"), ("--set", "unit=metre")])
def test_other_options_reach_only_the_tiles_that_are_named(cli, here, option):
    def ground_in(out):
        return [(classes_in(here / out, name) == 2).tolist() for name in ("west", "east")]

    before = classes_in(here / "out", "west")
    said = cli("deliver", here / "tuesday", "--out", here / "out", *option).err
    assert "may be ground: west." in said
    np.testing.assert_array_equal(classes_in(here / "out", "west"), before)
    # The western LAZ got new heights last, but the eastern one was labelled last.
    assert standing_choices(DeliveryFolder(here / "out"), ()).differences(Choices())
    cli("deliver", here / "monday", "--out", here / "out")
    assert ground_in("out") == ground_in("one")


@pytest.mark.parametrize("mishap", ["moved", "changed"])
def test_a_delivered_tile_stands_in_for_an_input_that_is_not_at_hand(cli, here, mishap):
    before = classes_in(here / "out", "west")
    (here / "monday").rename(here / "archive")
    if mishap == "changed":
        write_cloud(here / "monday/west.laz", read_cloud(here / "archive/west.laz")[::2])
    assert "may be ground: west." in cli("deliver", here / "tuesday", "--out", here / "out").err
    np.testing.assert_array_equal(classes_in(here / "out", "west"), before)
    is_ground = [classes_in(here / out, "east") == 2 for out in ("out", "one")]
    np.testing.assert_array_equal(*is_ground)
    assert "1 delivered" in cli("deliver", here / "archive", "--out", here / "out").out
    assert products_in(here / "out") == products_in(here / "one")


def test_a_tile_keeps_a_neighbour_whose_input_is_gone_when_it_gains_another(cli, here):
    east = read_cloud(here / "tuesday/east.laz")
    write_cloud(here / "tuesday/far.laz", replace(east, xyz=east.xyz + np.array([290, 0, 0])))
    before = classes_in(here / "one", "east") == 2
    shutil.rmtree(here / "monday")
    assert "2 delivered" in cli("deliver", here / "tuesday", "--out", here / "one").out
    np.testing.assert_array_equal(classes_in(here / "one", "east") == 2, before)
