"""A run folder is only ever continued whole, and a stored model is used as it was trained."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from helpers import CLASS_OPTIONS, TINY_OPTIONS, files_in

from kpconv import (
    Cloud,
    Config,
    ModelTester,
    Predictor,
    write_cloud,
)
from kpconv.datasets.registry import dataset_for
from kpconv.errors import ModelError
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.settings.upgrades import FORMAT_VERSION
from kpconv.training.finetuning import inherited_settings, load_what_fits


def test_a_copied_checkpoint_makes_no_folder_a_run(cli, trained, tmp_path):
    for name in ("models/mine.tar", "checkpoints/current_chkp.tar"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(trained / "checkpoints/current_chkp.tar", tmp_path / name)
        (tmp_path / "training.txt").write_text("mine")
        assert "--finetune" in cli("train", "--resume", tmp_path / name, status=2).err
    assert (tmp_path / "training.txt").read_text() == "mine" and len(files_in(tmp_path)) == 3


def test_a_run_that_cannot_continue_says_why_and_is_untouched(cli, trained, survey, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    settings, last = run / "settings.yaml", run / "checkpoints/current_chkp.tar"
    text, stored = settings.read_text(), load_checkpoint(last)
    settings.write_text(
        later := text.replace(f"format_version: {FORMAT_VERSION}", "format_version: 99")
    )
    assert "Upgrade" in cli("train", "--resume", run, status=2).err
    assert settings.read_text() == later
    settings.write_text(text)

    replace(stored, config=stored.config.replace(val_data=tmp_path / "gone")).save(last)
    assert "--val PATH" in cli("train", "--resume", run, status=2).err
    assert "PATH..." in cli("test", last, status=2).err
    assert "has finished" in cli("train", "--val", survey / "val", "--resume", run).err
    del stored.progress["optimizer"]
    stored.save(last)
    assert "lacks part" in cli("train", "--resume", run, status=2).err


def test_data_that_is_named_again_is_stored_for_any_folder(
    cli, trained, survey, tmp_path, monkeypatch
):
    run = shutil.copytree(trained, tmp_path / "run")
    monkeypatch.chdir(survey)
    cli("train", "train", "--val", "val", "--resume", run)
    stored = yaml.safe_load((run / "settings.yaml").read_text())
    assert stored["train_data"] + stored["val_data"] == [str(survey / s) for s in ("train", "val")]


@pytest.mark.parametrize(
    ("file", "codes", "names"),
    [
        ("a.laz", [2, 3, 6], ["land", "plant", "roof"]),
        ("a.laz", [2, 5, 9], ["land", "plant", "roof", "water"]),
        ("a.laz", [2, 9], ["ground", "water"]),
        ("a.ply", [2, 5, 6], ["land", "plant", "roof"]),
        ("a.ply", [2, 5], ["class_2", "class_5"]),
        ("a.ply", [2, 5, 6, 7], ["class_2", "class_5", "class_6", "class_7"]),
    ],
)
def test_fine_tuning_keeps_the_classes_where_the_data_has_their_scheme(
    trained, tile, tmp_path, file, codes, names
):
    old = load_checkpoint(trained)
    classes = {"land": [2], "plant": [5, 3], "roof": [6]}
    old = replace(old, config=old.config.replace(classes=classes, val_classes=[]))
    field = "classification" if file == "a.laz" else "label"
    write_cloud(tmp_path / file, Cloud(tile.xyz, {field: np.resize(codes, len(tile))}))
    given = {"train_data": tmp_path / file}
    config = Config(**inherited_settings(old, {}, given) | given)
    assert list(dataset_for(config).propose(config).classes) == names


def test_a_run_killed_before_it_saved_can_be_started_again(cli, trained, survey, tmp_path):
    for name in ("settings.yaml", "training.txt"):
        shutil.copy(trained / name, tmp_path)
    cli("train", survey / "train", *CLASS_OPTIONS, *TINY_OPTIONS, "--epochs", 1, "--out", tmp_path)
    assert len((tmp_path / "training.txt").read_text().splitlines()) == 5


def test_a_checkpoint_with_a_hole_is_refused(tmp_path):
    content = bytearray(load_checkpoint("asprs").path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(ModelError, match="damaged"):
        Predictor(tmp_path / "a.tar")


def test_the_tester_refuses_other_settings_than_the_checkpoints(trained):
    config = load_checkpoint(trained).config.replace(cell_size=0.7)
    with pytest.raises(ModelError, match=r"cell_size=0\.5, not 0\.7"):
        ModelTester(build_network(config), config, trained)


def test_fine_tuning_matches_the_head_by_class(trained):
    old = load_checkpoint(trained)
    config = old.config.replace(classes={"water": 9, "vehicle": 1, "building": 6, "ground": 2})
    load_what_fits(net := build_network(config), config, old)
    assert net.head[2].weight[1:].equal(old.weights["head.2.weight"][[3, 2, 0]])


@pytest.mark.slow
def test_a_fine_tuning_is_compared_in_its_own_frame_and_is_not_rerun_from_scratch(
    cli, tile, tmp_path
):
    write_cloud(tmp_path / "a.laz", replace(tile, xyz=tile.xyz[:, [1, 2, 0]], crs=None))
    short = ["--epochs", 1, "--set", "steps_per_epoch=2", "--set", "up=y"]
    said = cli(
        "train", tmp_path / "a.laz", "--finetune", "aerial", "--out", tmp_path / "run", *short
    )
    assert float(re.search(r"ground: ([\d.]+)% moved", said.err)[1]) < 5
    again = ["train", "--config", tmp_path / "run/settings.yaml", "--out", tmp_path / "again"]
    assert "Add --finetune" in cli(*again, status=2).err
