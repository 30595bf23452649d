"""Teaching a class with a few strokes costs the old classes nothing."""

from dataclasses import replace

import numpy as np
import pytest
from viewing import write_strokes

from kpconv import Config, Predictor, read_cloud, write_cloud
from kpconv.model.loading import load_checkpoint
from kpconv.training.finetuning import inherited_settings, match_classes

OLD_CLASSES = [[2], [3, 4, 5], [6], [1, 14, 15, 64]]


def old_miou(truth, found):
    sides = [[np.isin(codes, own) for codes in (truth, found)] for own in OLD_CLASSES]
    return np.mean([(real & said).sum() / (real | said).sum() for real, said in sides])


@pytest.mark.slow
def test_three_painted_sheds_leave_the_house_and_the_rest_as_they_were(cli, real_data, tmp_path):
    release = real_data / "reference/release-2"
    edits = ["--edits", release / "shed.edits.json", "--out", tmp_path / "run"]
    steps = ["--epochs", 1, "--set", "steps_per_epoch=150"]
    said = cli("train", release / "labelled.laz", "--finetune", "asprs", *edits, *steps).err
    assert "whole strokes" in said and "Most of" not in said

    cloud = read_cloud(release / "labelled.laz")
    is_rest = ~np.isin(np.arange(len(cloud)), np.loadtxt(release / "shed.rows.txt"))
    before, after = (Predictor(m).predict(cloud).labels for m in ("asprs", tmp_path / "run"))
    truth = cloud.fields["classification"][is_rest]
    first, last = old_miou(truth, before[is_rest]), old_miou(truth, after[is_rest])
    assert last >= first - 0.03
    assert (after[~is_rest] == 23).mean() > 0.6  # One of the three is held out.


def test_edits_of_a_delivery_fine_tune_the_models_own_classes(tile, tmp_path):
    named = {"ground": [2], "low_vegetation": [3], "building": [6], "class_70": [70]}
    delivered = replace(tile, predicted_classes=named, _overwritten=("classification",))
    write_cloud(tmp_path / "a.laz", delivered)
    strokes = [("low_vegetation", np.arange(99)), ("shed", np.arange(99, 200))]
    edits = write_strokes(tmp_path / "e.json", delivered, strokes, {"shed": [23]})
    start, given = load_checkpoint("asprs"), {"train_data": tmp_path / "a.laz", "edits": edits}
    assert inherited_settings(start, {}, given)["classes"] == start.config.classes | {"shed": [23]}


def test_a_classifiers_classes_are_matched_by_name_and_not_by_their_folders_order():
    old, new = (
        Config(task="classification", classes=names)
        for names in (["airplane", "bottle", "chair"], ["chair", "guitar", "table"])
    )
    assert match_classes(old, new) == {"chair": "chair"}
