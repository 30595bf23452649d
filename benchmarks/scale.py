"""Memory and speed on large surveys, from file to file. See docs/performance.md."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np

from kpconv import write_cloud
from kpconv.datasets.simulator import simulate_survey

_SIDE = 100  # metres
_PULSES = 16.2  # on a square metre; trees make that 20 points
_KINDS = 16  # of simulated squares, which a large file repeats


def measure(*arguments: object, cache: Path) -> tuple[float, float]:
    """The seconds and the peak MB of a command."""
    # From a small process of its own: a child's peak starts at its parent's.
    code = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, sys.executable, "-m", "kpconv", *map(str, arguments)]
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
    parser.add_argument("model", type=Path, help="asprs, or another model for airborne scans")
    parser.add_argument("--command", choices=["predict", "deliver"], default="predict")
    parser.add_argument("--millions", type=int, nargs="*", default=[5, 50])
    parser.add_argument("--tiles", type=int, nargs="*", default=[10, 100])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.millions:
            label(arguments.command, arguments.model, arguments.millions, Path(folder))
        if arguments.tiles:
            train(arguments.tiles, Path(folder))


if __name__ == "__main__":
    main()
