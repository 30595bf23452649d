"""Peak memory of whole commands, on a small input and a large one."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import torch
from harness import Result, require

from kpconv import Config, write_cloud
from kpconv.cloud import join_clouds
from kpconv.datasets.s3dis import S3DIS
from kpconv.datasets.simulated_layouts import simulated_root
from kpconv.datasets.simulator import simulate_survey
from kpconv.io import ply

_TESTER = Path(__file__).parents[1] / "test_scripts/test_models.py"
_SIDE = 100  # metres
_PULSES = 16.2  # on a square metre; trees make that 20 points
_KINDS = 16  # of simulated squares, which a large file repeats


def peak_of(*arguments: object, cache: Path, program: Sequence[object] = ("-m", "kpconv")) -> float:
    """In MB."""
    # From a small process of its own: a child's peak starts at its parent's.
    code = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, sys.executable, *map(str, [*program, *arguments])]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"KPCONV_CACHE": str(cache)}
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return int(done.stdout) * 1024 / 1e6


def write_survey(path: Path, points: int) -> None:
    """Squares side by side until there are that many points."""
    kinds = [simulate_survey(seed, _SIDE, _PULSES) for seed in range(_KINDS)]
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = np.floor(kinds[0].xyz.min(axis=0)), np.full(3, 0.01)
    mean_points = np.mean([len(kind) for kind in kinds])
    across, rng = math.ceil((points / mean_points) ** 0.5), np.random.default_rng(0)
    with laspy.open(path, "w", header=header) as writer:
        square = 0
        while (left := points - writer.header.point_count) > 0:
            cloud = kinds[rng.integers(_KINDS)][:left]
            records = laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header)
            shift = [square // across * _SIDE, square % across * _SIDE, 100 - cloud.xyz[:, 2].min()]
            records.x, records.y, records.z = (cloud.xyz + shift).T
            for name, values in cloud.fields.items():
                records[name] = values
            writer.write_points(records)
            square += 1


def label(command: list[str], millions: list[int], folder: Path) -> Result:
    peaks = {}
    for count in millions:
        write_survey(folder / "in.laz", count * 1_000_000)
        peak = peak_of(*command, folder / "in.laz", "--out", folder / "out", cache=folder)
        with laspy.open(next(folder.glob("out/**/in.laz"))) as reader:
            require(reader.header.point_count == count * 1_000_000, "the output lost points")
        peaks[f"{count} M points"] = [peak]
    return Result(f"`kpconv {' '.join(command[:-2])}`", peaks, "MB")


def benchmark(millions: list[int], folder: Path) -> Iterator[Result]:
    """On a simulated area of S3DIS: a short run that writes val_preds, and then its test."""
    rng, rooms = np.random.default_rng(0), simulated_root("S3DIS")
    (area,) = S3DIS.sources(S3DIS.propose(Config(train_data=rooms)), "val")
    room = join_clouds(list(area.read()))
    room = room[np.arange(250_000) % len(room)]  # about as dense as a real one
    room.xyz[:] += rng.normal(0, 0.004, room.xyz.shape)
    room.fields.update({name: values.astype(np.uint8) for name, values in room.fields.items()})
    write_cloud(folder / "original_ply/Area_1.ply", room)
    settings = ["network=kpconvd", "width=16", "steps_per_epoch=1", "checkpoint_every=1"]
    peaks = {"train": {}, "test": {}}
    for count in millions:
        shifts = ([4 * (n // 20), 4 * (n % 20), 0] for n in range(4 * count))
        with (folder / "original_ply/Area_5.ply").open("wb") as stream:
            ply.write_parts(
                stream, (replace(room, xyz=room.xyz + s) for s in shifts), count * 10**6
            )
        run, options = folder / f"run{count}", [f"--set={setting}" for setting in settings]
        commands = {
            "train": ["train", folder, "--recipe", "S3DIS", "--epochs", 1, "--out", run, *options],
            "test": [run, "--votes", 1, "--out", folder / "test"],
        }
        for name, command in commands.items():
            program = ["-m", "kpconv"] if name == "train" else [_TESTER]
            peaks[name][f"{count} M points"] = [peak_of(*command, cache=folder, program=program)]
    yield Result("One step of the S3DIS recipe, with `val_preds`", peaks["train"], "MB")
    yield Result("Its test, with both PLY outputs", peaks["test"], "MB")


def train(counts: list[int], folder: Path) -> Result:
    for seed in range(max(counts)):
        write_cloud(folder / f"tiles/{seed:03d}.laz", simulate_survey(seed, _SIDE, _PULSES))
    tiles, peaks = sorted(folder.glob("tiles/*.laz")), {}
    for count in counts:
        command = ["train", *tiles[:count], "--epochs", 1, "--out", folder / f"run{count}"]
        peaks[f"{count} tiles"] = [peak_of(*command, cache=folder / "cache")]
    return Result("`kpconv train`, one epoch on tiles of 200k points", peaks, "MB")


def run(device: torch.device) -> Iterator[Result]:
    """The groups before this one have compiled the kernels, which would take memory too."""
    on_device = ["--device", str(device)]
    for work in (
        lambda folder: [label(["predict", "asprs", *on_device], [5, 50], folder)],
        lambda folder: [label(["deliver", *on_device], [5, 50], folder)],
        lambda folder: [train([10, 100], folder)],
        lambda folder: benchmark([20, 50], folder),
    ):
        with tempfile.TemporaryDirectory() as folder:
            yield from work(Path(folder))
