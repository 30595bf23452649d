"""Builds batches from crops, on threads, and brings them to the network's device."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kpconv.batch import Batch
from kpconv.config import Config, pyramid_spec
from kpconv.data.augmentation import Augmentation
from kpconv.data.crops import Crop
from kpconv.features.table import CropView, crop_features
from kpconv.geometry.arguments import times, to_numpy
from kpconv.geometry.pyramid import pyramid_for
from kpconv.runtime import available_cores


def _turn(points: np.ndarray, lengths: np.ndarray, turns: list[np.ndarray | None]) -> np.ndarray:
    items = zip(np.split(points, lengths.cumsum()[:-1]), turns, strict=True)
    return np.concatenate(
        [xyz if t is None else times(xyz, t) for xyz, t in items], dtype=np.float32
    )


def make_batch(
    crops: Sequence[Crop], augmentations: Sequence[Augmentation], config: Config
) -> Batch:
    points, features = [], []
    for crop, augmentation in zip(crops, augmentations, strict=True):
        points.append(augmentation.move(crop.points))
        view = CropView(points[-1], crop.centre, augmentation.matrix, config.cell_size)
        features.append(crop_features(config.features, view, crop.channels))
    lengths, grids = np.array([len(crop) for crop in crops]), [a.grid for a in augmentations]
    pyramid = pyramid_for(
        _turn(np.concatenate(points), lengths, grids), lengths, pyramid_spec(config)
    )
    # Turning keeps distances, so the tables still hold when the points are turned back.
    back = [None if grid is None else grid.T for grid in grids]
    pyramid.points[:] = map(_turn, pyramid.points, pyramid.lengths, [back] * config.levels)
    return Batch(
        features=torch.from_numpy(np.concatenate(features)),
        labels=torch.from_numpy(np.concatenate([crop.labels for crop in crops], dtype=np.int64)),
        clouds=torch.from_numpy(np.array([crop.cloud for crop in crops])),
        cells=torch.from_numpy(np.concatenate([crop.rows for crop in crops])),
        **{name: list(map(torch.from_numpy, levels)) for name, levels in vars(pyramid).items()},
    )


Result = TypeVar("Result")

_MOST_THREADS = 8
_BURST_FOR_EACH_THREAD = 4


def prefetch(
    jobs: Iterable[Callable[[], Result]], device: torch.device
) -> Generator[Result, None, None]:
    """The results in order. Jobs may call C++ and NumPy, but no numba kernel."""
    spare = available_cores() - (torch.get_num_threads() if device.type == "cpu" else 1)
    threads = min(spare if spare > 0 else available_cores(), _MOST_THREADS)
    pool, jobs = ThreadPoolExecutor(threads, "kpconv-prefetch"), iter(jobs)
    try:
        if spare <= 0:
            # The network has every core, and another busy thread would stall it at each barrier.
            # So batches are built in bursts, between its steps.
            while burst := [
                pool.submit(j) for j in itertools.islice(jobs, _BURST_FOR_EACH_THREAD * threads)
            ]:
                yield from [future.result() for future in burst]
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Called on a prefetch thread. A copy to a GPU has its own stream, to overlap the step."""
    if device.type != "cuda":
        return batch.to(device)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        batch = batch.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    for value in vars(batch).values():
        for tensor in value if isinstance(value, list) else [value]:
            # Otherwise its memory could go to the next copy while the network still reads it.
            tensor.record_stream(torch.cuda.default_stream(device))
    return batch


def split_by_crop(batch: Batch, *columns: Tensor | np.ndarray | None) -> list[list[np.ndarray]]:
    edges = np.cumsum(batch.lengths[0].tolist())[:-1]
    return [np.split(to_numpy(column), edges) for column in columns]
