"""Files of every format version open whole. `tests/stored/make.py` made them."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, files_in

from kpconv import Config, Predictor, read_cloud
from kpconv.model.settings_file import read_settings
from kpconv.settings.upgrades import FORMAT_VERSION, upgrade

STORED = ROOT / "tests/stored"
VERSIONS = ["version_1_first", *(f"version_{n}" for n in range(1, FORMAT_VERSION + 1))]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_model_gives_its_stored_probabilities(version):
    stored = np.load(STORED / version / "probabilities.npy").astype(np.float32)
    result = Predictor(STORED / version / "run").predict(read_cloud(STORED / "tile.laz"))
    assert (np.abs(result.probabilities - stored).max(axis=1) < 2e-3).mean() >= 0.995


@pytest.mark.parametrize("version", VERSIONS)
def test_no_stored_setting_rests_on_todays_default(version):
    content = torch.load(STORED / version / "run/checkpoints/best_chkp.tar")
    settings = upgrade(content["config"], content["format_version"], version, AssertionError)
    assert settings.keys() == Config.model_fields.keys()
    assert read_settings(STORED / version / "run/settings.yaml").keys() == settings.keys()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_resumes(cli, tmp_path, monkeypatch, version):
    run = shutil.copytree(STORED / version / "run", tmp_path / "run")
    monkeypatch.chdir(STORED)  # The run names its data from there.
    cli("train", "--resume", run, "--epochs", 2)
    losses = np.loadtxt(run / "training.txt", skiprows=1)[:, 2]
    assert len(losses) == 60 and losses[30:35].mean() < losses[:5].mean()


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_stored_delivery_is_taken_up(cli, tmp_path, version):
    out = shutil.copytree(STORED / version / "delivery", tmp_path / "out")
    cli("deliver", STORED / "tile.laz", "--out", out)
    before, after = (
        {name for name in files_in(folder) if not name.startswith(".kpconv/")}
        for folder in (STORED / version / "delivery", out)
    )
    assert after == before | {"report.html", "review.gpkg", "objects.gpkg"}
    assert "1 of 1 tiles" in (out / "report.html").read_text()


def test_stored_edits_apply(cli, tmp_path):
    cli("apply", STORED / "version_1/edits.json", STORED / "tile.laz", "--out", tmp_path / "a.laz")
    before, after = (
        read_cloud(f).fields["classification"] for f in (STORED / "tile.laz", tmp_path / "a.laz")
    )
    assert np.array_equal(after, np.where(before == 2, 23, before))


def test_a_stored_model_on_its_side_keeps_its_unturned_normals():
    content = torch.load(STORED / "version_1/run/checkpoints/best_chkp.tar")
    stored = content["config"] | {"up": "y", "features": ["one", "normals"]}
    assert upgrade(stored, 1, "", AssertionError)["features"] == ["one", "unturned_normals"]
