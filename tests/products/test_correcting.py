"""A few corrections train a model, which keeps what it knew."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kpconv import Predictor, read_cloud, write_cloud
from kpconv.data.edits import fingerprint_of
from kpconv.datasets.simulator import simulate_survey
from kpconv.model.loading import load_checkpoint
from kpconv.training.rehearsal import BARE_TOWN, GARDEN_TOWN
from kpconv.training.retention import Retention

SHORT = ["--epochs", 1, "--set", "steps_per_epoch=3", "--set", "batch_points=2000"]


def save_edits(path, viewed, field="preds", **changes):
    """A lasso from above, which makes ponds of the ground in the first 10 m."""
    cloud = read_cloud(viewed)
    stroke = {"sources": ["ground"], "target": "pond", "eye": [0, 0, 0], "perspective": False}
    stroke |= {"axes": [[1, 0, 0], [0, 1, 0], [0, 0, -1]], "depths": [-1e9, 1e9], "radius": None}
    stroke |= {"heights": [-1e9, 1e9], "path": [[-1, -1], [10, -1], [10, 10], [-1, 10]]}
    edits = {"format_version": 1, "file": viewed.name, "field": field, "added": {"pond": [23]}}
    edits |= {"fingerprint": fingerprint_of([cloud]).of(field), "strokes": [stroke]}
    edits |= {"origin": [650_000.0005, 5_400_000.0005, 0], "units": [1, 1, 1]}
    classes = cloud.predicted_classes or {"ground": [2]}
    path.write_text(json.dumps(edits | {"classes": classes} | changes))
    return (cloud.xyz[:, :2] - edits["origin"][:2] < 10).all(axis=1) & (cloud.fields[field] == 2)


@pytest.fixture
def viewed(cli, tile, tmp_path):
    write_cloud(tmp_path / "raw.laz", tile)
    into = ["--into", "classification"]
    cli("predict", "aerial", tmp_path / "raw.laz", "--out", tmp_path / "a.laz", *into)
    return tmp_path / "a.laz"


def test_apply_changes_the_corrected_points_and_nothing_else(cli, viewed, tmp_path):
    pond = save_edits(tmp_path / "e.json", viewed)
    said = cli("apply", tmp_path / "e.json", viewed, "--out", tmp_path / "b.laz")
    before, after = read_cloud(viewed).fields, read_cloud(tmp_path / "b.laz").fields
    assert f"{pond.sum()} points changed" in said.out and list(after) == list(before)
    for name, values in before.items():
        expected = np.where(pond, 23, values) if name in ("preds", "classification") else values
        np.testing.assert_array_equal(after[name], expected)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
def test_corrected_labels_of_ones_own_stay_truth(cli, tile, tmp_path, suffix):
    write_cloud(source := tmp_path / f"a{suffix}", tile)
    pond = save_edits(tmp_path / "e.json", source, "classification")
    cli("apply", tmp_path / "e.json", source, "--out", out := tmp_path / f"b{suffix}")
    expected = np.where(pond, 23, tile.fields["classification"])
    np.testing.assert_array_equal(read_cloud(out).fields["classification"], expected)
    assert cli("inspect", out, "--json").json["files"][0]["classes"]["class_23"] == pond.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "Upgrade"),
        ({"strokes": [{}]}, "damaged"),
        ({"added": {}}, "does not list the class 'pond'"),
        ({"fingerprint": "1-2-3"}, "was made for a.laz"),
    ],
)
def test_edits_that_do_not_fit_are_refused(cli, viewed, tmp_path, changes, message):
    save_edits(edits := tmp_path / "e.json", viewed, **changes)
    assert message in cli("apply", edits, viewed, "--out", tmp_path / "b.laz", status=2).err
    assert message in cli("train", viewed, "--edits", edits, status=2).err


def test_edits_train_resume_and_end_with_what_changed(cli, viewed, tmp_path):
    pond, run = save_edits(tmp_path / "e.json", viewed), tmp_path / "run"
    options = ["--edits", tmp_path / "e.json", "--set", "freeze_encoder=true", "--set", "holdout=0"]
    said = cli("train", viewed, "--finetune", "aerial", *options, *SHORT, "--out", run)
    assert f"Training on {pond.sum()} points" in said.err
    assert "and is now" in said.err and "  vegetation: " in said.err
    old, new = load_checkpoint("aerial"), load_checkpoint(run)
    assert list(new.config.classes) == [*old.config.classes, "pond"]
    kept = [name for name in old.weights if old.weights[name].equal(new.weights[name])]
    assert "blocks.0.conv.weights" in kept and "head.0.weight" not in kept
    assert (
        "and is now"
        in cli("train", "--resume", shutil.move(run, tmp_path / "moved"), "--epochs", 2).err
    )


@pytest.mark.slow
def test_a_new_class_from_two_patches_costs_no_old_one(cli, tmp_path):
    """The patches have only ground and low boxes, and no tree or roof."""
    tile, rng = simulate_survey(2, size=60, density=6), np.random.default_rng(0)
    xy = rng.uniform(0, 60, (20_000, 2))
    on_box = (xy % 6 < 2).all(axis=1)
    codes = np.where(on_box, 30, 2) * (np.abs(xy % 30 - 9) < 9).all(axis=1) * (xy[:, 0] < 30)
    yard = replace(tile[:0], xyz=np.c_[xy, 0.9 * on_box], fields={"classification": codes})
    write_cloud(tmp_path / "yard.laz", yard)
    length = ["--epochs", 1, "--set", "batch_points=3000", "--out", tmp_path / "run"]
    cli("train", tmp_path / "yard.laz", "--finetune", "aerial", *length)
    tuned = Predictor(tmp_path / "run")
    assert tuned.config.holdout_shape == "squares"
    assert ((tuned.predict(yard).labels == 30) == on_box)[codes == 0].mean() > 0.97
    before, after = (model.predict(tile).labels for model in (Predictor("aerial"), tuned))
    kept = [(after[before == code] == code).mean() for code in (2, 5, 6)]
    assert min(kept) > 0.9, kept


def test_a_new_class_starts_just_below_the_one_that_its_points_had(cli, viewed, tile, tmp_path):
    save_edits(tmp_path / "e.json", viewed)
    options = ["--edits", tmp_path / "e.json", "--set", "learning_rate=1e-9", "--set", "holdout=0"]
    cli("train", viewed, "--finetune", "aerial", *options, *SHORT, "--out", tmp_path / "run")
    before, after = (Predictor(model).predict(tile) for model in ("aerial", tmp_path / "run"))
    assert (before.labels == after.labels).mean() > 0.99
    ponds = after.probabilities[before.labels == 2, -1]
    assert np.median(ponds) == pytest.approx(1 / (1 + np.e), abs=0.02)


@pytest.mark.parametrize(
    ("cloud", "free"), [(0, [0, 1, 2, 3]), (GARDEN_TOWN, [1, 3]), (BARE_TOWN, [])]
)
@pytest.mark.parametrize("old", range(4))
def test_a_new_class_may_take_the_users_points_and_what_stands_in_a_garden(old, cloud, free):
    start = load_checkpoint("aerial")
    config = start.config.replace(classes=start.config.classes | {"shrub": [30]}, remember=1)
    retention = Retention(start, config, torch.device("cpu"))
    retention._plan = lambda _: 20 * torch.eye(4)[[old]]
    clouds, one = torch.tensor([cloud]), torch.tensor([1])
    batch = SimpleNamespace(labels=-one, clouds=clouds, lengths=[one])
    assert (retention(20 * torch.eye(5)[[4]], batch) < 0.01) == (old in free)


def retention_of_sheds(counts):
    """`counts` are the labels of ground, vegetation, building, other and shed."""
    start = load_checkpoint("aerial")
    config = start.config.replace(classes=start.config.classes | {"shed": [30]}, remember=1)
    return Retention(start, config.replace(edits="e.json"), torch.device("cpu"), np.array(counts))


@pytest.mark.parametrize(
    ("counts", "costly"), [([0, 0, 0, 0, 9], [0, 1, 3, 4]), ([0, 9, 0, 0, 9], [0, 3, 4])]
)
def test_while_a_class_is_taught_an_unpainted_roof_may_only_join_a_corrected_class(counts, costly):
    """The roof is a twentieth of the cells, and must count as much as all the ground."""
    retention, old = retention_of_sheds(counts), torch.tensor([2] * 200 + [0] * 4000)
    retention._plan = lambda _: 20 * torch.eye(4)[old]
    labels = torch.tensor([-1] * 4199 + [4])
    batch = SimpleNamespace(labels=labels, clouds=torch.tensor([0]), lengths=[torch.tensor([4200])])
    losses = [retention(20 * torch.eye(5)[old.where(old == 0, now)], batch) for now in range(5)]
    assert [now for now, loss in enumerate(losses) if loss > 1] == costly


def test_a_new_class_spreads_freely_into_a_class_that_is_as_well_labelled():
    batch = SimpleNamespace(labels=torch.tensor([-1] * 200 + [4]), clouds=torch.tensor([0]))
    batch.lengths, losses = [torch.tensor([201])], []
    for roof_labels in (0, 1, 100):
        retention = retention_of_sheds([0, 0, roof_labels, 0, 100])
        retention._plan = lambda _: 20 * torch.eye(4)[[2] * 201]
        losses.append(retention(20 * torch.eye(5)[[4] * 201], batch).item())
    assert losses[0] > 1 and losses == pytest.approx([losses[0], 0.99 * losses[0], 0], abs=1e-3)


def test_a_run_that_moves_most_of_a_class_says_what_to_do(caplog):
    moves = np.array([[900, 0, 0, 0, 9], [0, 600, 0, 0, 400], [0, 0, 200, 0, 800], [0, 9, 0, 0, 0]])
    names = ["ground", "vegetation", "building", "other", "shed"]
    retention_of_sheds([0, 0, 0, 0, 9])._report_moves(moves, names)
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "building (80%)" in warning and "paint some that should stay building" in warning
