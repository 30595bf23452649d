"""How fast batches are built, by the number of threads, and how much of that only one can do."""

import time
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch
from harness import AERIAL_CLASSES, Result, aerial_data, race

from kpconv import Config, prepare
from kpconv.data.sampling import fill_batch
from kpconv.runtime import available_cores

_STEPS = 32


def run(device: torch.device) -> Iterator[Result]:
    data = {"train_data": aerial_data() / "train", "classes": AERIAL_CLASSES, "holdout": 0}
    for network, sampling in (("kpconvd_context", "balanced"), ("kpconvx_large", "potentials")):
        settings = {"network": network, "sampling": sampling, "steps_per_epoch": _STEPS}
        config, loader, _ = prepare(Config(**data, **settings, crops_per_batch=8))

        def epoch(threads: int, loader=loader) -> int:
            with mock.patch("kpconv.data.batches._MOST_THREADS", threads):
                cores = mock.patch("kpconv.data.batches.available_cores", lambda: 1000)
                with cores:
                    return sum(len(batch.features) for batch in loader.epoch(0, device=device))

        counts = [n for n in (1, 2, 4, 8, 16) if n <= available_cores()]
        points, contenders = epoch(1), {f"{n} threads": lambda n=n: epoch(n) for n in counts}
        result = race(f"{_STEPS} batches for {network}, placed by {sampling}", contenders, 3)
        result.notes["points in a batch"] = points // _STEPS

        start, rng = time.process_time(), np.random.default_rng(0)
        epoch(1)
        result.notes["core seconds for a batch"] = (time.process_time() - start) / _STEPS
        if sampling == "potentials":
            start = time.process_time()
            for _ in range(_STEPS):
                fill_batch(loader.sampler, rng, config)
            result.notes["of them, on one thread"] = (time.process_time() - start) / _STEPS
        yield result
