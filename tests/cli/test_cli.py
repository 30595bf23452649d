import importlib.metadata

import numpy as np
import pytest
from helpers import TINY_OPTIONS, files_in

from kpconv import Cloud, read_cloud, write_cloud


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing.laz"], "missing.laz does not exist"),
        (["--label-field", "kind"], "has no field 'kind'. Its fields are: intensity"),
        (["--set", "widht=3"], "The nearest is 'width'"),
        (["--set", "width"], "KEY=VALUE"),
        (["--class", "ground"], "NAME=CODE,CODE"),
        (["--class", "a=1", "--class", "a=2"], "names 'a' twice"),
        (["--class", "a=40", "--class", "b=41"], "0 points have a listed class"),
        (["--class", "a=2"], "at least two classes"),
        (["--minutes", "0"], "minutes cannot be 0"),
        (["--device", "abacus"], "The device 'abacus' cannot be used"),
        (["--recipe", "S4DIS"], "no recipe 'S4DIS'. There are: S3DIS"),
        (["--config", "missing.yaml"], "missing.yaml does not exist"),
        (["--finetune", "missing"], "The model missing does not exist"),
    ],
)
def test_a_mistake_gives_a_message_and_leaves_nothing(cli, survey, tmp_path, options, message):
    said = cli("train", survey / "train", "--out", tmp_path / "run", *options, status=2)
    assert message in said.err
    assert not said.out
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("count", "message"), [(0, "no points"), (1, "nothing to learn"), (3, "too small")]
)
def test_training_on_a_tiny_cloud_says_why_not(cli, tmp_path, count, message):
    write_cloud(tmp_path / "a.ply", Cloud(np.eye(3)[:count], {"class": np.arange(count)}))
    assert message in cli("train", tmp_path, "--out", tmp_path / "run", status=2).err
    assert files_in(tmp_path) == ["a.ply"]


def test_nothing_of_the_users_is_overwritten(cli, trained, survey, tile, tmp_path):
    mine, other = tmp_path / "mine.laz", tmp_path / "other.laz"
    write_cloud(mine, tile)
    write_cloud(other, tile)
    (tmp_path / "link.laz").symlink_to(mine)
    content = mine.read_bytes()
    for source, out in [
        (mine, mine),
        (mine, tmp_path / "link.laz"),
        (other, mine),
        (tmp_path, tmp_path),
    ]:
        cli("predict", trained, source, "--out", out, status=2)
    assert mine.read_bytes() == content
    assert "--resume" in cli("train", survey / "train", "--out", trained, status=2).err
    assert "already exists" in cli("demo", "--out", tmp_path, status=2).err


def test_a_failed_prediction_leaves_nothing(cli, trained, tile, tmp_path):
    write_cloud(tmp_path / "bare.ply", Cloud(tile.xyz))
    said = cli(
        "predict", trained, tmp_path / "bare.ply", "--out", tmp_path / "new/out.ply", status=2
    )
    assert "lacks the fields return_number, number_of_returns" in said.err
    said = cli("predict", trained, tmp_path / "bare.ply", "--out", tmp_path / "out.e57", status=2)
    assert "must end in one of" in said.err
    assert [path.name for path in tmp_path.iterdir()] == ["bare.ply"]


def test_a_folder_keeps_its_layout(cli, trained, survey, tmp_path):
    cli("predict", trained, survey, "--out", tmp_path)
    assert [f for f in files_in(tmp_path) if f.endswith("laz")] == files_in(survey)


def test_a_run_without_val_is_tested_on_what_it_held_out(cli, survey, tmp_path):
    (tmp_path / "settings.yaml").write_text(
        "epochs: 1\nclasses: {'[red]low': [2, 1], high: [5, 6]}"
    )
    options = ["--config", tmp_path / "settings.yaml", "--out", tmp_path / "run", *TINY_OPTIONS]
    assert "[red]low" in cli("train", survey / "val", *options).err
    scores = cli("test", tmp_path / "run", "--json").json
    assert np.sum(scores["confusion"]) == pytest.approx(
        0.2 * len(read_cloud(survey / "val/c.laz")), rel=0.02
    )
    assert "a strip" in scores["protocol"]


@pytest.mark.slow
def test_the_demo_says_what_it_is_and_leaves_its_results(cli, tmp_path):
    said = cli("demo", "--out", tmp_path, "--minutes", 0.02)
    assert "simulated" in said.out
    assert "mIoU" in said.out
    assert said.out.endswith(f"{tmp_path / 'labelled.html'}\n")
    assert {"labelled.laz", "labelled.html", "labelled.png", "run/settings.yaml"} <= set(
        files_in(tmp_path)
    )
    assert "1 of 1 tiles" in (tmp_path / "delivery/report.html").read_text()


def test_the_version_is_that_of_the_package(cli):
    assert cli("--version").out == f"kpconv {importlib.metadata.version('kpconv')}\n"
