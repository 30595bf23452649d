"""Memory and speed on large surveys, from file to file. See docs/performance.md."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np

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


def measure(
    *arguments: object, cache: Path, program: Sequence[object] = ("-m", "kpconv")
) -> tuple[float, float]:
    """The seconds and the peak MB of a command."""
    # From a small process of its own: a child's peak starts at its parent's.
    code = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, sys.executable, *map(str, [*program, *arguments])]
    start = time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"KPCONV_CACHE": str(cache)}
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, int(done.stdout) * 1024 / 1e6


def write_survey(path: Path, points: int) -> float:
    """Squares side by side until there are that many points. Returns the points a square metre."""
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
    return mean_points / _SIDE**2


def label(verb: str, model: Path, millions: list[int], folder: Path) -> None:
    write_survey(folder / "in.laz", 10_000)
    options = [model] if verb == "predict" else ["--model", model]
    command = [verb, *options, folder / "in.laz", "--out", folder / "out"]
    measure(*command, cache=folder)  # Compiles the kernels, if need be.
    for count in millions:
        density = write_survey(folder / "in.laz", count * 1_000_000)
        seconds, peak = measure(*command, cache=folder)
        with laspy.open(next(folder.glob("out/**/in.laz"))) as reader:
            if reader.header.point_count != count * 1_000_000:
                raise SystemExit("The output lost points.")
        rate = count * 1e6 / seconds
        print(
            f"{verb} {count} M points at {density:.1f}/m2: {seconds:.0f} s, "
            f"{rate:,.0f} points/s, peak {peak:,.0f} MB",
            flush=True,
        )


def benchmark(millions: list[int], folder: Path) -> None:
    """On a simulated area of S3DIS: a short run that writes val_preds, and then its test."""
    rng, rooms = np.random.default_rng(0), simulated_root("S3DIS")
    (area,) = S3DIS.sources(S3DIS.propose(Config(train_data=rooms)), "val")
    room = join_clouds(list(area.read()))
    room = room[np.arange(250_000) % len(room)]  # about as dense as a real one
    room.xyz[:] += rng.normal(0, 0.004, room.xyz.shape)
    room.fields.update({name: values.astype(np.uint8) for name, values in room.fields.items()})
    write_cloud(folder / "original_ply/Area_1.ply", room)
    settings = ["network=kpconvd", "width=16", "steps_per_epoch=1", "checkpoint_every=1"]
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
            seconds, peak = measure(*command, cache=folder, program=program)
            print(f"{name} on {count} M points: {seconds:.0f} s, peak {peak:,.0f} MB", flush=True)


def train(counts: list[int], folder: Path) -> None:
    for seed in range(max(counts)):
        write_cloud(folder / f"tiles/{seed:03d}.laz", simulate_survey(seed, _SIDE, _PULSES))
    tiles, cache = sorted(folder.glob("tiles/*.laz")), folder / "cache"
    measure(
        "train",
        tiles[0],
        "--epochs",
        1,
        "--set",
        "steps_per_epoch=1",
        "--out",
        folder / "warm",
        cache=cache,
    )
    for count in counts:
        seconds, peak = measure(
            "train", *tiles[:count], "--epochs", 1, "--out", folder / f"run{count}", cache=cache
        )
        print(f"train one epoch on {count} tiles: {seconds:.0f} s, peak {peak:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="asprs", help="for airborne scans")
    parser.add_argument("--command", choices=["predict", "deliver", "benchmark"], default="predict")
    parser.add_argument("--millions", type=int, nargs="*", default=[5, 50], help="of points")
    parser.add_argument("--tiles", type=int, nargs="*", default=[10, 100])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.command == "benchmark":
            benchmark(arguments.millions, Path(folder))
            return
        if arguments.millions:
            label(arguments.command, arguments.model, arguments.millions, Path(folder))
        if arguments.tiles:
            train(arguments.tiles, Path(folder))


if __name__ == "__main__":
    main()
