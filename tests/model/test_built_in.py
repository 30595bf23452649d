"""The aerial model that comes with the package."""

import dataclasses
import shutil

import numpy as np
import pytest
from helpers import CLASS_OPTIONS

from kpconv import Cloud, Predictor, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.errors import DataError
from kpconv.model.catalogue import BUILT_IN
from kpconv.model.loading import load_checkpoint


@pytest.fixture(scope="module")
def aerial():
    return Predictor("aerial")


def agreement(labels, tile):
    return (labels == tile.fields["classification"]).mean()


def test_it_is_small_and_names_no_folder():
    assert BUILT_IN["aerial"].weights.stat().st_size <= 5e6
    checkpoint = load_checkpoint("aerial")
    assert checkpoint.config.train_data == checkpoint.config.val_data == []
    assert checkpoint.progress is None


def test_it_gives_a_tile_standard_las_codes(cli, survey, tmp_path):
    said = cli("predict", "aerial", survey / "val/c.laz", "--out", tmp_path / "c.laz")
    tile = read_cloud(tmp_path / "c.laz")
    assert set(tile.fields["preds"]) == {1, 2, 5, 6}
    assert agreement(tile.fields["preds"], tile) > 0.9
    assert "Warning" not in said.err


def test_positions_alone_will_do_and_return_numbers_are_used(aerial, tile):
    bare, full = aerial.predict(Cloud(tile.xyz)), aerial.predict(tile)
    assert agreement(bare.labels, tile) > 0.9
    assert (bare.confidence != full.confidence).mean() > 0.5


def test_a_steep_hillside_keeps_its_labels(aerial, tile):
    rise = 0.4 * (tile.xyz[:, :1] - tile.xyz[0, 0]) * [0, 0, 1]
    assert (
        agreement(aerial.predict(dataclasses.replace(tile, xyz=tile.xyz + rise)).labels, tile) > 0.9
    )


@pytest.mark.parametrize(("size", "density"), [(12, 600), (6, 2000)])
def test_a_density_far_from_the_training_datas_gets_a_warning(aerial, caplog, size, density):
    aerial.predict(simulate_survey(0, size, density))
    assert "points a square metre, but the model was trained on" in caplog.text


def test_only_a_model_of_that_name_hides_it(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "aerial").mkdir()
    assert load_checkpoint("aerial").path == BUILT_IN["aerial"].weights
    shutil.copytree(trained, tmp_path / "aerial", dirs_exist_ok=True)
    assert load_checkpoint("aerial").path.parts[0] == "aerial"


def test_fine_tuning_starts_from_it_even_without_return_numbers(cli, tile, tmp_path):
    write_cloud(tmp_path / "bare.ply", Cloud(tile.xyz, {"label": tile.fields["classification"]}))
    length = ["--epochs", 1, "--set", "steps_per_epoch=2", "--set", "val_steps=1"]
    options = [*CLASS_OPTIONS, *length, "--out", tmp_path / "run"]
    cli("train", tmp_path / "bare.ply", "--finetune", "aerial", *options)
    assert np.loadtxt(tmp_path / "run/training.txt", skiprows=1)[0, 4] > 0.85


def test_it_scores_on_real_tiles_that_it_never_saw(cli, real_data):
    assert cli("test", "aerial", real_data / "data/aerial/val", "--json").json["miou"] > 0.8


def street(with_roofs):
    """A road between two rows of houses, as a car sees it; or with the roofs, as a drone does."""
    u, v = np.random.default_rng(0).random((2, 30_000))
    parts = [np.c_[60 * u, 16 * v - 8, 0 * u]]
    for side in (-1, 1):
        parts.append(np.c_[60 * u, 0 * u + 8 * side, 9 * v])
        parts += [np.c_[60 * u, (8 + 10 * v) * side, 0 * u + 9]] * with_roofs
    return Cloud(np.vstack(parts))


def test_a_street_is_refused_unless_the_user_insists(cli, tmp_path):
    write_cloud(path := tmp_path / "street.laz", street(with_roofs=False))
    for command in (["predict", "asprs"], ["deliver"]):
        out = tmp_path / command[0]
        assert "check_airborne=false" in cli(*command, path, "--out", out, status=2).err
        assert not list(out.glob("**/*.laz"))
        cli(*command, path, "--out", out, "--set", "check_airborne=false")
        assert list(out.glob("**/street.laz"))


def test_the_same_walls_with_their_roofs_are_labelled(aerial):
    cloud = street(with_roofs=True)
    assert (aerial.predict(cloud).labels[cloud.xyz[:, 2] == 9] == 6).mean() > 0.9


@pytest.mark.parametrize(
    "files", ["streets/val/*", "SemanticKitti/**/000000.bin", "S3DIS/Area_5/*/Annotations/*"]
)
def test_real_scans_from_the_ground_are_refused(aerial, real_data, files):
    xyz = np.vstack([read_cloud(path).xyz for path in (real_data / "data").glob(files)])
    with pytest.raises(DataError, match="not look airborne"):
        aerial.predict(Cloud(xyz))


def with_fault(real_data, name):
    """The true codes and the found ones, of a tile with that fault or landform."""
    cloud = read_cloud(real_data / "data/awkward/surveys" / name / "a.laz")
    return cloud.fields["user_data"], labels_of(cloud)


def labels_of(cloud):
    fields = {name: values for name, values in cloud.fields.items() if name != "classification"}
    return Predictor("asprs").predict(dataclasses.replace(cloud, fields=fields)).labels


def ground_error(truth, found):
    return (np.isin(truth, (2, 9)) != np.isin(found, (2, 9)))[~np.isin(truth, (0, 3, 7, 18))].mean()


def test_a_cloud_is_high_noise(real_data):
    truth, found = with_fault(real_data, "cloud")
    assert (found[truth == 18] == 18).mean() > 0.99
    assert not (found[truth != 18] == 18).any()


def test_photon_noise_is_found(real_data):
    truth, found = with_fault(real_data, "photon_noise")
    is_noise, is_found = np.isin(truth, (7, 18)), np.isin(found, (7, 18))
    assert is_found[is_noise].mean() > 0.8 and is_found[~is_noise].mean() < 0.001
    assert (found[truth == 7] == 2).mean() < 0.02


def test_both_of_two_misaligned_strips_are_ground(real_data):
    assert ground_error(*with_fault(real_data, "strips_apart")) < 0.02


def test_no_ground_is_left_on_a_huge_roof_in_a_corner(real_data):
    cloud = read_cloud(real_data / "data/surveys/val/us_industry_2.laz")
    truth, found = cloud.fields["classification"], labels_of(cloud)
    x, y, z = (cloud.xyz - cloud.xyz.min(axis=0)).T
    roof = (x < 200) & (y > 290) & (z > 15)
    assert roof.sum() > 50_000 and 2 not in truth[roof] and 2 not in found[roof]


def test_dense_bush_has_ground_all_over_in_a_file_as_in_python(cli, real_data, tmp_path):
    cloud = read_cloud(path := real_data / "data/surveys/train/nz_steep_bush.laz")
    truth, found = cloud.fields["classification"], labels_of(cloud)
    squares = (cloud.xyz[:, :2] - cloud.xyz[:, :2].min(axis=0)) // 20 @ [1, 1j]
    assert np.isin(np.unique(squares[truth == 2]), squares[found == 2]).mean() > 0.9
    cli("predict", "asprs", path, "--out", tmp_path / "out.laz")
    np.testing.assert_array_equal(read_cloud(tmp_path / "out.laz").fields["preds"], found)


def test_a_sea_is_water_and_its_cliffs_are_no_buildings(real_data):
    cloud = read_cloud(real_data / "data/surveys/val/cr_sea_cliffs_west.laz")
    truth, found = cloud.fields["classification"], labels_of(cloud)
    assert (found[truth == 9] == 9).mean() > 0.6
    assert (found[truth == 2] == 6).mean() < 0.01


def test_a_calm_lake_is_water_in_a_file_as_in_python(cli, real_data, tmp_path):
    cloud = read_cloud(path := real_data / "data/surveys/train/nl_wetland.laz")
    cli("predict", "asprs", path, "--out", tmp_path / "a.laz")
    found, is_water = (
        read_cloud(tmp_path / "a.laz").fields["preds"],
        cloud.fields["classification"] == 9,
    )
    assert (found[is_water] == 9).mean() > 0.85 and is_water[found == 9].mean() > 0.85
    np.testing.assert_array_equal(found, Predictor("asprs").predict(cloud).labels)


def test_conductors_with_single_returns_are_wires_and_not_noise(real_data):
    found = labels_of(read_cloud(real_data / "data/surveys/val/ca_power_corridor_pond.laz"))
    assert (found == 14).sum() > 9000 and (found == 15).sum() > 500
    assert (found == 18).sum() < 100


def test_a_file_with_no_unit_is_said_to_be_read_in_metres(cli, tile, tmp_path):
    write_cloud(path := tmp_path / "bare.laz", Cloud(tile.xyz))
    assert "read in metres" in cli("predict", "asprs", path, "--out", tmp_path / "a.laz").err
    given = cli("predict", "asprs", path, "--out", tmp_path / "b.laz", "--set", "unit=metre")
    assert "read in metres" not in given.err


@pytest.mark.parametrize("model", ["asprs", "aerial"])
def test_a_power_line_in_unstated_metres_is_not_taken_for_feet(real_data, model, monkeypatch):
    monkeypatch.setattr("kpconv.inference.feet._MOST_DOUBT", 0)
    monkeypatch.setattr("kpconv.inference.feet._CLEARLY_BETTER", 0)  # Its heights alone decide.
    xyz = read_cloud(real_data / "data/surveys/val/nl_power_line_3.laz").xyz
    under_the_line = Cloud(xyz[xyz[:, 1] < np.median(xyz[:, 1])])
    assert (Predictor(model).predict(under_the_line).labels == 2).mean() > 0.5


def test_a_forest_in_unstated_feet_is_refused(cli, real_data, tmp_path):
    cloud = read_cloud(real_data / "data/surveys/val/us_mountain_roads.laz")
    cloud = cloud[(cloud.xyz[:, :2] < np.median(cloud.xyz[:, :2], axis=0)).all(axis=1)]
    write_cloud(path := tmp_path / "feet.laz", dataclasses.replace(cloud, xyz=cloud.xyz / 0.3048))
    command = "predict", "asprs", path, "--out", tmp_path / "out.laz"
    assert "--set unit=foot" in cli(*command, status=2).err
    cli(*command, "--set", "unit=foot")
