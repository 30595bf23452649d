import dataclasses
import pickle

import laspy
import numpy as np
import pytest
import torch
from helpers import TINY, python
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from kpconv import (
    Cloud,
    Config,
    Predictor,
    read_cloud,
    save_model,
    write_cloud,
)
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.errors import ModelError, SettingsError
from kpconv.inference.windows import plan_windows
from kpconv.model.loading import build_network


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor(trained)


def coverage(xyz, config, vote=0):
    """For each cell, how many windows hold it and the most weight that one gives it."""
    cells, _ = subsample_source(Source.of_cloud(Cloud(xyz)), config, labelled=False)
    counts, weights = np.zeros(len(cells)), np.zeros(len(cells))
    for window in plan_windows(cells, vote + 1, config):
        if window.vote == vote:
            crop = cells.crop(0, window.centre, config)
            counts[crop.rows] += 1
            weights[crop.rows] = np.maximum(weights[crop.rows], crop.closeness)
    return counts, weights


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from(["cylinder", "sphere"]),
    vote=st.integers(0, 2),
    origin=st.sampled_from([0, -3e3, 6.5e6]),
)
def test_windows_cover_every_point(seed, shape, vote, origin):
    # Like a scan: dense at the middle, with lone returns 100 m away.
    xyz = origin + np.random.default_rng(seed).standard_cauchy((300, 3)).clip(-100, 100)
    _, weights = coverage(xyz, Config(classes=["a"], crop_shape=shape, crop_radius=4), vote)
    assert weights.min() > 0.05


def test_cylinders_see_a_point_about_1_6_times():
    xyz = np.random.default_rng(0).uniform(0, [200, 200, 1], (20_000, 3))
    assert coverage(xyz, Config(classes=["a"], crop_radius=8))[0].mean() == pytest.approx(
        1.6, abs=0.05
    )


def test_an_unlabelled_cloud_gets_good_labels(predictor, tile):
    fields = {name: tile.fields[name] for name in ("return_number", "number_of_returns")}
    result = predictor.predict(Cloud(tile.xyz, fields))
    assert (result.labels == tile.fields["classification"]).mean() > 0.9
    np.testing.assert_allclose(result.probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(result.confidence, result.probabilities.max(axis=1))


@pytest.mark.parametrize("shift", [[3217.3, 0, 0], [0, -5.4e6, 0], [0, 0, 2900.7]])
def test_moving_a_cloud_keeps_its_labels(predictor, tile, shift):
    moved = predictor.predict(dataclasses.replace(tile, xyz=tile.xyz + shift))
    assert (moved.labels == predictor.predict(tile).labels).mean() >= 0.95


def test_in_windows_a_label_depends_only_on_what_is_near(tile, tmp_path):
    config = Config(**TINY, classes=CLASSES, features="one,height", neighbor_limits=[20] * 3)
    save_model(build_network(config), config, tmp_path / "model.tar")
    predictor = Predictor(tmp_path / "model.tar")
    far = simulate_survey(8, size=30, density=5, corner=(649_900, 5_400_000))
    fields = {
        name: np.concatenate([far.fields[name], values]) for name, values in tile.fields.items()
    }
    together = predictor.predict(Cloud(np.vstack([far.xyz, tile.xyz]), fields), votes=2)
    alone = predictor.predict(tile, votes=2)
    np.testing.assert_allclose(together.probabilities[len(far) :], alone.probabilities, atol=1e-4)


def test_votes_add_other_passes_and_repeat_exactly(predictor, tile):
    once, thrice, again = (predictor.predict(tile, votes) for votes in (1, 3, 3))
    assert np.abs(once.probabilities - thrice.probabilities).max() > 0.01
    np.testing.assert_array_equal(thrice.probabilities, again.probabilities)


@pytest.mark.slow
def test_another_process_gives_the_same_labels(predictor, trained, survey, tmp_path):
    checkpoint = tmp_path / "alone.tar"
    checkpoint.write_bytes((trained / "checkpoints/best_chkp.tar").read_bytes())
    python("-m", "kpconv", "predict", checkpoint, survey / "val/c.laz", "--out", tmp_path / "c.ply")
    here = predictor.predict(read_cloud(survey / "val/c.laz"))
    np.testing.assert_array_equal(
        read_cloud(tmp_path / "c.ply").fields["confidence"], here.confidence
    )


@pytest.mark.parametrize("suffix", [".laz", ".ply"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_tiny_cloud_is_labelled_and_scored(cli, trained, tile, tmp_path, count, suffix):
    path, out = tmp_path / f"tiny{suffix}", tmp_path / f"out{suffix}"
    write_cloud(path, tile[:count])
    cli("predict", trained, path, "--out", out)
    assert len(read_cloud(out).fields["preds"]) == count
    assert np.sum(cli("test", trained, path, "--json").json["confusion"]) == count


def test_the_output_is_the_input_with_two_more_fields(cli, trained, survey, tmp_path):
    cli("predict", trained, survey / "val/c.laz", "--out", tmp_path / "out.laz")
    before, after = laspy.read(survey / "val/c.laz"), laspy.read(tmp_path / "out.laz")
    names = list(before.point_format.dimension_names)
    assert list(after.point_format.dimension_names) == [*names, "preds", "confidence"]
    for name in names:
        np.testing.assert_array_equal(after[name], before[name])
    for name in ("scales", "offsets", "mins", "maxs"):
        np.testing.assert_array_equal(getattr(after.header, name), getattr(before.header, name))
    assert after.header.parse_crs().to_epsg() == 32631
    assert after.header.are_points_compressed


@pytest.mark.slow
def test_several_files_are_scored_in_one_matrix(cli, predictor, trained, survey):
    clouds = [read_cloud(file) for file in survey.rglob("*.laz")]
    truth = np.concatenate([cloud.fields["classification"] for cloud in clouds])
    predicted = np.concatenate([predictor.predict(cloud).labels for cloud in clouds])
    scores = cli("test", trained, survey, "--json").json
    assert {"miou", "accuracy", "mean_accuracy", "iou"} <= set(scores) & set(scores["files"][2])
    assert scores["confusion"] == confusion_matrix(truth, predicted, labels=[2, 5, 6, 1]).tolist()
    assert scores["protocol"].startswith("best checkpoint")


def test_a_class_absent_from_the_truth_is_marked(cli, trained, tile, tmp_path):
    write_cloud(tmp_path / "a.laz", tile[tile.fields["classification"] != 1])
    assert cli("test", trained, tmp_path, "--json").json["iou"]["car"] is None
    assert "car absent" in " ".join(cli("test", trained, tmp_path).out.split())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_bad_checkpoint_is_refused_and_runs_no_code(trained, tmp_path):
    path, whole = tmp_path / "model.tar", (trained / "checkpoints/best_chkp.tar").read_bytes()
    for content in (b"", whole[:5000], pickle.dumps(Touch(tmp_path / "ran"), protocol=2)):
        path.write_bytes(content)
        with pytest.raises(ModelError, match="is not a checkpoint"):
            Predictor(path)
    assert not (tmp_path / "ran").exists()
    torch.save({"format_version": 99, "model_state_dict": {}}, path)
    with pytest.raises(ModelError, match="format version 99"):
        Predictor(path)


def test_votes_have_a_limit(tile):
    with pytest.raises(SettingsError, match="at most 1,000"):
        Predictor("asprs").predict(tile, 10**9)
