"""Folds, seeds, and the runs of the original."""

import functools

import numpy as np
import pytest
import torch
from helpers import TINY, as_options, files_in

from kpconv import read_cloud
from kpconv.cli.scripts import score_models, train_benchmark
from kpconv.io.palette import class_colors
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.model.original import our_name
from kpconv.scoring.tester import named_runs
from kpconv.training import series
from kpconv.training.adopting import adopt_run
from kpconv.training.optimizer import _optimizer_for
from kpconv.training.run_folder import RunFolder
from kpconv.training.schedule import Schedule

S3DIS = functools.partial(train_benchmark, "S3DIS")
BRIEF = {"architecture": TINY["architecture"], "cell_size": 0.15, "test_protocol": "single"}
BRIEF = as_options(BRIEF | {"epochs": 1, "steps_per_epoch": 2, "val_steps": 1})


@pytest.mark.slow
def test_one_command_trains_and_pools_six_folds(cli, tmp_path):
    said = cli(tmp_path, "--demo", "--folds", *BRIEF, program=S3DIS).out
    runs = [tmp_path / f"Area_{number}" for number in range(1, 7)]
    assert [load_checkpoint(run).config.held_out for run in runs] == [[run.name] for run in runs]
    assert "6 runs pooled" in said


@pytest.mark.slow
def test_a_stopped_seed_stops_the_rest_and_all_can_be_resumed(cli, tmp_path, monkeypatch):
    command = [tmp_path, "--demo", "--seeds", 2, *BRIEF]
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "asked_to_stop", True)
        assert "--resume" in cli(*command, program=S3DIS).err
    assert not series._is_finished(tmp_path / "seed_0") and not (tmp_path / "seed_1").exists()
    assert "Add --resume" in cli(*command, program=S3DIS, status=2).err
    assert "deviation" in cli(*command, "--resume", program=S3DIS).out
    assert load_checkpoint(tmp_path / "seed_1").config.seed == 1

    assert "deviation" in cli(tmp_path, "--out", tmp_path / "test", program=score_models).out
    cloud = read_cloud(tmp_path / "test" / tmp_path.name / "seed_1/predictions/Area_5.ply")
    colors = np.column_stack([cloud.fields[name] for name in ("red", "green", "blue")])
    assert (colors == class_colors(list(cloud.predicted_classes))[cloud.fields["preds"]]).all()


def test_the_seeds_of_two_experiments_get_outputs_of_their_own(tmp_path):
    for run in ("a/seed_0", "a/seed_1", "b/seed_0", "alone"):
        (tmp_path / run / "checkpoints").mkdir(parents=True)
    runs = named_runs([tmp_path / "a", tmp_path / "b", tmp_path / "alone"])
    assert runs == [(n, tmp_path / n) for n in ("a/seed_0", "a/seed_1", "b/seed_0", "alone")]


def test_a_missing_fold_is_found_before_any_training(cli, real_data, tmp_path):
    data = ["--data", real_data / "data/S3DIS"]
    assert "Area_1" in cli(tmp_path, "--folds", *data, program=S3DIS, status=2).err
    assert files_in(tmp_path) == []


@pytest.mark.slow
def test_the_originals_momentum_and_rate_carry_over(real_data, tmp_path):
    theirs = load_checkpoint(real_data / "reference/logs/s3dis_deformable")
    run = adopt_run(theirs, {"train_data": real_data / "data/S3DIS"}, tmp_path)
    ours, content = load_checkpoint(run), torch.load(theirs.path, weights_only=True)
    assert Schedule(ours.config, ours.epoch).learning_rate() == pytest.approx(0.004)
    sgd = _optimizer_for(net := build_network(ours.config), set(), ours.config)
    sgd.load_state_dict(ours.progress["optimizer"])
    weights, saved = dict(net.named_parameters()), content["optimizer_state_dict"]["state"]
    for place, name in {
        0: "encoder_blocks.0.KPConv.weights",
        5: "encoder_blocks.1.unary1.batch_norm.batch_norm.weight",
        164: "head_softmax.batch_norm.bias",
        166: "encoder_blocks.9.KPConv.offset_conv.weights",
    }.items():
        momentum = sgd.state[weights[our_name(name, ours.config)]]["momentum_buffer"]
        assert torch.equal(momentum, saved[place]["momentum_buffer"])


@pytest.mark.slow
def test_a_run_of_the_original_continues_in_a_new_folder(cli, real_data, tmp_path):
    theirs, run = real_data / "reference/logs/s3dis_rigid", tmp_path / "run"
    before, epoch = files_in(theirs), load_checkpoint(theirs).epoch
    short = ["--epochs", epoch + 1, "--set", "val_steps=1", "--set", "steps_per_epoch=20"]
    cli("train", real_data / "data/S3DIS", "--resume", theirs, "--out", run, *short)
    log = np.loadtxt(run / "training.txt", skiprows=1)
    old, new = (log[log[:, 0] == number, 2] for number in (epoch - 1, epoch))
    assert len(new) == 20 and new.mean() < 1.25 * old.mean()
    assert len(np.loadtxt(run / "val_IoUs.txt")) == epoch + 1
    assert files_in(theirs) == before
    cli("report", run, "--out", tmp_path / "report.html")
