"""What a user waits for: start-up, the one-time compile, and data during a default training."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import AERIAL_CLASSES, OURS, Result, make_optimizer, race, real_data

from kpconv import Config, prepare, write_cloud
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.model.loading import build_network

_STEPS = 16


def kpconv(*arguments: object, **environment: str) -> None:
    command = [sys.executable, "-m", "kpconv", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)


def _data_share(config: Config, device: torch.device) -> Result:
    """Prefetch threads take cores from the network, so waiting alone would understate the cost."""
    config, loader, _ = prepare(config.replace(steps_per_epoch=_STEPS))
    optimizer = make_optimizer(build_network(config).to(device), config, device)

    def train_on(batches: object) -> None:
        for batch in batches:
            optimizer.step([batch], 1e-3)

    ready = list(loader.epoch(0, device=device))
    train_on(ready)
    contenders = {
        OURS: lambda: train_on(loader.epoch(0, device=device)),
        "on ready batches": lambda: train_on(ready),
    }
    result = race(f"Default aerial training, {_STEPS} steps", contenders, 15)
    result.notes["share of the time due to data"] = 1 - result.median(
        "on ready batches"
    ) / result.median(OURS)
    result.notes["points a second"] = round(
        sum(len(b.features) for b in ready) / result.median(OURS)
    )
    return result


def run(device: torch.device) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_cloud(folder / "data/tile.laz", simulate_survey(0))
        write_cloud(folder / "tiny.laz", simulate_survey(1, size=10))
        real = real_data()
        data = (
            {"train_data": real / "data/aerial/train", "classes": AERIAL_CLASSES}
            if real
            else {"train_data": folder / "data", "classes": CLASSES}
        )
        yield _data_share(Config(**data), device)

        yield race("kpconv --help", {OURS: functools.partial(kpconv, "--help")}, 5)
        tiny = ["predict", "asprs", folder / "tiny.laz", "--out", folder / "out.laz"]
        contenders = {
            OURS: functools.partial(kpconv, *tiny, "--device", device),
            "import torch": lambda: subprocess.run(
                [sys.executable, "-c", "import torch"], check=True
            ),
        }
        yield race("kpconv predict on a tiny file", contenders, 5)

        seconds = []
        one_step = ["--epochs", 1, "--set", "steps_per_epoch=1", "--set", "val_steps=1"]
        for attempt in range(3):
            out = ["--out", folder / f"run_{attempt}", "--device", device]
            start = time.perf_counter()
            kpconv("train", folder / "data", *one_step, *out, NUMBA_CACHE_DIR=f"{name}/kernels")
            seconds.append(time.perf_counter() - start)
        notes = {"seconds more to compile, the first time": seconds[0] - np.mean(seconds[1:])}
        yield Result("kpconv train for one step", {OURS: seconds[1:]}, notes=notes)
