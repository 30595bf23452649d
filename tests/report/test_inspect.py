"""`kpconv inspect`."""

import dataclasses
import shutil

import numpy as np
import pytest
from helpers import CLASS_OPTIONS

from kpconv import Cloud, Config, prepare, read_cloud, write_cloud
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.report.summary import summarize_file


def test_a_folder_gives_its_facts_and_the_settings_that_training_takes(cli, survey):
    found = cli("inspect", survey / "train", "--json").json
    file, cloud = found["files"][0], read_cloud(survey / "train/a.laz")
    assert (file["points"], file["fields"]) == (len(cloud), list(cloud.fields))
    assert file["extent"] == {
        "min": list(cloud.xyz.min(axis=0)),
        "max": list(cloud.xyz.max(axis=0)),
    }
    assert file["density"] == pytest.approx(len(cloud) / 50**2, rel=0.2)
    assert file["crs"] == "WGS 84 / UTM zone 31N"
    assert file["classes"]["ground"] == (cloud.fields["classification"] == 2).sum()
    config = prepare(Config(train_data=survey / "train"))[0]
    assert found["settings"] == {name: getattr(config, name) for name in found["settings"]}
    assert (len(found["files"]), len(found["settings"]), found["problems"]) == (2, 5, [])
    assert "high_vegetation" in cli("inspect", survey / "train").out
    assert "car=1" in cli("inspect", survey / "train", *CLASS_OPTIONS).out


def test_what_would_go_wrong_is_named(cli, tile, tmp_path):
    xyz, codes = tile.xyz.copy(), tile.fields["classification"].copy()
    xyz[0, 2], codes[1:4], codes[4] = xyz[0, 2] + 900, 9, 7
    fields = tile.fields | {"classification": codes}
    write_cloud(tmp_path / "odd.laz", dataclasses.replace(tile, xyz=xyz, fields=fields))
    write_cloud(tmp_path / "bare.ply", Cloud(np.vstack([tile.xyz[::40], [np.nan] * 3])))
    said = cli("inspect", tmp_path).out
    for problem in [
        "odd.laz has outliers: z runs",
        "The class water has only 3 points",
        "Missing from bare.ply, and so of no use as features: intensity",
        "no labels to train on in bare.ply",
        "bare.ply: 1 points have a coordinate that is not finite",
        "are noise or withheld",
    ]:
        assert problem in said


def test_a_damaged_file_does_not_hide_the_others(cli, survey, tmp_path):
    shutil.copy(survey / "val/c.laz", tmp_path)
    (tmp_path / "cut.laz").write_bytes((tmp_path / "c.laz").read_bytes()[:500])
    said = cli("inspect", tmp_path, "--json", status=2)
    assert ["error" in file for file in said.json["files"]] == [False, True]
    assert "cut.laz" in said.err
    assert cli("inspect", tmp_path / "cut.laz", status=2).out == ""


@pytest.mark.parametrize("points", [0, 1, 60])
def test_a_tiny_cloud_is_described(cli, tile, tmp_path, points):
    write_cloud(tmp_path / "tiny.laz", tile[:points])
    assert cli("inspect", tmp_path, "--json").json["files"][0]["points"] == points
    assert "tiny.laz" in cli("inspect", tmp_path).out


@pytest.mark.parametrize("name", ["c.laz", "c.ply"])
def test_a_prediction_gets_the_score_that_test_gives(cli, trained, survey, tmp_path, name):
    cli("predict", trained, survey / "val/c.laz", "--out", tmp_path / name)
    (file,), tested = (
        cli("inspect", tmp_path, "--json").json["files"],
        cli("test", trained, "--json").json,
    )
    assert file["scores"]["confusion"] == tested["confusion"]
    assert list(file["predicted"].values()) == np.sum(tested["confusion"], axis=0).tolist()


def test_a_delivered_tile_has_its_classes_and_its_places(cli, tile, tmp_path):
    write_cloud(tmp_path / "a.laz", tile)
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out")
    found = cli("inspect", tmp_path / "out/laz", "--json").json
    (file,), codes = found["files"], read_cloud(tmp_path / "out/laz/a.laz").fields["classification"]
    assert file["predicted"]["ground"] == (codes == 2).sum()
    assert sum(file["predicted"].values()) == len(tile)
    assert (file["classes"], found["settings"]) == ({}, None)  # They are no truth to train on.
    assert file["places"][0]["rank"] == 1
    assert file["places"][0]["description"] in cli("inspect", tmp_path / "out/laz/a.laz").out


def test_a_model_gives_its_classes_size_and_score(cli, trained):
    (model,), checkpoint = (
        cli("inspect", trained, "--json").json["models"],
        load_checkpoint(trained),
    )
    assert model["parameters"] == sum(
        p.numel() for p in build_network(checkpoint.config).parameters()
    )
    assert (model["classes"], model["score"]) == (checkpoint.config.classes, checkpoint.score)
    assert "vegetation=5,3,4" in cli("inspect", "aerial").out


def test_a_large_file_is_counted_whole_and_sampled_evenly(survey, monkeypatch):
    whole = summarize_file(survey / "val/c.laz", Config(), 10**6)
    monkeypatch.setattr("kpconv.io.las.points._CHUNK_POINTS", 1000)
    summary = summarize_file(survey / "val/c.laz", Config(), 2000)
    assert (len(summary.sample), summary.points, summary.labels) == (
        2000,
        len(whole.sample),
        whole.labels,
    )
    np.testing.assert_array_equal(summary.corners, whole.corners)
    np.testing.assert_allclose(summary.sample.xyz.mean(axis=0), whole.sample.xyz.mean(axis=0), 0, 1)


@pytest.mark.slow
def test_real_tiles_of_unlike_density_are_noticed(cli, real_data):
    said = cli("inspect", real_data / "data/aerial", "--json").json
    assert len(said["files"]) == 12
    assert any("one cell size will not suit" in problem for problem in said["problems"])
