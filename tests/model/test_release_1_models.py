"""What release 1 stored opens whole, gives its stored results, and can be resumed."""

import shutil

import numpy as np
import pytest
import torch
import yaml

from kpconv import Config, Predictor, read_cloud

RESUMABLE = ["kpconvd", "kpconv_deformable", "pointnet2"]
RUNS = [*RESUMABLE, "kpconvx"]


@pytest.fixture(scope="module")
def release(real_data):
    return real_data / "reference/release-1"


def assert_stored_result(release, name, model):
    stored = np.load(release / "probabilities.npz")[name].astype(np.float32)
    result = Predictor(model).predict(read_cloud(release / "input.laz")).probabilities
    assert (result.argmax(axis=1) == stored.argmax(axis=1)).mean() >= 0.995
    # They are stored in float16, whose steps are 5e-4 near 1.
    assert (np.abs(result - stored).max(axis=1) < 2e-3).mean() >= 0.995


@pytest.mark.parametrize("name", [*RUNS, "kpconvd.onnx"])
def test_a_stored_model_gives_its_stored_probabilities(release, name):
    assert_stored_result(release, name, release / name)


@pytest.mark.parametrize("name", RUNS)
def test_every_checkpoint_and_settings_file_opens_whole(release, name):
    stored = yaml.safe_load((release / name / "settings.yaml").read_text())
    assert stored.pop("format_version") == 1
    checkpoints = list((release / name).glob("checkpoints/*.tar"))
    assert len(checkpoints) == 1 + (name in RESUMABLE)
    for config in [Config(**stored), *(Predictor(file).config for file in checkpoints)]:
        assert config.model_dump(mode="json", include=set(stored)) == stored


@pytest.mark.slow
def test_the_commands_take_stored_runs(cli, release, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(real_data)  # The runs name their data from there.
    runs = [release / name for name in RUNS]
    assert len(cli("inspect", *runs, release / "kpconvd.onnx", "--json").json["models"]) == 5
    assert cli("test", runs[0], "--json").json["accuracy"] > 0.7
    cli("report", *runs, "--no-mistakes", "--out", tmp_path / "report.html")
    assert all(name in (tmp_path / "report.html").read_text() for name in RUNS)

    short = ["--epochs", 1, "--set", "steps_per_epoch=1"]
    cli("train", "--config", runs[0] / "settings.yaml", *short, "--out", tmp_path / "again")
    weights = [
        torch.load(run / "checkpoints/best_chkp.tar")["model_state_dict"]
        for run in (runs[0], tmp_path / "again")
    ]
    old, new = ({name: tensor.shape for name, tensor in part.items()} for part in weights)
    assert new == old


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_copy_of_a_stored_run_resumes(cli, release, real_data, tmp_path, monkeypatch, name):
    run = shutil.copytree(release / name, tmp_path / name, copy_function=shutil.copyfile)
    for folder in (run, run / "checkpoints"):
        folder.chmod(0o755)
    monkeypatch.chdir(real_data)
    cli("train", "--resume", run, "--epochs", 3)

    assert (
        (run / "training.txt").read_text().startswith((release / name / "training.txt").read_text())
    )
    log = np.loadtxt(run / "training.txt", skiprows=1)
    assert log[:, :2].tolist() == [[epoch, step] for epoch in range(3) for step in range(25)]
    assert log[50:55, 2].mean() < log[:5, 2].mean()  # It went on from the stored weights.
    assert len(np.loadtxt(run / "val_IoUs.txt")) == 3
    state = torch.load(run / "checkpoints/current_chkp.tar")["progress"]["optimizer"]["state"]
    assert {int(moments["step"]) for moments in state.values()} == {75}
