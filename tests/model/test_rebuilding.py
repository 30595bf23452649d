"""The script that rebuilds the built-in model."""

import importlib
import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kpconv.model.loading import load_checkpoint


@pytest.fixture
def rebuild(trained, tmp_path, monkeypatch):
    """Runs the script with `trained` as its run, and `installed.tar` as the built-in model."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "train_scripts")
    script = importlib.import_module("train_asprs")
    shutil.copytree(trained, tmp_path / "run")
    for step in ("claim_process", "write_training_tiles", "train"):
        monkeypatch.setattr(script, step, lambda *_: [])
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr(script, "ODDS", {"building": 3})
    built_in = SimpleNamespace(weights=tmp_path / "installed.tar")
    monkeypatch.setattr(script, "BUILT_IN", {"asprs": built_in})

    def run(*options):
        monkeypatch.setattr("sys.argv", ["train_asprs.py", str(tmp_path), "--data", ".", *options])
        script.main()

    return run


@pytest.mark.parametrize(("options", "name"), [([], "asprs.tar"), (["--install"], "installed.tar")])
def test_a_finished_run_gives_its_last_weights_with_new_odds(
    rebuild, trained, tmp_path, options, name
):
    rebuild(*options)
    assert [path.name for path in tmp_path.glob("*.tar")] == [name]
    model = load_checkpoint(tmp_path / name)
    assert model.config.train_data == [] and model.score is None
    wanted = load_checkpoint(trained, last=True).weights
    wanted["head.2.bias"][list(model.config.classes).index("building")] += math.log(3)
    torch.testing.assert_close(model.weights, wanted)


@pytest.mark.parametrize(("options", "start"), [([], "asprs"), (["--start", "none"], None)])
def test_a_rebuild_starts_from_the_built_in_model(rebuild, monkeypatch, options, start):
    starts = []
    monkeypatch.setattr("train_asprs.train", lambda *arguments: starts.append(arguments[-1]))
    rebuild(*options)
    assert starts == [start]


def test_a_stopped_run_does_not_replace_the_built_in_model(rebuild, tmp_path):
    last = load_checkpoint(tmp_path / "run", last=True)
    replace(last, config=last.config.replace(epochs=last.epoch + 1)).save(last.path)
    with pytest.raises(SystemExit, match="not finished"):
        rebuild("--install")
    assert not list(tmp_path.glob("*.tar"))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("asprs.yaml", "cell_size: 0.3", "cell_size: 0.4"),
        ("asprs_tiles.yaml", "count: 4", "count: 5"),
    ],
)
def test_a_rebuild_does_not_go_on_with_another_recipe(rebuild, tmp_path, name, old, new):
    rebuild("--tiles-only")
    kept = tmp_path / name
    kept.write_text("# A comment is no change.\n" + kept.read_text("utf-8"), "utf-8")
    rebuild("--tiles-only")
    kept.write_text(kept.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(SystemExit, match=f"{name} differs from"):
        rebuild()
