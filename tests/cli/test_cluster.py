"""A process takes a share of the files only if it was launched as one of several."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import files_in, python

from kpconv import (
    write_cloud,
)
from kpconv.cluster import choose_shard
from kpconv.errors import SettingsError
from kpconv.runtime import _own_gpu

SRUN = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "16", "SLURM_LOCALID": "3"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
LAUNCHED = TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}
ARRAY = {"SLURM_ARRAY_TASK_ID": "2", "SLURM_ARRAY_TASK_COUNT": "10"}


@pytest.mark.parametrize(
    ("environment", "shard", "gpu"),
    [
        (SRUN, (3, 16), 3),
        (SRUN | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": "1"}, (0, 1), 0),
        (SRUN | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(os.getpid())}, (3, 16), 3),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, (0, 1), 0),
        ({"SLURM_PROCID": "", "SLURM_STEP_NUM_TASKS": ""}, (0, 1), 0),
        (TORCHRUN, (0, 1), 0),
        (LAUNCHED, (1, 4), 1),
        (LAUNCHED | ARRAY, (9, 40), 1),
        (LAUNCHED | SRUN | {"WORLD_SIZE": "64"}, (1, 64), 1),
        (SRUN | ARRAY, (35, 160), 3),
    ],
)
def test_a_process_finds_its_share_and_its_gpu(monkeypatch, environment, shard, gpu):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert (choose_shard(None, [Path()]), _own_gpu()) == (shard, gpu)


def test_a_variable_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "first")
    with pytest.raises(SettingsError, match="SLURM_PROCID must be a whole number"):
        choose_shard(None)


@pytest.mark.slow
def test_one_bad_file_does_not_stop_the_other_ranks(tile, tmp_path):
    for name in "cd":
        write_cloud(tmp_path / f"in/{name}.laz", tile)
        tile.xyz[:, 0] += 5000
    for name in "ab":
        (tmp_path / f"in/{name}.laz").write_bytes(b"LASF")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "kpconv", "predict", "aerial", "in", "--out", "out", "--votes", "12"]
    done = subprocess.run([*launcher, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "2 of the files failed" in done.stderr
    assert files_in(tmp_path / "out")[1:] == ["c.laz", "d.laz"]


@pytest.mark.slow
def test_the_kernels_leave_a_programs_allocator_alone():
    code = """
import ctypes, numpy, torch, kpconv.ops
kpconv.ops.max_pool(torch.ones(4, 4), torch.zeros(2, 2, dtype=torch.int32))
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
before = resident()
arrays = [numpy.ones(1 << 20) for _ in range(50)]
del arrays
print(resident() - before)
"""
    assert int(python("-c", code).stdout) < 100e6


def test_slurm_does_each_file_once_or_says_why_not(cli, tile, tmp_path, monkeypatch):
    def slurm(**numbers):
        for name, number in numbers.items():
            monkeypatch.setenv(f"SLURM_{name}", str(number))

    slurm(STEP_NUM_TASKS=4, PROCID=3)
    assert choose_shard(None) == (3, 4)
    slurm(STEP_NUM_TASKS=1, PROCID=0, ARRAY_TASK_ID=2, ARRAY_TASK_MIN=1, ARRAY_TASK_COUNT=3)
    write_cloud(tmp_path / "a.laz", tile)
    assert "1 written" in cli("predict", "asprs", tmp_path / "a.laz", "--out", tmp_path / "out").out
    slurm(ARRAY_TASK_MAX=10)
    with pytest.raises(SettingsError, match="has gaps"):
        choose_shard(None)
