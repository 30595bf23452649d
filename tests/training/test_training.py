import dataclasses
import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import (
    CLASS_OPTIONS,
    ENCODER,
    TINY,
    TINY_OPTIONS,
    files_in,
    optimizer_for,
    prepare_tiny,
)
from torch import nn

from kpconv import (
    Cloud,
    Config,
    ModelTester,
    ModelTrainer,
    Predictor,
    prepare,
    read_cloud,
    write_cloud,
)
from kpconv.errors import DataError, ModelError
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.settings.upgrades import FORMAT_VERSION
from kpconv.training.schedule import Schedule


class PointMlp(nn.Module):
    """A researcher's own network."""

    def __init__(self, config):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, len(config.classes))
        )

    def forward(self, batch):
        return self.layers(batch.features)


def train(survey, out, network=build_network, resume=False, at_step=None, **changes):
    """`at_step` maps the numbers of training passes to what happens in them."""
    config, training, validation = prepare_tiny(survey, **changes)
    torch.manual_seed(0)
    net, passes = network(config), []

    def count(module, inputs):
        if module.training:
            passes.append(1)
            (at_step or {}).get(len(passes), lambda net: None)(module)

    net.register_forward_pre_hook(count)
    ModelTrainer(net, config, out if resume else None, out=out).train(training, validation)
    return net


def log_of(run):
    return np.loadtxt(run / "training.txt", skiprows=1, ndmin=2)


def test_a_run_folder_has_the_originals_files(trained, survey):
    assert files_in(trained) == [
        ".lock",
        "checkpoints/best_chkp.tar",
        "checkpoints/chkp_0003.tar",
        "checkpoints/current_chkp.tar",
        "potentials/c.ply",
        "settings.yaml",
        "training.txt",
        "val_IoUs.txt",
        "val_preds_3/c.ply",
        "vote_IoUs.txt",
    ]
    assert (
        (trained / "training.txt")
        .read_text()
        .startswith("epochs steps out_loss offset_loss train_accuracy time\n")
    )
    assert log_of(trained)[:, :2].tolist() == [[e, s] for e in range(3) for s in range(60)]
    ious = np.loadtxt(trained / "val_IoUs.txt")
    assert load_checkpoint(trained).score == pytest.approx(ious.mean(axis=1).max(), abs=1e-3)
    assert load_checkpoint(trained / "checkpoints/chkp_0003.tar").epoch == 3
    assert (
        torch.load(trained / "checkpoints/current_chkp.tar", weights_only=True)["format_version"]
        == FORMAT_VERSION
    )

    predictions, tile = read_cloud(trained / "val_preds_3/c.ply"), read_cloud(survey / "val/c.laz")
    np.testing.assert_array_equal(predictions.fields["class"], tile.fields["classification"])
    voted = predictions[predictions.fields["preds"] >= 0]
    assert (voted.fields["preds"] == voted.fields["class"]).mean() > 0.8


@pytest.mark.parametrize(("folder", "distinct_scores"), [("val", 1), ("test", 3)])
def test_only_scores_that_choose_the_best_are_of_the_same_crops(
    survey, tmp_path, folder, distinct_scores
):
    shutil.copytree(survey / "train", tmp_path / "data/train")
    shutil.copytree(survey / "val", tmp_path / "data" / folder)
    data = {"train_data": tmp_path / "data", "val_data": [], "val_steps": 1}
    learning_nothing = {"learning_rate": 1e-12, "epochs": 3, "steps_per_epoch": 1}
    train(survey, tmp_path / "run", PointMlp, **data, **learning_nothing)
    assert len(set((tmp_path / "run/val_IoUs.txt").read_text().splitlines())) == distinct_scores


def test_a_network_of_ones_own_trains_tests_and_predicts(survey, tmp_path, tile):
    net = train(survey, tmp_path, PointMlp, steps_per_epoch=80)
    config, _, validation = prepare_tiny(survey)
    scores = ModelTester(PointMlp(config), config, tmp_path).test(validation)
    assert scores.iou["ground"] > 0.7
    assert scores.iou["vegetation"] > 0.6
    assert len(Predictor(tmp_path, net=net).predict(tile).labels) == len(tile)
    with pytest.raises(ModelError, match="PointMlp"):
        Predictor(tmp_path)


def test_rigid_and_deformable_losses_fall_alike(survey, tmp_path):
    deformable = TINY["architecture"].replace(
        ENCODER, "simple,resnetb_strided,resnetb_deformable_strided"
    )
    train(survey, tmp_path / "rigid", steps_per_epoch=20)
    train(survey, tmp_path / "deformable", steps_per_epoch=20, architecture=deformable)
    rigid, deformed = log_of(tmp_path / "rigid"), log_of(tmp_path / "deformable")
    for log in (rigid, deformed):
        assert log[-5:, 2].mean() < 0.8 * log[:5, 2].mean()
    assert deformed[:, 2].mean() == pytest.approx(rigid[:, 2].mean(), rel=0.3)
    assert not rigid[:, 3].any()
    assert deformed[:, 3].all()


STOPS = {
    "pid file": lambda run: (run / "running_PID.txt").unlink(),
    "ctrl-c": lambda run: signal.raise_signal(signal.SIGINT),
    "sigterm": lambda run: signal.raise_signal(signal.SIGTERM),
}


@pytest.mark.parametrize(
    ("stop", "at_pass", "network", "settings"),
    [
        ("pid file", 6, build_network, {"sampling": "potentials", "optimizer": "sgd"}),
        (
            "ctrl-c",
            4,
            build_network,
            {"architecture": TINY["architecture"].replace("simple", "simple_deformable")},
        ),
        ("sigterm", 3, PointMlp, {"accumulate": 2}),
    ],
)
def test_a_stopped_run_resumes_exactly(survey, tmp_path, stop, at_pass, network, settings):
    straight, broken = tmp_path / "straight", tmp_path / "broken"
    expected = train(survey, straight, network, epochs=3, **settings).state_dict()
    train(
        survey,
        broken,
        network,
        at_step={at_pass: lambda net: STOPS[stop](broken)},
        epochs=3,
        **settings,
    )
    assert 0 < len(log_of(broken)) <= at_pass

    # The radius was given as 8.
    resumed = train(survey, broken, network, resume=True, epochs=3, crop_radius=8.0, **settings)

    for name, tensor in resumed.state_dict().items():
        assert torch.equal(tensor, expected[name]), name
    np.testing.assert_array_equal(log_of(broken)[:, :5], log_of(straight)[:, :5])
    for log in ("val_IoUs.txt", "vote_IoUs.txt"):
        assert (broken / log).read_text() == (straight / log).read_text()


@pytest.mark.slow
def test_a_killed_run_keeps_others_out_and_then_resumes(cli, survey, tmp_path):
    run = tmp_path / "run"
    options = [survey / "train", "--out", run, "--epochs", 9999, *CLASS_OPTIONS, *TINY_OPTIONS]
    with subprocess.Popen([sys.executable, "-m", "kpconv", "train", *map(str, options)]) as process:
        try:
            while not (run / "checkpoints/current_chkp.tar").exists():
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGSTOP)
            assert "Another process" in cli("train", "--resume", run, status=2).err
        finally:
            process.kill()
    epochs = load_checkpoint(run, last=True).epoch + 2
    cli("train", "--resume", run, "--epochs", epochs)
    assert log_of(run)[:, :2].tolist() == [[e, s] for e in range(epochs) for s in range(4)]
    assert len(np.loadtxt(run / "val_IoUs.txt")) == epochs


def test_a_run_under_the_clock_resumes_with_the_time_left(survey, tmp_path, monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def a_second_passes(net):
        clock[0] += 1
        if clock[0] == 8:
            (tmp_path / "running_PID.txt").unlink()

    options = {
        "at_step": dict.fromkeys(range(99), a_second_passes),
        "epochs": None,
        "minutes": 1 / 6,
    }
    train(survey, tmp_path, **options)
    assert log_of(tmp_path)[-1, 5] == 6
    clock[0] += 3600
    train(survey, tmp_path, resume=True, **options)
    assert log_of(tmp_path)[:, 5].tolist() == [0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9, 10]


def test_resuming_with_other_settings_is_refused(cli, trained):
    assert (
        "The run has width=16"
        in cli("train", "--resume", trained, "--set", "width=8", status=2).err
    )
    best = trained / "checkpoints/best_chkp.tar"
    assert "fine-tune" in cli("train", "--resume", best, status=2).err


def test_a_full_disk_leaves_the_last_checkpoint_whole(survey, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space left on device: .*chkp\.tar"):
        train(
            survey,
            tmp_path,
            epochs=2,
            at_step={6: lambda net: monkeypatch.setattr(os, "fsync", no_space)},
        )
    assert load_checkpoint(tmp_path, last=True).epoch == 1
    assert files_in(tmp_path / "checkpoints") == ["best_chkp.tar", "current_chkp.tar"]


def test_a_run_that_fails_at_once_leaves_nothing(survey, tmp_path):
    with pytest.raises(ModelError, match="gave logits of shape"):
        train(
            survey,
            tmp_path / "new/run",
            lambda config: PointMlp(config.replace(classes=["a", "b"])),
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_a_non_finite_loss_never_reaches_the_weights(survey, tmp_path, optimizer):
    def break_a_layer(net):
        net.blocks[1].widen.register_forward_hook(lambda *call: call[2] * torch.nan)

    with pytest.raises(
        ModelError, match=r"step 1 of epoch 1: the output of the layer blocks\.1\.widen is"
    ):
        train(survey, tmp_path, epochs=2, optimizer=optimizer, at_step={6: break_a_layer})
    assert all(w.isfinite().all() for w in load_checkpoint(tmp_path, last=True).weights.values())
    replay = torch.load(tmp_path / "bad_batch.pt", weights_only=True)
    assert replay["batches"][0]["features"].shape[1] == 8
    assert all(
        w.isfinite().all()
        for name, w in replay["model_state_dict"].items()
        if "running" not in name
    )


def gradient_of(config, batches, counts=(1, 1, 1, 1)):
    torch.manual_seed(0)
    net = PointMlp(config).eval()
    optimizer_for(net, config, counts).step(batches, learning_rate=0)
    return net.layers[0].weight.grad


def test_accumulated_batches_count_as_one(survey):
    config, loader, _ = prepare_tiny(survey)
    a, b, *_ = loader
    joined = dataclasses.replace(
        a, features=torch.cat([a.features, b.features]), labels=torch.cat([a.labels, b.labels])
    )
    torch.testing.assert_close(gradient_of(config, [a, b]), gradient_of(config, [joined]))


def test_class_weights_change_the_loss(survey):
    config, loader, _ = prepare_tiny(survey, class_weights="none")
    batches = list(loader)
    by_share = gradient_of(config.replace(class_weights="inverse_sqrt"), batches, [100, 25, 4, 1])
    torch.testing.assert_close(
        by_share, gradient_of(config.replace(class_weights=[1, 2, 5, 10]), batches)
    )
    assert not torch.allclose(by_share, gradient_of(config, batches), atol=1e-3)


def test_labels_out_of_range_are_named_and_ignored_ones_are_harmless(survey):
    config, loader, _ = prepare_tiny(survey)
    batch = next(iter(loader))
    batch.labels[:] = -1
    assert not gradient_of(config, [batch]).any()
    batch.labels[0] = 4
    with pytest.raises(DataError, match="the label 4"):
        gradient_of(config, [batch])


def test_schedules_follow_the_clock_or_the_epochs():
    def rate(config, **place):
        return Schedule(config, **place).learning_rate() / config.learning_rate

    timed = Config(minutes=10)
    assert [rate(timed, seconds=s) for s in (0, 30, 315, 600)] == pytest.approx([0.02, 1, 0.5, 0])
    published = Config(epochs=500, warmup=0, tenfold_decay_epochs=150)
    assert [rate(published, epoch=e, step=7) for e in (0, 150, 300)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    assert rate(published.replace(minutes=5), seconds=150) == pytest.approx(0.5)


def test_fine_tuning_loads_what_fits_and_says_so(cli, trained, survey, tmp_path):
    options = [
        "--class",
        "low=2,1",
        "--class",
        "high=5,6",
        "--features",
        "one,height",
        "--epochs",
        1,
    ]
    slow = ["--set", "learning_rate=1e-9", "--set", "steps_per_epoch=1", "--set", "val_steps=1"]
    said = cli(
        "train",
        survey / "train",
        "--finetune",
        trained,
        "--out",
        tmp_path,
        *options,
        *slow,
        "--set",
        "cell_size=1",
    )
    old, new = load_checkpoint(trained).weights, load_checkpoint(tmp_path).weights
    assert "blocks.0.conv.weights" in said.err
    assert new["blocks.0.conv.weights"].shape != old["blocks.0.conv.weights"].shape
    torch.testing.assert_close(new["head.0.weight"], old["head.0.weight"])
    torch.testing.assert_close(
        new["blocks.0.conv.kernel_points"], 2 * old["blocks.0.conv.kernel_points"]
    )


def test_kernel_points_and_memory_are_recorded_on_request(survey, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        net = train(survey, tmp_path, save_kernel_points=True, report_memory=True)
    saved = read_cloud(tmp_path / "kernel_points/blocks.0.conv.ply").xyz
    np.testing.assert_array_equal(saved, net.blocks[0].conv.kernel_points)
    kept = [float(line.split()[-7]) for line in caplog.text.splitlines() if "kept for" in line]
    assert len(kept) == 3
    assert kept[0] > kept[2] > 0


@pytest.mark.slow
def test_lone_points_and_an_ignored_code_train_and_are_predicted(tmp_path):
    rng = np.random.default_rng(0)
    xyz = np.vstack([rng.uniform(0, [20, 20, 0.01], (4000, 3)), rng.uniform(1e3, 1e5, (200, 3))])
    cloud = Cloud(xyz, {"label": np.concatenate([rng.choice([0, 2, 6], 4000), [9] * 200])})
    write_cloud(tmp_path / "data/plane.ply", cloud)
    settings = TINY | {"classes": {"a": 2, "b": 6, "lone": 9}, "epochs": 1, "steps_per_epoch": 150}
    config, *loaders = prepare(Config(train_data=tmp_path / "data", holdout=0.02, **settings))
    ModelTrainer(build_network(config), config, out=tmp_path / "run").train(*loaders)

    prediction = Predictor(tmp_path / "run").predict(cloud)
    assert prediction.probabilities.shape == (4200, 3)
    assert set(prediction.labels[4000:]) == {9}
    assert set(prediction.labels[:4000]) <= {2, 6}
