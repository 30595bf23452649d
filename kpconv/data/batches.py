"""Builds batches from crops, on threads, and brings them to the network's device."""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kpconv.batch import IGNORED, Batch
from kpconv.data.augmentation import Augmentation
from kpconv.data.batch_fields import follow, join_field
from kpconv.data.crops import Crop
from kpconv.features.table import CropView, crop_features
from kpconv.geometry.arguments import times, to_numpy
from kpconv.geometry.pyramid import Pyramid, Stack, pyramid_for
from kpconv.runtime import available_cores, run_ahead
from kpconv.settings import Batching


def _turn(points: np.ndarray, lengths: np.ndarray, turns: list[np.ndarray | None]) -> np.ndarray:
    items = zip(np.split(points, lengths.cumsum()[:-1]), turns, strict=True)
    return np.concatenate(
        [xyz if t is None else times(xyz, t) for xyz, t in items], dtype=np.float32
    )


def stack_crops(
    crops: Sequence[Crop], augmentations: Sequence[Augmentation], settings: Batching
) -> Batch:
    def inputs(xyz: np.ndarray, channels: np.ndarray, crop: Crop, matrix: np.ndarray) -> np.ndarray:
        view = CropView(xyz, crop.centre, matrix, settings.cell_size)
        return crop_features(settings.features, view, channels)

    points, features, context_points, context_features = [], [], [], []
    for crop, augmentation in zip(crops, augmentations, strict=True):
        points.append(augmentation.move(crop.points))
        features.append(inputs(points[-1], crop.channels, crop, augmentation.matrix))
        if crop.context is not None:
            context_points.append(Augmentation(augmentation.matrix).move(crop.context.points))
            context_features.append(
                inputs(context_points[-1], crop.context.channels, crop, augmentation.matrix)
            )
    grids = [augmentation.grid for augmentation in augmentations]

    def stacked(items: list[np.ndarray]) -> Stack:
        lengths = np.array([len(item) for item in items])
        return _turn(np.concatenate(items), lengths, grids), lengths

    context = stacked(context_points) if context_points else None
    pyramid = pyramid_for(*stacked(points), settings.pyramid, context)
    # Turning keeps distances, so the tables still hold when the points are turned back.
    back = [None if grid is None else grid.T for grid in grids]
    pyramid.points[:] = map(_turn, pyramid.points, pyramid.lengths, [back] * settings.levels)
    labels = np.concatenate([crop.labels for crop in crops], dtype=np.int64)
    shared = [name for name in crops[0].fields if all(name in crop.fields for crop in crops)]
    batch = as_batch(
        pyramid,
        features=np.concatenate(features),
        context=np.concatenate(context_features) if context_features else None,
        labels=labels if settings.classes else np.full_like(labels, IGNORED),
        clouds=np.array([crop.cloud for crop in crops]),
        cells=np.concatenate([crop.rows for crop in crops]),
    )
    for name in shared:
        parts = [crop.fields[name] for crop in crops]
        if kind := settings.field_kinds.get(name):
            pairs = zip(parts, augmentations, strict=True)
            parts = [follow(name, kind, part, augmentation.matrix) for part, augmentation in pairs]
        batch.fields[name] = torch.from_numpy(join_field(name, parts))
    return batch


def as_batch(pyramid: Pyramid, **arrays: np.ndarray | None) -> Batch:
    fields: dict[str, Any] = {n: list(map(torch.from_numpy, a)) for n, a in vars(pyramid).items()}
    fields |= {name: torch.from_numpy(a) for name, a in arrays.items() if a is not None}
    return Batch(**fields)


Result = TypeVar("Result")

_MOST_THREADS, _MOST_LARGE = 16, 4


def prefetch(
    jobs: Iterable[Callable[[], Result]], device: torch.device, are_large: bool = False
) -> Generator[Result, None, None]:
    """Build batches beside the network. Of those that `are_large`, a CPU keeps only a few ready."""
    spare = available_cores() - (torch.get_num_threads() if device.type == "cpu" else 1)
    most = _MOST_LARGE if are_large and device.type == "cpu" else _MOST_THREADS
    threads = min(spare if spare > 0 else available_cores(), most)
    if spare > 0:
        return run_ahead(jobs, threads, threads + (1 if are_large else 2))
    # The network has every core, and another busy thread would stall it at each barrier. So
    # batches are built between its steps, several by each thread.
    return run_ahead(jobs, threads, threads * (1 if are_large else 4), in_bursts=True)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Called on a prefetch thread. Copies to a GPU have a stream, to overlap the step."""
    if device.type != "cuda":
        return batch.to(device)
    # A new thread starts on the first GPU, and pinning would open a context there.
    torch.cuda.set_device(device)

    def copy(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device, non_blocking=True)
        # Otherwise its memory could go to the next copy while the network still reads it.
        tensor.record_stream(torch.cuda.default_stream(device))
        return tensor

    with torch.cuda.stream(_copy_stream(device)):
        batch = batch.pin_memory()._map(copy)
    _copy_stream(device).synchronize()
    return batch


def split_by_crop(batch: Batch, *columns: Tensor | np.ndarray | None) -> list[list[np.ndarray]]:
    edges = np.cumsum(batch.lengths[0].tolist())[:-1]
    return [np.split(to_numpy(column), edges) for column in columns]
