"""What counts as a label, by one rule in train, test, inspect and view."""

from dataclasses import replace

import laspy
import numpy as np
import pytest
from helpers import TINY, TINY_OPTIONS, prepare_tiny

from kpconv import (
    Cloud,
    Config,
    ModelTester,
    make_batch,
    prepare,
    read_cloud,
    write_cloud,
)
from kpconv.data.edits import Edits
from kpconv.data.source import Source
from kpconv.datasets.simulator import CLASSES
from kpconv.errors import DataError
from kpconv.geometry import grid_subsample
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.report.colors import layers_of
from kpconv.report.run_report import find_mistakes
from kpconv.report.summary import summarize_file


def with_codes(cloud, codes):
    return replace(cloud, fields=cloud.fields | {"classification": codes})


def write_format_1(path, cloud, codes):
    las = laspy.create(point_format=1, file_version="1.2")
    las.header.offsets, las.header.scales = cloud.xyz.min(axis=0).round(), [0.001] * 3
    las.xyz, las.classification = cloud.xyz, codes
    las.return_number = cloud.fields["return_number"]
    las.number_of_returns = cloud.fields["number_of_returns"]
    las.write(path)


@pytest.mark.parametrize("share", [0.01, 0.2])
def test_every_cell_with_a_labelled_point_has_its_label(share):
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, [10, 10, 0.4], (8000, 3))
    labels = np.where(rng.random(len(xyz)) < share, xyz[:, 0] // 5, -1).astype(int)
    batch = make_batch([Cloud(xyz, {"label": labels})], Config(**TINY, classes=["west", "east"]))
    cells = np.unique(xyz[labels >= 0, :2] // 0.5, axis=0)
    assert np.bincount(batch.labels[batch.labels >= 0]).tolist() == [
        (cells[:, 0] < 10).sum(),
        (cells[:, 0] >= 10).sum(),
    ]


def test_an_ignored_label_wins_only_where_there_is_no_other():
    x, labels = [0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0], [-9, -9, -9, 4, 4, 3, -9, -9, 7, 5, -9, -9]
    points = np.outer(x, [1.0, 0, 0])
    found = grid_subsample(points, 1, labels=np.array(labels), lengths=[8, 4], ignore_label=-9)
    assert found.labels.tolist() == [4, -9, 5]
    assert grid_subsample(points, 1, labels=np.full(12, -9), ignore_label=-9).labels[0] == -9


@pytest.fixture
def legacy(tile, tmp_path):
    """A LAS 1.2 file with key points, overlap and unlabelled points; and what its codes mean."""
    meant = tile.fields["classification"].copy()
    meant[::3], meant[1::30] = 0, 12
    codes = np.where((meant == 2) & (np.arange(len(tile)) % 2 == 0), 8, meant)
    write_format_1(tmp_path / "old.las", tile, codes)
    return tmp_path / "old.las", meant


def test_las_codes_0_and_12_are_no_class_and_8_is_ground(cli, legacy):
    path, meant = legacy
    config, training, _ = prepare(Config(**TINY, train_data=path, holdout=0))
    counts = {name: (meant == code).sum() for name, (code,) in config.classes.items()}
    assert list(config.classes.values()) == [[1], [2], [5], [6]]
    assert training.clouds.class_points.tolist() == list(counts.values())
    assert cli("inspect", path, "--json").json["files"][0]["classes"] == counts
    truth = layers_of(summarize_file(path, Config(), 10**6), Config())[0]
    assert np.array_equal(truth.values == truth.names.index("ground"), meant == 2)
    assert np.array_equal(truth.values == truth.names.index("no class"), np.isin(meant, [0, 12]))


def test_a_class_may_still_list_those_codes(legacy):
    classes = {"zero": 0, "ground": 2, "eight": 8, "twelve": 12}
    training = prepare(Config(**TINY, train_data=legacy[0], holdout=0, classes=classes))[1]
    counts = np.bincount(read_cloud(legacy[0]).fields["classification"])
    assert training.clouds.class_points.tolist() == counts[[0, 2, 8, 12]].tolist()


@pytest.mark.slow
def test_key_points_score_as_ground_and_overlap_not_at_all(cli, legacy, tile, tmp_path):
    path, meant = legacy
    write_format_1(tmp_path / "plain.las", tile, np.where(meant == 12, 0, meant))
    old, plain = (cli("test", "aerial", p, "--json").json for p in (path, tmp_path / "plain.las"))
    for score in ("confusion", "ground_error", "terrain_rmse"):
        assert old[score] == plain[score]


def test_a_stroke_on_ground_takes_key_points_too(legacy):
    stroke = {"sources": ["ground"], "target": "pond", "eye": [0, 0, 0], "perspective": False}
    stroke |= {"axes": np.eye(3).tolist(), "path": [[0, 0]], "radius": 1e9}
    stroke |= {"depths": [-1e9, 1e9], "heights": [-1e9, 1e9]}
    edits = {"format_version": 1, "file": "", "fingerprint": "", "field": "classification"}
    edits |= {"origin": [0, 0, 0], "units": [1, 1, 1], "strokes": [stroke]}
    edits |= {"classes": {"ground": [2]}, "added": {"pond": [23]}}
    codes, _ = Edits(**edits).replay(read_cloud(legacy[0]))
    assert np.array_equal(codes == 23, legacy[1] == 2)


def test_a_partly_labelled_survey_has_no_class_for_code_0(real_data):
    folder = real_data / "data/awkward/surveys/partly_labelled"
    config, training, _ = prepare(Config(**TINY, train_data=folder, holdout=0))
    codes = read_cloud(folder / "a.laz").fields["classification"]
    assert [0] not in config.classes.values()
    assert training.clouds.class_points.sum() == np.isin(codes, [0, 7, 18], invert=True).sum()


def test_predictions_train_only_if_their_field_is_named(cli, tile, tmp_path):
    write_cloud(raw := tmp_path / "raw.laz", tile)
    cli("predict", "aerial", raw, "--out", ours := tmp_path / "a.laz", "--into", "classification")
    for data in ([ours], [raw, "--val", ours], [ours, "--finetune", "aerial"]):
        said = cli("train", *data, "--out", tmp_path / "run", status=2).err
        assert "predictions that kpconv wrote" in said and "label_field" in said
    with pytest.raises(DataError, match="predictions that kpconv wrote"):
        prepare(Config(**TINY), [read_cloud(ours)])
    named = Config(**TINY, train_data=ours, label_field="classification", holdout=0)
    assert prepare(named)[1].clouds.class_points.sum() == len(tile)


@pytest.fixture
def ground_only(tile, tmp_path):
    codes = np.where(tile.fields["classification"] == 2, 2, 1)
    codes[::50] = 1  # ground that the supplier missed
    write_cloud(tmp_path / "ground.laz", with_codes(tile, codes))
    return tmp_path / "ground.laz"


def test_code_1_of_a_ground_only_file_means_not_ground_in_every_score(cli, ground_only, tmp_path):
    cli("predict", "aerial", ground_only, "--out", out := tmp_path / "out.laz")
    fields = read_cloud(out).fields
    real, found = fields["classification"] == 2, fields["preds"] == 2
    iou = {"ground": (real & found).sum() / (real | found).sum()}
    iou |= dict.fromkeys(["vegetation", "building", "other"])

    config = load_checkpoint("aerial").config
    loader = prepare(Config(**TINY, train_data=ground_only))[2]
    loader.sources = [Source.of_file(ground_only)]
    for scores in (
        cli("test", "aerial", ground_only, "--json").json,
        cli("inspect", out, "--json").json["files"][0]["scores"],
        ModelTester(build_network(config), config, "aerial").test(loader).as_dict(),
        find_mistakes("aerial", [ground_only], "cpu")[0].as_dict(),
    ):
        assert (scores["iou"], scores["accuracy"]) == (iou, (real == found).mean())
    assert f"{iou['ground']:.3f}" in cli("inspect", out).out
    error = layers_of(summarize_file(out, Config(), 10**6), Config())[2]
    assert np.array_equal(error.values == error.names.index("wrong"), real & ~found)


def test_a_ground_only_file_does_not_teach_that_trees_are_code_1(cli, ground_only, survey):
    for data in ([survey / "train", ground_only], [ground_only, "--finetune", "aerial"]):
        assert "ground has no vegetation or building" in cli("train", *data, status=2).err
    alone = Config(**TINY, train_data=ground_only)
    assert list(prepare(alone)[0].classes) == ["unclassified", "ground"]
    partial = alone.replace(classes={"ground": 2, "tree": [5, 1], "roof": [6, 1]})
    assert prepare(partial)[1].clouds.class_points[3] > 0


@pytest.mark.parametrize("code", [0, 1])
def test_an_unclassified_file_has_no_score(cli, tile, tmp_path, code):
    write_cloud(raw := tmp_path / "raw.laz", with_codes(tile, np.full(len(tile), code)))
    assert "nothing to score" in cli("test", "aerial", raw, status=2).err
    write_cloud(whole := tmp_path / "whole.laz", replace(tile, xyz=tile.xyz + 1000))
    both, alone = (cli("test", "aerial", *f, "--json").json for f in ([raw, whole], [whole]))
    assert (both["iou"], both["ground_error"]) == (alone["iou"], alone["ground_error"])


def test_points_of_one_class_alone_do_not_train(tile):
    with pytest.raises(DataError, match="Only one class has training points"):
        prepare(Config(**TINY, classes=CLASSES), [with_codes(tile, np.full(len(tile), 2))])


@pytest.mark.parametrize(("suffix", "code"), [(".ply", -1), (".laz", 12)])
def test_no_label_and_overlap_are_not_classes(tile, tmp_path, suffix, code):
    codes = np.where(np.arange(len(tile)) % 5, tile.fields["classification"].astype(int), code)
    for split, part in (("train", slice(0, 4000)), ("val", slice(4000, None))):
        write_cloud(
            tmp_path / split / f"a{suffix}", Cloud(tile.xyz, {"classification": codes})[part]
        )
    config, _, _ = prepare_tiny(tmp_path, classes={})
    assert {first for first, *_ in config.classes.values()} <= {c for (c,) in CLASSES.values()}


def test_held_out_squares_are_the_only_points_of_the_ground_error(cli, tile, tmp_path):
    codes = np.where(np.arange(len(tile)) % 8 == 0, tile.fields["classification"], 0)
    write_cloud(tmp_path / "a.laz", with_codes(tile, codes))
    cli("train", tmp_path / "a.laz", "--out", tmp_path / "run", "--epochs", 1, *TINY_OPTIONS)
    scores = cli("test", tmp_path / "run", "--json").json
    confusion, ground = np.array(scores["confusion"]), list(scores["iou"]).index("ground")
    wrong = confusion[ground].sum() + confusion[:, ground].sum() - 2 * confusion[ground, ground]
    assert scores["ground_error"] == pytest.approx(wrong / confusion.sum())
