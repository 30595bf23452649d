"""Pictures, the report and the scripts of utils/."""

import html
import shutil
import sys

import matplotlib.image
import numpy as np
import pytest
from helpers import CLASS_OPTIONS, ROOT, TINY_OPTIONS, python
from scipy.spatial.distance import pdist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kpconv import Cloud, Predictor, write_cloud
from kpconv.cli import scripts
from kpconv.report import viewer
from kpconv.report.curves import read_history
from kpconv.report.run_report import find_mistakes

HOSTILE = "_$\\x$ <img src=x>"


def is_drawn(path):
    return matplotlib.image.imread(path)[..., :3].std() > 0.05


def test_a_prediction_is_inspected_drawn_and_given_a_page(cli, trained, survey, tmp_path):
    cli("predict", trained, survey / "val/c.laz", "--out", tmp_path / "c.ply")
    outputs = ["--png", tmp_path / "c.png", "--html", tmp_path / "c.html"]
    said = cli(tmp_path / "c.ply", *outputs, program=scripts.inspect_ply)
    assert f"mIoU {cli('test', trained, '--json').json['miou']:.3f}" in " ".join(said.out.split())
    assert is_drawn(tmp_path / "c.png")
    assert '"name": "Confidence"' in (tmp_path / "c.html").read_text()


@pytest.mark.parametrize("points", [1, 2, 500])
@pytest.mark.parametrize("out", ["x.png", "x.html"])
def test_bare_positions_are_drawn_by_height(cli, tile, tmp_path, points, out):
    write_cloud(tmp_path / "bare.ply", Cloud(tile.xyz[:points]))
    for _ in range(2):  # Its own output is replaced.
        assert f"{points} points" in cli("view", tmp_path / "bare.ply", "--out", tmp_path / out).out


def test_a_thinned_page_says_so(cli, survey, tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MOST_POINTS", 1000)
    said = cli("view", survey / "val/c.laz", "--out", tmp_path / "c.html")
    assert "thinned to 1,000" in said.out
    assert "thinned to 1,000" in (tmp_path / "c.html").read_text()


def test_mistakes_are_explained_and_no_file_of_the_users_is_replaced(
    cli, survey, trained, tile, tmp_path
):
    (tmp_path / "mine.html").write_text("mine")
    write_cloud(tmp_path / "empty.ply", tile[:0])
    cloud, out = survey / "val/c.laz", ["--out", tmp_path / "x.png"]
    for arguments, message in [
        (["view", cloud, "--out", tmp_path / "mine.html"], "no record of it"),
        (["report", trained, "--out", tmp_path / "mine.html"], "no record of it"),
        (["view", cloud, "--out", tmp_path / "x.jpg"], "must end in .html or .png"),
        (["view", cloud, *out, "--color", "rgb"], "can be coloured by truth, intensity, height"),
        (["view", tmp_path / "empty.ply", *out], "no points to draw"),
        (["report", survey, "--out", tmp_path / "x.html"], "is not a run folder"),
    ]:
        assert message in cli(*arguments, status=2).err
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.slow
def test_a_report_compares_runs_and_keeps_their_names_as_text(cli, trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / HOSTILE)
    shutil.rmtree(other / "checkpoints")
    with (other / "training.txt").open("a") as log:
        log.write("3 0 0.2")  # as a running one may leave it
    said = cli("report", trained, other, "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert html.escape(HOSTILE) in page and HOSTILE not in page
    assert f"mIoU {cli('test', trained, '--json').json['miou']:.3f}" in page
    assert page.count("<img") == 2 + 1 + len(find_mistakes(trained, [], "cpu")[1])
    assert "holds no trained model" in said.err


def test_the_worst_areas_come_first_and_lie_apart(trained):
    scores, areas = find_mistakes(trained, [], "cpu")
    wrong = [area.wrong for area in areas]
    assert wrong == sorted(wrong, reverse=True)
    assert wrong[0] / len(areas[0].crop) > 1 - scores.accuracy
    distances = pdist([area.crop.centre[:2] for area in areas])
    assert distances.min() >= 2 * Predictor(trained).config.crop_radius


def test_the_originals_runs_are_reported(cli, real_data, tmp_path):
    logs = real_data / "reference/logs"
    history = read_history(logs / "s3dis_rigid", "rigid")
    assert history.classes == [
        "ceiling",
        "floor",
        "wall",
        "door",
        "clutter",
    ]  # The rest are absent.
    stored = np.loadtxt(logs / "s3dis_rigid/val_IoUs.txt")
    np.testing.assert_allclose(history.mious, stored.mean(axis=1), atol=1e-3)
    runs = [logs / name for name in ("s3dis_rigid", "public_s3dis", "public_npm3d")]
    cli("report", *runs, "--out", tmp_path / "r.html")
    assert "public_npm3d" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_convergence_is_plotted(trained, tmp_path):
    python(ROOT / "utils/plot_convergence.py", trained, cwd=tmp_path)
    assert is_drawn(tmp_path / "convergence.png")


def test_a_deformed_kernel_is_drawn(cli, trained, survey, tmp_path):
    length = ["--epochs", 1, "--set", "architecture=simple,simple_deformable"]
    cli("train", survey / "train", *TINY_OPTIONS, *length, "--out", tmp_path / "run")
    arguments = [survey / "val/c.laz", "--at", 650_020, 5_400_030, 0, "--out", tmp_path / "k.png"]
    said = cli(tmp_path / "run", *arguments, program=scripts.visualize_deformations)
    assert "kernel points moved" in said.out and is_drawn(tmp_path / "k.png")
    assert (
        "no deformable"
        in cli(trained, *arguments, program=scripts.visualize_deformations, status=2).err
    )


def test_tensorboard_gets_the_logs_values(cli, survey, tmp_path, monkeypatch):
    command = [
        "train",
        survey / "train",
        *CLASS_OPTIONS,
        *TINY_OPTIONS,
        "--epochs",
        2,
        "--set",
        "tensorboard=true",
    ]
    cli(*command, "--out", tmp_path / "run")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    history = read_history(tmp_path / "run", "run")
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        history.losses, abs=1e-3
    )
    ground = events.Scalars("validation/iou/ground")
    assert [event.step for event in ground] == [4, 8]
    assert [event.value for event in ground] == pytest.approx(history.ious[:, 0], abs=1e-3)

    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in cli(*command, "--out", tmp_path / "no", status=2).err
    assert not (tmp_path / "no").exists()
