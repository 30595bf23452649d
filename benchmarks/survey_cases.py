"""A survey from LAZ to LAZ, against only reading and writing it, and against PDAL's SMRF."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np
import torch
from command_cases import kpconv
from harness import OURS, Result, race, real_data

from kpconv import write_cloud
from kpconv.datasets.simulator import simulate_survey

_COPY = "import laspy, sys; laspy.read(sys.argv[1]).write(sys.argv[2])"
_REPEATS, _TILES = (5, 4), 5
_ROUNDS = 3


def write_survey(folder: Path) -> int:
    """One tile repeated, as whole.laz and as the 25 files of tiles/. Returns the points."""
    source = folder / "simulated.laz"
    if real := real_data():
        source = real / "data/surveys/timing/suburb.laz"
    else:
        write_cloud(source, simulate_survey(0, size=200, density=11))
    survey = laspy.read(source)
    tile, copies = survey.points.array, []
    for place in itertools.product(*map(range, _REPEATS)):
        copies.append(tile.copy())
        for axis, step in zip("XY", place, strict=True):
            copies[-1][axis] += step * (np.ptp(tile[axis]) + 1)
    points = np.concatenate(copies)
    x, y = (
        (points[axis] - points[axis].min()).astype(int) * _TILES // (np.ptp(points[axis]) + 1)
        for axis in "XY"
    )
    (folder / "tiles").mkdir()
    parts = {f"tiles/{n:02d}.laz": x * _TILES + y == n for n in range(_TILES**2)}
    for name, rows in {"whole.laz": slice(None), **parts}.items():
        with laspy.open(folder / name, "w", header=survey.header) as writer:
            writer.write_points(laspy.PackedPointRecord(points[rows], survey.header.point_format))
    return len(points)


def run(device: torch.device) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        points, whole, out = write_survey(folder), folder / "whole.laz", folder / "out"

        def label(command: str, path: Path, *options: str) -> None:
            shutil.rmtree(out, ignore_errors=True)
            model = ["asprs"] if command == "predict" else []
            kpconv(command, *model, path, "--out", out, "--device", device, *options)

        def call(*command: object) -> None:
            subprocess.run(list(map(str, command)), check=True, capture_output=True)

        def spent_on(path: Path) -> np.ndarray:
            """The seconds of the cores, and of the clock."""
            before = np.array(os.times())
            label("predict", path)
            *_, user, system, clock = os.times() - before
            return np.array([user + system, clock])

        write_cloud(folder / "tiny.laz", simulate_survey(1, size=10))
        label("predict", folder / "tiny.laz")  # Brings the libraries into the system's cache.
        busy = [np.divide(*spent_on(whole) - spent_on(folder / "tiny.laz")) for _ in range(_ROUNDS)]
        label("predict", whole)
        growth = (out / whole.name).stat().st_size / whole.stat().st_size
        contenders = {
            OURS: lambda: label("predict", whole),
            "kpconv, in 25 files": lambda: label("predict", folder / "tiles"),
            "kpconv deliver": lambda: label("deliver", whole),
            "laspy, read and write": lambda: call(
                sys.executable, "-c", _COPY, whole, out / "a.laz"
            ),
        }
        if shutil.which("pdal"):
            contenders["PDAL SMRF"] = lambda: call(
                "pdal", "translate", whole, out / "b.laz", "smrf"
            )
        work = f"kpconv predict on {points / 1e6:.1f} M points, LAZ to LAZ"
        result = race(work, contenders, _ROUNDS)
        result.notes["cores busy after the start"] = float(np.median(busy))
        result.notes["size of the output over the input's"] = growth
        yield result
