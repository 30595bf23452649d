"""What release 2 stored opens whole: its models, its edits and its delivery."""

import shutil

import numpy as np
import pytest
import yaml
from helpers import files_in

from kpconv import Config, Predictor, read_cloud, write_cloud
from kpconv.model.loading import load_checkpoint
from kpconv.model.settings_file import read_settings


@pytest.fixture(scope="module")
def release(real_data):
    return real_data / "reference/release-2"


def copy_of(folder, copy):
    shutil.copytree(folder, copy, copy_function=shutil.copyfile)
    for each in (copy, *filter(lambda path: path.is_dir(), copy.rglob("*"))):
        each.chmod(0o755)
    return copy


@pytest.mark.parametrize("name", ["default", "default.onnx", "fine_tuned"])
def test_a_stored_model_gives_its_stored_probabilities(release, name):
    stored = np.load(release / "probabilities.npz")[name].astype(np.float32)
    cloud = read_cloud(release.parent / "release-1/input.laz")
    result = Predictor(release / name).predict(cloud).probabilities
    assert (result.argmax(axis=1) == stored.argmax(axis=1)).mean() >= 0.995
    assert (np.abs(result - stored).max(axis=1) < 2e-3).mean() >= 0.995


@pytest.mark.parametrize("name", ["default", "fine_tuned"])
def test_every_checkpoint_and_settings_file_opens_whole(release, name):
    stored = yaml.safe_load((release / name / "settings.yaml").read_text())
    assert stored.pop("format_version") == 1
    config = Config(**read_settings(release / name / "settings.yaml"))
    assert config.model_dump(mode="json", include=set(stored)) == stored
    for file in (release / name).glob("checkpoints/*.tar"):
        assert load_checkpoint(file).config.model_dump(mode="json", include=set(stored)) == stored


def test_a_copy_of_the_stored_run_resumes(cli, release, real_data, tmp_path, monkeypatch):
    run = copy_of(release / "default", tmp_path / "run")
    before = load_checkpoint(run, last=True)
    monkeypatch.chdir(real_data)  # The run names its data from there.
    cli("train", "--resume", run, "--epochs", before.epoch + 1)
    stored = (release / "default/training.txt").read_text()
    assert (run / "training.txt").read_text().startswith(stored)
    losses = np.loadtxt(run / "training.txt", skiprows=1)[:, 2]
    assert len(losses) == (before.epoch + 1) * before.config.steps_per_epoch
    assert losses[-before.config.steps_per_epoch :][:5].mean() < losses[:5].mean()


def test_the_stored_edits_change_exactly_their_rows(cli, release, tmp_path):
    cli("apply", release / "shed.edits.json", release / "labelled.laz", "--out", tmp_path / "c.laz")
    before, after = (
        read_cloud(file).fields["preds"] for file in (release / "labelled.laz", tmp_path / "c.laz")
    )
    assert np.array_equal(np.flatnonzero(before != after), np.loadtxt(release / "shed.rows.txt"))


def test_deliver_takes_up_the_stored_delivery_and_replaces_none_of_it(cli, release, tmp_path):
    out, tiles = (copy_of(release / name, tmp_path / name) for name in ("delivery", "tiles"))
    products = [name for name in files_in(out) if name.endswith((".laz", ".tif"))]
    assert "1 left alone" in cli("deliver", tiles, "--out", out).out
    cloud = read_cloud(tiles / "clean.laz")[:5000]
    cloud.xyz[:, 0] += 5000
    write_cloud(tiles / "new.laz", cloud)
    assert "1 delivered" in cli("deliver", tiles, "--out", out).out
    assert "2 of 2 tiles" in (out / "report.html").read_text()
    assert "another release" in cli("deliver", tiles, "--out", out, "--resolution", 2, status=2).err
    for name in products:
        assert (out / name).read_bytes() == (release / "delivery" / name).read_bytes()

    for name in ("laz/clean.laz", "dtm/clean.tif", "dsm/clean.tif", "chm/clean.tif"):
        (out / name).unlink()
    assert "2 delivered" in cli("deliver", tiles, "--out", out, "--resolution", 1).out
