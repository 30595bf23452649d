"""The aerial model that comes with the package."""

import dataclasses
import shutil

import numpy as np
import pytest
from helpers import CLASS_OPTIONS

from kpconv import Cloud, Predictor, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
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
