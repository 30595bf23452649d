"""Many files and many processes."""

import errno
import itertools
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import CLASS_OPTIONS, ROOT, TINY_OPTIONS, files_in, prepare_tiny, python

from kpconv import Predictor, read_cloud, write_cloud
from kpconv.cloud import join_clouds
from kpconv.datasets.simulator import simulate_survey
from kpconv.io import disk
from kpconv.io.ownership import MANIFEST
from kpconv.model.loading import load_checkpoint

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node",
    2,
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]


@pytest.fixture(scope="module")
def quarters(tmp_path_factory):
    """One survey, and a folder with the same points as four adjoining tiles."""
    whole, folder = simulate_survey(3, size=60, density=4), tmp_path_factory.mktemp("quarters")
    whole.xyz[:] += 1e-4
    quarter = (whole.xyz[:, :2] > whole.xyz[:, :2].mean(axis=0)) @ [1, 2]
    for number in range(4):
        write_cloud(folder / f"{number}.laz", whole[quarter == number])
    return whole[np.argsort(quarter, kind="stable")], folder


def test_chunks_and_blocks_do_not_change_the_output(cli, trained, survey, tmp_path, monkeypatch):
    cli("predict", trained, survey / "val/c.laz", "--out", tmp_path / "whole.laz")
    scores = cli("test", trained, "--json").json
    monkeypatch.setattr("kpconv.io.las.points._CHUNK_POINTS", 1000)
    monkeypatch.setattr("kpconv.data.records.BLOCK_IN_BUCKETS", 1)
    monkeypatch.setattr(disk, "_MOST_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(disk, "_ROWS_AT_ONCE", 777)
    cli("predict", trained, survey / "val/c.laz", "--out", tmp_path / "streamed.laz")
    assert (tmp_path / "streamed.laz").read_bytes() == (tmp_path / "whole.laz").read_bytes()
    assert cli("test", trained, "--json").json == scores


@pytest.mark.slow
def test_adjoining_tiles_leave_no_seam(cli, trained, quarters, tmp_path):
    whole, folder = quarters
    expected = Predictor(trained).predict(whole)
    cli("predict", trained, folder, "--out", tmp_path, "--extra", "probabilities")
    outputs = join_clouds([read_cloud(tmp_path / f"{n}.laz") for n in range(4)]).fields
    joined = np.max([values for name, values in outputs.items() if "prob_" in name], axis=0)
    np.testing.assert_allclose(joined, expected.confidence, atol=1e-3)

    alone = Predictor(trained).predict(read_cloud(folder / "0.laz")).confidence
    assert np.abs(alone - joined[: len(alone)]).max() > 0.05
    accuracy = (expected.labels == whole.fields["classification"]).mean()
    assert cli("test", trained, folder, "--json").json["accuracy"] == pytest.approx(
        accuracy, abs=1e-4
    )


def test_a_folder_run_skips_what_is_done_and_survives_a_bad_file(cli, trained, tile, tmp_path):
    data, out = tmp_path / "data", tmp_path / "data/labelled"
    for name in ("a.laz", "b.laz", "c.laz"):
        write_cloud(data / name, tile)
    (data / "b.laz").write_bytes((data / "b.laz").read_bytes()[:5000])

    said = cli("predict", trained, data, "--out", out, status=2)
    assert "2 written" in said.out
    assert f"1 of the files failed:\n  {data / 'b.laz'}" in said.err
    assert files_in(out) == [MANIFEST, "a.laz", "c.laz"]

    write_cloud(data / "b.laz", tile)
    assert "1 written, 2 already done" in cli("predict", trained, data, "--out", out).out
    (out / "a.laz").unlink()
    write_cloud(data / "c.laz", tile[:900])
    assert "2 written, 1 already done" in cli("predict", trained, data, "--out", out).out
    assert "3 written" in cli("predict", trained, data, "--out", out, "--votes", 2).out


def test_shards_divide_the_files(cli, trained, quarters, tmp_path, monkeypatch):
    cli("predict", trained, quarters[1], "--out", tmp_path, "--shard", "1/3")
    assert files_in(tmp_path) == [MANIFEST, "2.laz"]
    assert (
        "I/N"
        in cli("predict", trained, quarters[1], "--out", tmp_path, "--shard", "3/3", status=2).err
    )
    for name, value in {"ID": "7", "MIN": "1", "COUNT": "8"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    assert "3 left to other" in cli("predict", trained, quarters[1], "--out", tmp_path).out
    assert files_in(tmp_path) == [MANIFEST, "2.laz", "3.laz"]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
def test_a_killed_folder_run_finishes_with_identical_outputs(cli, trained, quarters, tmp_path):
    straight, broken = tmp_path / "straight", tmp_path / "broken"
    command = ["predict", trained, quarters[1], "--votes", 6, "--out"]
    with subprocess.Popen([sys.executable, "-m", "kpconv", *map(str, command), broken]) as process:
        wait_for((broken / "0.laz").exists, process)
        process.kill()
    assert not (broken / "3.laz").exists()
    (broken / ".3.laz.0000.partial").write_bytes(b"LASF")

    assert "0 already" not in cli(*command, broken).out
    cli(*command, straight)
    assert files_in(broken) == files_in(straight)
    for number in range(4):
        assert (broken / f"{number}.laz").read_bytes() == (straight / f"{number}.laz").read_bytes()


def test_the_cache_is_shared_shown_and_cleared(cli, survey, tmp_path, monkeypatch):
    monkeypatch.setenv("KPCONV_CACHE", str(tmp_path))
    (tmp_path / "mine.txt").touch()
    configs = list(ThreadPoolExecutor(4).map(lambda _: prepare_tiny(survey)[0], range(4)))
    assert all(config == configs[0] for config in configs)
    assert "5 entries" in cli("cache").out
    assert "0 entries, 0.0 MB" in cli("cache", "--clear").out
    assert files_in(tmp_path) == ["mine.txt"]


@pytest.mark.slow
def test_a_crop_of_millions_of_points_is_refused(cli, tmp_path):
    np.save(
        tmp_path / "dense.npy",
        np.random.default_rng(0).integers(0, [900, 900, 900, 2], (1_400_000, 4)),
    )
    options = ["--set", "columns=x,y,z,label", "--set", "cell_size=1", "--set", "crop_radius=5000"]
    assert "the limit is 1,000,000" in cli("train", tmp_path, *options, status=2).err


@pytest.mark.slow
def test_two_ranks_step_as_one_process_would(survey):
    said = python(*TORCHRUN, ROOT / "tests/two_ranks.py", survey)
    first, second = (json.loads(line) for line in said.stdout.splitlines())
    assert first["points"] != second["points"]
    assert first["weights"] == second["weights"]
    np.testing.assert_allclose(first["weights"], first["weights_alone"], atol=1e-6)


@pytest.mark.slow
def test_two_ranks_train_stop_together_and_resume_exactly(survey, tmp_path):
    straight, broken = tmp_path / "straight", tmp_path / "broken"
    options = [
        survey / "train",
        *CLASS_OPTIONS,
        *TINY_OPTIONS,
        "--set",
        "sampling=potentials",
        "--epochs",
        12,
    ]
    train = [*TORCHRUN, "-m", "kpconv", "train"]
    assert python(*train, *options, "--out", straight).stdout.count("The model is in") == 1
    with subprocess.Popen(
        [sys.executable, *map(str, [*train, *options, "--out", broken])]
    ) as process:
        wait_for((broken / "val_IoUs.txt").exists, process)
        (broken / "running_PID.txt").unlink()
        assert process.wait(120) == 0
    assert load_checkpoint(broken, last=True).epoch < 12
    python(*train, "--resume", broken)

    expected, resumed = (load_checkpoint(run, last=True) for run in (straight, broken))
    assert all(resumed.weights[name].equal(tensor) for name, tensor in expected.weights.items())
    assert len(resumed.progress["ranks"]) == 2
    assert (broken / "val_IoUs.txt").read_text() == (straight / "val_IoUs.txt").read_text()
    assert len((broken / "training.txt").read_text().splitlines()) == 1 + 12 * 4


def test_a_temporary_folder_that_was_full_for_a_moment_fails_the_whole_mosaic(
    cli, trained, quarters, tmp_path, monkeypatch
):
    """The second file's points are half written. Those after them must not be read askew."""
    write, large = tempfile.SpooledTemporaryFile.write, itertools.count()

    def filling_up(file, data):
        if getattr(data, "format", "").startswith("T{") and data.nbytes and next(large) == 1:
            write(file, data.tobytes()[:1001])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data)

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", filling_up)
    said = cli("predict", trained, quarters[1], "--out", tmp_path, status=2)
    assert "TMPDIR" in said.err and not list(tmp_path.glob("*.laz"))
