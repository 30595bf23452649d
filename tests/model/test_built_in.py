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
